// The text of an OutOfMemory error.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "ferrule/memory.h"
#include "runtime/allocation.h"

namespace ferrule::detail {

struct Shortage {
  DeviceId device;
  std::size_t request_bytes = 0;
  Label label;
  std::size_t in_use_bytes = 0;
  std::size_t fragmented_bytes = 0;
  std::size_t limit_bytes = 0;
  const Allocation* live = nullptr;  ///< The list of live buffers.
  std::string_view cause;            ///< Empty if it is the limit.
};

/// One line: the request, the use, the limit, the largest holders, and what to do.
std::string describe(const Shortage& shortage);

}  // namespace ferrule::detail
