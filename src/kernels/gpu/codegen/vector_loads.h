// Where a kernel may load whole vectors from.
#pragma once

#include "ferrule/metal.h"
#include "kernels/gpu/codegen/parameter_block.h"

namespace ferrule::detail {

/// What to include in an `Alignment` for memory that is only read, by `load_vector` or `load_once`.
/// Metal does that from any multiple of 8, which is where most checkpoints have their tensors.
inline Location for_vector_loads(Location location) {
  const bool is_halfway = address_of(*location.buffer, location.offset) % 16 == 8;
  return is_halfway && ferrule::metal::is_available() ? location + 8 : location;
}

}  // namespace ferrule::detail
