// What gathers and scatters do, for the graph and for the kernels.
#pragma once

#include <cstdint>

namespace ferrule::detail {

/// What an index that is out of range does.
enum class OutOfBounds : std::uint8_t {
  Ignore,  ///< A read clamps it, and a write skips it.
  Fill,    ///< A read of floats or complex numbers gives NaN.
  Raise,   ///< See Note [Index checks].
};

/// Those that combine are in the order of ReduceOp.
enum class ScatterOp : std::uint8_t { Sum, Product, Max, Min, Overwrite, OverwriteDistinct };

}  // namespace ferrule::detail
