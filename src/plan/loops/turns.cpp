#include "plan/loops/turns.h"

#include <algorithm>
#include <numeric>

namespace ferrule::detail {
namespace {

/// The row that stacks a state as each turn finds it, as a gradient wants.
std::optional<std::size_t> row_of_state(const Loop& loop, std::size_t state) {
  const std::vector<ValueId>& outputs = loop.body.outputs;
  const auto found =
      std::find(outputs.begin() + static_cast<std::ptrdiff_t>(loop.subgraph.state_count),
                outputs.end(), state);
  return found != outputs.end() ? std::optional(found - outputs.begin()) : std::nullopt;
}

/// After so many turns every place has its phase again, as far as the device cares.
std::int64_t period_of_phases(const Loop& loop, std::span<const Cursor> cursors) {
  std::int64_t period = 1;
  for (std::size_t i = 0; i < cursors.size() && loop.subgraph.device != cpu; ++i) {
    if (cursors[i].stride_bytes != 0 && element_count(loop.spec_at(i).shape) != 1)
      period = std::max(period, vector_bytes / std::gcd(cursors[i].stride_bytes, vector_bytes));
  }
  return period;
}

/// Makes a state live in the row that stacks it, if there is one, and gives that row.
std::optional<std::size_t> move_into_row(const Loop& loop, std::size_t state, Frame& frame,
                                         std::vector<Cursor>& cursors) {
  const std::optional<std::size_t> output = row_of_state(loop, state);
  if (!output) return std::nullopt;
  const std::size_t row = frame.input_count + *output;
  const std::size_t next = frame.input_count + state;
  const std::int64_t stride = cursors[row].stride_bytes;
  if (!frame.is_aligned(row, cursors) || !frame.is_aligned(next, cursors)) return std::nullopt;
  // The row's own place is then free to lead to the state's result.
  std::swap(frame.places[state], frame.places[row]);
  frame.places[next] = frame.places[state] + stride;
  cursors[row].stride_bytes = 0;
  cursors[state] = {state, stride};
  cursors[next] = {next, stride, Cursor::Switch::OnLastTurn, row};
  return output;
}

/// A state lives in a row if it can. Otherwise it is overwritten in place where the plan allows
/// that, and else it alternates.
void encode_scan(RoutineEncoder& encoder, const Loop& loop, const Frame& whole) {
  const Subgraph& scan = loop.subgraph;
  std::vector<Cursor> cursors = moving_cursors(loop.turn_bytes(whole));
  Frame frame = loop.turn_frame(whole, 0);
  // For each output that the body still has, the place that it is written to.
  std::vector<std::size_t> targets(loop.outputs.size());
  std::iota(targets.begin(), targets.end(), whole.input_count);
  for (std::size_t i = 0; i < scan.state_count; ++i) {
    frame.places[i] = frame.results()[i];
    if (const auto row = move_into_row(loop, i, frame, cursors))
      std::erase(targets, whole.input_count + *row);
  }
  TracedGraph body = loop.body;
  body.outputs.clear();
  for (const std::size_t place : targets) body.outputs.push_back(loop.value_at(place));
  const PlannedGraph planned(body, frame.layouts(cursors), scan.device, scan.state_count,
                             frame.has_aligned_results(cursors));
  for (std::size_t i = 0; i < scan.state_count; ++i) {
    const bool is_in_row = cursors[targets[i]].when == Cursor::Switch::OnLastTurn;
    if (!is_in_row && planned.works_in_place(i)) {
      targets[i] = i;
    } else if (!is_in_row) {
      alternate(encoder, loop, i, scan.length, frame, cursors);
    }
    encoder.copy(whole.places[i], frame.places[i], loop.state_bytes(i));
  }

  const std::int64_t period = period_of_phases(loop, cursors);
  std::vector<RoutineHandle> routines;
  for (std::int64_t turn = 0; turn < std::min(period, scan.length); ++turn) {
    RoutineEncoder routine(&encoder);
    const Frame inner = frame.within(routine, cursors, turn, period);
    std::vector<Location> outputs;
    outputs.reserve(targets.size());
    for (const std::size_t place : targets) outputs.push_back(inner.places[place]);
    planned.encode(routine, inner.inputs(), outputs, inner.faults());
    routines.push_back(routine.finish());
  }
  const bool is_slow = routines[0]->effort.flops > 0x1p36;
  encode_turns(encoder, std::move(routines), scan.length, std::move(cursors),
               is_slow ? TurnLength::Long : TurnLength::Short, turn_args(loop, frame));
}

/// The state is in its results. What cannot be overwritten in place is copied there after each
/// turn.
void encode_while_loop(RoutineEncoder& encoder, const Loop& loop, Frame frame) {
  const std::size_t state_count = loop.subgraph.state_count;
  for (std::size_t i = 0; i < state_count; ++i) {
    encoder.copy(frame.places[i], frame.results()[i], loop.state_bytes(i));
    frame.places[i] = frame.results()[i];
  }
  RoutineEncoder routine(&encoder);
  const Frame inner = frame.within(routine);
  const PlannedGraph planned(loop.body, inner.layouts(), loop.subgraph.device, state_count,
                             inner.has_aligned_results());
  std::vector<Location> outputs;
  outputs.reserve(state_count);
  for (std::size_t i = 0; i < state_count; ++i) {
    outputs.push_back(planned.works_in_place(i) ? inner.places[i]
                                                : routine.reserve(loop.state_bytes(i)));
  }
  planned.encode(routine, inner.inputs(), outputs, inner.faults());
  for (std::size_t i = 0; i < state_count; ++i) {
    if (!planned.works_in_place(i)) routine.copy(outputs[i], inner.places[i], loop.state_bytes(i));
  }
  encode_while(encoder, routine.finish(), loop.state_bytes(0), TurnLength::Short,
               turn_args(loop, frame));
}

}  // namespace

std::vector<Arg> turn_args(const Loop& loop, const Frame& frame) {
  std::vector<Arg> args = frame.args();
  for (std::size_t i = 0; i < loop.subgraph.state_count; ++i) args[i] = frame.places[i].write();
  return args;
}

std::vector<Cursor> moving_cursors(std::span<const std::int64_t> stride_bytes) {
  std::vector<Cursor> cursors;
  cursors.reserve(stride_bytes.size());
  for (const std::int64_t stride : stride_bytes) cursors.push_back({cursors.size(), stride});
  return cursors;
}

void alternate(RoutineEncoder& encoder, const Loop& loop, std::size_t state, std::int64_t count,
               Frame& frame, std::vector<Cursor>& cursors) {
  const std::size_t next = frame.input_count + state;
  frame.places[state] = frame.places[next];
  frame.places[count % 2 == 0 ? next : state] =
      encoder.reserve(loop.state_bytes(state) + vector_bytes) +
      phase_of(frame.places[next]) % vector_bytes;
  cursors[state] = {state, 0, Cursor::Switch::OnOddTurns, next};
  cursors[next] = {next, 0, Cursor::Switch::OnOddTurns, state};
}

void encode_planned_turns(RoutineEncoder& encoder, const Loop& loop, const Frame& frame) {
  if (loop.subgraph.form == Subgraph::Form::Scan) return encode_scan(encoder, loop, frame);
  encode_while_loop(encoder, loop, frame);
}

void encode_dense_copy(RoutineEncoder& encoder, const ArraySpec& spec, const Location& from,
                       const Strides& strides, const Location& to) {
  TracedGraph identity;
  identity.inputs = {spec};
  identity.outputs = {0};
  identity.value_count = 1;
  const InputLayout layout{strides, phase_of(from) >= vector_bytes};
  PlannedGraph(identity, {&layout, 1}, encoder.device().id())
      .encode(encoder, {&from, 1}, {&to, 1}, {});
}

void make_dense(RoutineEncoder& encoder, const Loop& loop, std::size_t input, Frame& frame) {
  const ArraySpec& spec = loop.body.inputs[input];
  const Location copy = encoder.reserve(element_count(spec.shape) * size_of(spec.dtype));
  encode_dense_copy(encoder, spec, frame.places[input], frame.strides[input], copy);
  frame.places[input] = copy;
  frame.strides[input] = contiguous_strides(spec.shape);
}

}  // namespace ferrule::detail
