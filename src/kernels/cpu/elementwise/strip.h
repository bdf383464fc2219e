// Running the Maps of a strip over one tile. See Note [Tiles and registers].
//
// Each goes over one piece of the tile, and then each over the next. So local values stay in the
// first cache, and the arithmetic is never long without a prefetch or a store that memory can be
// busy with meanwhile.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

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
    /// If not null, each piece goes on from `out` to here, past the caches.
    std::byte* non_temporal_out;
    /// For each source and then for `out`, as a Command has it.
    std::array<std::uint8_t, 4> advances;
    bool is_exact;  ///< It reads or writes an operand's memory.
  };

  explicit Strip(CommandLoop run_commands) : run_commands_(run_commands) {}

  Call& add() { return calls_[call_count_++]; }
  /// Runs the calls, and forgets them.
  void run(std::int64_t elements, const TilePrefetcher& prefetcher);

 private:
  /// An instruction makes at most a Map, a rounding and a cast.
  static constexpr int most_calls = 3 * max_program_instructions;

  /// What runs on a whole piece: some commands, or else a call. The call's stream follows.
  struct Move {
    const Command* commands;
    const Call* call;
    bool streams;
  };

  std::span<const Move> choose_moves(std::span<const Call> calls);

  CommandLoop run_commands_;
  std::array<Call, most_calls> calls_;
  int call_count_ = 0;
  std::array<Move, most_calls> moves_;
  std::array<Command, 5 * most_calls> commands_;
};

}  // namespace ferrule::detail::cpu
