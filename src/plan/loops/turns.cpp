#include "plan/loops/turns.h"

#include <algorithm>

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

/// A state lives in the row that stacks it, if there is one. Otherwise it is overwritten in place
/// where the plan allows that, and else it alternates.
void encode_scan(RoutineEncoder& encoder, const Loop& loop, const Frame& whole) {
  const Subgraph& scan = loop.subgraph;
  const std::size_t first_output = whole.input_count;
  std::vector<Cursor> cursors = moving_cursors(loop.turn_bytes(whole));
  Frame frame = loop.turn_frame(whole, 0);
  TracedGraph body = loop.body;
  std::vector<std::optional<std::size_t>> rows(scan.state_count);
  for (std::size_t i = 0; i < scan.state_count; ++i) {
    const std::size_t next = first_output + i;
    frame.places[i] = frame.places[next];
    if (!(rows[i] = row_of_state(loop, i))) continue;
    // The row's own place is then free to lead to the state's result.
    const std::size_t row = first_output + *rows[i];
    const std::int64_t stride = std::exchange(cursors[row].stride_bytes, 0);
    std::swap(frame.places[i], frame.places[row]);
    frame.places[next] = frame.places[i] + stride;
    cursors[i] = {i, stride};
    cursors[next] = {next, stride, Cursor::Switch::OnLastTurn, row};
    body.outputs[*rows[i]] = -1;
  }

  RoutineEncoder routine(&encoder);
  const Frame inner = frame.within(routine, cursors);
  std::vector<Location> outputs;
  for (std::size_t i = 0; i < body.outputs.size(); ++i) {
    if (body.outputs[i] >= 0) outputs.push_back(inner.results()[i]);
  }
  std::erase(body.outputs, -1);
  const PlannedGraph planned(body, inner.layouts(), scan.device, scan.state_count);
  for (std::size_t i = 0; i < scan.state_count; ++i) {
    if (!rows[i] && planned.works_in_place(i)) {
      outputs[i] = inner.places[i];
    } else if (!rows[i]) {
      alternate(encoder, loop, i, scan.length, frame, cursors);
    }
    encoder.copy(whole.places[i], frame.places[i], loop.state_bytes(i));
  }
  planned.encode(routine, inner.inputs(), outputs, inner.faults());
  const RoutineHandle turn = routine.finish();
  const TurnLength length = turn->effort().flops > 0x1p36 ? TurnLength::Long : TurnLength::Short;
  encode_turns(encoder, turn, scan.length, std::move(cursors), length, turn_args(loop, frame));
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
  const PlannedGraph planned(loop.body, inner.layouts(), loop.subgraph.device, state_count);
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
  frame.places[count % 2 == 0 ? next : state] = encoder.reserve(loop.state_bytes(state));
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
  const InputLayout layout{strides, alignment_of(from)};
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
