// The ways to record a loop. Each reads the first state from the inputs, and leaves the last in the
// results.
#pragma once

#include "plan/loops/frame.h"

namespace ferrule::detail {

/// The general way: the launches of the body's plan, in every turn.
void encode_planned_turns(RoutineEncoder& encoder, const Loop& loop, const Frame& frame);

// These two give false, with nothing recorded, where they would be slower. See Note [Independent
// rows].

/// On the CPU: all turns of a share of the rows on one thread.
bool encode_row_shares(RoutineEncoder& encoder, const Loop& loop, const Frame& frame);
/// On a GPU: all turns in one kernel.
bool encode_loop_kernel(RoutineEncoder& encoder, const Loop& loop, const Frame& frame);

/// Whether those two would take it. The frame needs only its strides.
bool suits_row_shares(const Loop& loop);
bool suits_loop_kernel(const Loop& loop, const Frame& frame);

/// The arguments of a loop's turns. Its state is written as well as read.
std::vector<Arg> turn_args(const Loop& loop, const Frame& frame);
/// Cursors that move each place of a frame by its stride.
std::vector<Cursor> moving_cursors(std::span<const std::int64_t> stride_bytes);
/// Makes a state go back and forth between its result and spare memory, so that after `count` turns
/// it is in its result. `frame` is that of a turn, and gets the place where the state must start.
void alternate(RoutineEncoder& encoder, const Loop& loop, std::size_t state, std::int64_t count,
               Frame& frame, std::vector<Cursor>& cursors);

}  // namespace ferrule::detail
