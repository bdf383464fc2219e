// Which ferrule this is.
#pragma once

#include <string_view>

namespace ferrule {

/// The library's own, such as "0.1.0".
std::string_view version();
/// The release of MLX whose interface it follows.
std::string_view mlx_version();

}  // namespace ferrule
