// Running a fused program over its tiles. See Note [Tiles and registers].
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/cpu/elementwise/schedule.h"
#include "kernels/cpu/elementwise/tiling.h"

namespace ferrule::detail::cpu {

struct BoundOperand {
  std::byte* data;
  const std::int64_t* strides;
  std::int64_t first_index;
};

/// One launch, with its addresses.
struct FusedJob {
  const CompiledProgram* program;
  Tiling tiling;
  const std::int64_t* shape;
  const std::int64_t* scalars;
  std::byte* partials;  ///< `partial_bytes` of scratch space.
  std::array<BoundOperand, max_program_operands> operands;
};

std::size_t partial_bytes(const CompiledProgram& program, const Tiling& tiling);

void interpret(const FusedJob& job);

}  // namespace ferrule::detail::cpu
