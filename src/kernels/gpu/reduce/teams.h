// How threads are shared out over rows. The kernels' side of it is team.device.h.
#pragma once

#include <bit>
#include <cstdint>
#include <span>

#include "kernels/encoder.h"
#include "kernels/gpu/codegen/parameter_block.h"
#include "kernels/gpu/codegen/parameters.device.h"

namespace ferrule::detail {

inline constexpr std::int64_t warp_threads = 32;
/// About how many threads keep one compute unit busy.
inline constexpr std::int64_t threads_per_unit = 1024;

/// Rows are split no further than their partial results fit in this. A GEMM's epilogue relies on
/// it.
inline constexpr std::int64_t most_partial_bytes = 8 << 20;
/// Teams along y that may not split their rows have up to so many members, if their shares call for
/// them. With more, a threadgroup would read too little of each cache line.
inline constexpr std::int64_t most_holders_down_columns = 32;

constexpr std::int64_t power_of_two_from(std::int64_t value) {
  return static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(value)));
}

/// Throws SizeOverflow if a grid cannot be that long.
Size3 make_size(std::int64_t x, std::int64_t y = 1);

enum class Along : std::uint8_t { X, Y };

struct TeamProblem {
  Along direction = Along::X;
  std::int64_t rows = 0;
  std::int64_t length = 0;  ///< In the units that a thread takes.
  std::int64_t share = 0;   ///< How many of those a thread should get when there is work for all.
  std::int64_t max_threads = 0;
  bool may_split = false;
  std::int64_t bytes_per_part = 1;  ///< Of the partial results of all rows.
};

struct TeamGrid {
  Size3 grid;
  Size3 group;
  shader::Split split;
};

TeamGrid plan_teams(const TeamProblem& problem, int compute_units);

/// Cuts rows into about `parts` parts, each a multiple of `step` long.
shader::Split split_rows(std::int64_t length, std::int64_t parts, std::int64_t step);

/// Dispatches once, or twice as in Note [Split reductions]. The last two of `args` are filled in
/// here, with the partial results and `parameters`, which begin with the Split.
void dispatch_teams(Encoder& encoder, const Pipeline& pipeline, const TeamGrid& teams,
                    std::span<Arg> args, ParameterBlock& parameters, std::size_t bytes_per_part,
                    Work work);

}  // namespace ferrule::detail
