// Writes wgmma instructions, which name each of their registers.
#pragma once

#include <string>

#include "ferrule/dtype.h"

namespace ferrule::detail::cuda {

struct WgmmaForm {
  Dtype dtype;
  int columns;
  /// It is then a `Fragment`. Otherwise it is in shared memory, as b always is.
  bool a_in_registers = false;
  bool a_along_depth = true;
  bool b_along_depth = true;
};

/// A static member `run(sums, a, b, adds)`, for 64 rows and a depth of 16.
std::string wgmma_function(const WgmmaForm& form);

}  // namespace ferrule::detail::cuda
