// xxHash's XXH3 of 128 bits, for naming kernels and for checking cache entries and files.
#pragma once

#include <string>
#include <string_view>

namespace ferrule::detail {

/// 32 hexadecimal digits, the same on every machine and in every run. Any part of them is as good
/// a hash as any other. It resists accident, not attack.
std::string digest(std::string_view text);

}  // namespace ferrule::detail
