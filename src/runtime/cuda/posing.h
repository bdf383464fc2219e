// Testing the kernels of an older card on a newer one.
#pragma once

#include <optional>

#include "base/environment.h"

namespace ferrule::detail::cuda {

/// If there is one, no card counts as newer, and kernels are built for it as PTX.
inline std::optional<int> posed_generation() {
  return environment_integer("FERRULE_CUDA_GENERATION", 70, 89);
}

}  // namespace ferrule::detail::cuda
