// Running the Maps of a strip over one tile. See Note [Tiles and registers].
//
// Each goes over one piece of the tile, and then each over the next. So local values stay in the
// first cache, and the arithmetic is never long without a prefetch or a store to keep memory busy.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/cpu/elementwise/schedule.h"
#include "kernels/cpu/elementwise/tile_prefetcher.h"

namespace ferrule::detail::cpu {

/// Runs a step's loop on any number of elements, and touches nothing past them.
void run_exactly(const Step& step, std::byte* out, const Source* sources, int arity,
                 std::int64_t count);

class Strip {
 public:
  /// A Map with its addresses.
  struct Call {
    const Step* step;
    std::byte* out;
    std::array<Source, 3> sources;
    /// If not null, each piece is copied on from `out` to here.
    std::byte* non_temporal_out;
    /// For each source and then for `out`: the bytes that it moves on for each element. It is 0
    /// for a register that holds only the piece at hand.
    std::array<std::uint8_t, 4> advances;
    bool is_exact;  ///< It reads or writes an operand's memory.
  };

  Call& add() { return calls_[call_count_++]; }
  /// Runs the calls, and forgets them.
  void run(std::int64_t elements, std::int64_t piece, const TilePrefetcher& prefetcher);

 private:
  /// An instruction makes at most a Map, a rounding and a cast.
  static constexpr int most_calls = 3 * max_program_instructions;

  std::array<Call, most_calls> calls_;
  int call_count_ = 0;
};

}  // namespace ferrule::detail::cpu
