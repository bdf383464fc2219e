// The ways to record a loop. Each reads the first state from the inputs, and leaves the last in the
// results.
#pragma once

#include "plan/loops/frame.h"

namespace ferrule::detail {

/// The general way: the launches of the body's plan, in every turn.
void encode_planned_turns(RoutineEncoder& encoder, const Loop& loop, const Frame& frame);

// These take the general way where they have no faster one. See Note [Independent rows].
void encode_cpu_loop(RoutineEncoder& encoder, const Loop& loop, Frame frame);
void encode_gpu_loop(RoutineEncoder& encoder, const Loop& loop, Frame frame);

// Whether they have. The frame needs only its strides.
bool gains_on_cpu(const Loop& loop, const Frame& frame);
bool gains_on_gpu(const Loop& loop, const Frame& frame);

void encode_dense_copy(RoutineEncoder& encoder, const ArraySpec& spec, const Location& from,
                       const Strides& strides, const Location& to);
/// Puts a dense copy in the place of a state or a constant.
void make_dense(RoutineEncoder& encoder, const Loop& loop, std::size_t input, Frame& frame);
/// The arguments of a loop's turns. Its state is written as well as read.
std::vector<Arg> turn_args(const Loop& loop, const Frame& frame);
/// Cursors that move each place of a frame by its stride.
std::vector<Cursor> moving_cursors(std::span<const std::int64_t> stride_bytes);
/// Makes a state go back and forth between its result and spare memory, so that after `count` turns
/// it is in its result. `frame` is that of a turn, and gets the place where the state must start.
void alternate(RoutineEncoder& encoder, const Loop& loop, std::size_t state, std::int64_t count,
               Frame& frame, std::vector<Cursor>& cursors);

}  // namespace ferrule::detail
