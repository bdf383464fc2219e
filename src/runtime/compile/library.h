// The kernel library as the runtime sees it. src/kernels defines these, so that the runtime needs
// to know no kernel.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ferrule/device.h"
#include "runtime/driver.h"

namespace ferrule::detail {

/// None if the library has no kernel of that name. Throws InvalidArgument for constants that the
/// kernel does not take. `constants` are sorted by index, and no index repeats.
std::optional<Pipeline> cpu_library_pipeline(std::string_view name, const Constants& constants);

/// The same for a GPU, as source that has the entry point `name` and whose headers are inlined.
std::optional<LibrarySource> gpu_library_source(Backend backend, std::string_view name,
                                                const Constants& constants);

struct LibraryKernel {
  std::string name;
  Constants constants;
};

/// Every kernel that `gpu_library_source` can make.
std::vector<LibraryKernel> gpu_library_kernels();

/// Replaces each `#include "ferrule/..."` of a library header by its text, once for each header,
/// and keeps the line numbers of `source` in the compiler's messages.
std::string inline_gpu_headers(Backend backend, std::string_view source);

/// Takes some tenths of a second.
Ceilings measure_cpu_ceilings();

}  // namespace ferrule::detail
