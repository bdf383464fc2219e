// Runs a kernel on the host, and watches each access that it makes to memory.
#pragma once

#include <span>

#include "device.h"
#include "footprint.h"
#include "libraries.h"

namespace stand_in {

/// What is bound to a slot.
struct Region {
  std::byte* begin;
  std::byte* end;
  std::byte* pointer;  ///< What the kernel is given.
  bool is_inline;
};

/// `regions` has one for each of the code's bindings. One kernel runs at a time in a process.
void execute(const Code& code, Size grid, Size group, std::span<const Region> regions,
             Footprint& footprint);

}  // namespace stand_in
