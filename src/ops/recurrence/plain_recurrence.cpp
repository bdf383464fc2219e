// A recurrence and its gradient as scans, one position at a time.
#include "ferrule/ops.h"
#include "ops/control/bodies.h"
#include "ops/recurrence/recurrence.h"
#include "runtime/device_scope.h"

namespace ferrule::detail {
namespace {

using In = RecurrenceOperand;

/// A sequence whose slices broadcast to the state, along its rows or along its columns.
Array by_position(const Array& a, const Array& state, bool is_by_row) {
  const Array repeated = repeat(astype(a, state.dtype()), state.shape(1) / a.shape(2), 2);
  return swapaxes(expand_dims(repeated, is_by_row ? 4 : 3), 0, 1);
}

/// The operands as sequences, with g for the decay. The state stays as it is.
Arrays sequences_of(std::span<const Array> inputs, const RecurrenceShape& shape) {
  Arrays operands(inputs.begin(), inputs.begin() + static_cast<int>(shape.operand_count()));
  if (shape.gate == RecurrenceGate::Selective)
    operands[In::decay] = exp(operands[In::rate] * operands[In::decay]);
  for (std::size_t i = 0; i < operands.size(); ++i) {
    if (i != In::state)
      operands[i] = by_position(operands[i], inputs[In::state], RecurrenceShape::is_by_row(i));
  }
  return operands;
}

Array along_rows(const Array& a, const Array& b) { return sum(a * b, -1, true); }
Array along_columns(const Array& a, const Array& b) { return sum(a * b, -2, true); }

/// One position, given its operands and the state before it.
struct Position {
  Position(const Arrays& in, RecurrenceRule rule)
      : decayed(in[In::state] * in[In::decay]),
        recalled(rule == RecurrenceRule::LowRank ? along_rows(in[In::state], in[In::a])
                                                 : along_rows(decayed, in[In::k])),
        target(rule == RecurrenceRule::Delta ? in[In::v] - recalled : in[In::v]),
        update(target * in[In::rate]),
        state(decayed + update * in[In::k]) {
    if (rule == RecurrenceRule::LowRank) state = state + recalled * in[In::b];
  }

  Array decayed;
  Array recalled;
  Array target;
  Array update;
  Array state;
};

/// The last state, and a stack of what `keep` gives for each position.
template <typename Keep>
Arrays scan_forward(const Arrays& sequences, const RecurrenceShape& shape, const Keep& keep) {
  LoopBuilder loop;
  Arrays in;
  for (const Array& own : sequences)
    in.push_back(in.size() == In::state ? loop.add_state(own) : loop.add_sequence(own));
  const Array state = Position(in, shape.rule).state;
  Arrays outputs = keep(in, state);
  outputs.insert(outputs.begin(), state);
  return loop.scan(outputs, shape.length, false);
}

/// The cotangents of one position's operands, given those of its output and of the state after it.
Arrays step_back(const Arrays& in, RecurrenceRule rule, const Array& of_output,
                 const Array& of_next) {
  const Position position(in, rule);
  const Array of_state = of_next + of_output * in[In::q];
  const Array of_update = along_rows(of_state, in[In::k]);
  Arrays of = in;
  of[In::q] = along_columns(position.state, of_output);
  of[In::k] = along_columns(of_state, position.update);
  of[In::v] = of_update * in[In::rate];
  of[In::rate] = of_update * position.target;
  Array of_decayed = of_state;
  if (rule == RecurrenceRule::Delta) {
    of_decayed = of_state - of[In::v] * in[In::k];
    of[In::k] = of[In::k] - along_columns(position.decayed, of[In::v]);
  }
  of[In::decay] = along_columns(of_decayed, in[In::state]);
  of[In::state] = of_decayed * in[In::decay];
  if (rule == RecurrenceRule::LowRank) {
    const Array of_recalled = along_rows(of_state, in[In::b]);
    of[In::a] = along_columns(in[In::state], of_recalled);
    of[In::b] = along_columns(of_state, position.recalled);
    of[In::state] = of[In::state] + of_recalled * in[In::a];
  }
  return of;
}

Array scan_backward(Arrays sequences, const RecurrenceShape& shape, const Array& of_outputs,
                    const Array& of_last) {
  const auto state_before = [](const Arrays& in, const Array&) { return Arrays{in[In::state]}; };
  sequences[In::state] = scan_forward(sequences, shape, state_before).back();
  const Array cotangents = by_position(of_outputs, of_last, true);

  LoopBuilder loop;
  const Array of_next = loop.add_state(of_last);
  Arrays in;
  for (const Array& sequence : sequences) in.push_back(loop.add_sequence(sequence));
  Arrays of = step_back(in, shape.rule, loop.add_sequence(cotangents), of_next);
  std::swap(of.front(), of[In::state]);  // A loop's state comes first.
  Arrays parts = loop.scan(of, shape.length, true);
  std::swap(parts.front(), parts[In::state]);
  for (std::size_t i = 0; i < parts.size(); ++i)
    parts[i] = flatten(i == In::state ? parts[i] : swapaxes(parts[i], 0, 1), 1);
  return concatenate(parts, 1);
}

}  // namespace

Array scan_positions(std::span<const Array> inputs, const CompositeParameters& parameters,
                     DeviceId device) {
  const DeviceScope scope(device);
  const auto& own = std::get<RecurrenceParameters>(parameters);
  const RecurrenceShape shape = recurrence_shape(inputs, own);
  const Arrays sequences = sequences_of(inputs, shape);
  if (own.part == RecurrencePart::Gradient)
    return scan_backward(sequences, shape, inputs[inputs.size() - 2], inputs.back());
  const bool has_outputs = own.part == RecurrencePart::Outputs;
  const Array last = scan_forward(sequences, shape, [&](const Arrays& in, const Array& state) {
                       return has_outputs ? Arrays{sum(state * in[In::q], -1)} : Arrays{};
                     }).back();
  return has_outputs ? astype(swapaxes(last, 0, 1), shape.dtype) : last;
}

}  // namespace ferrule::detail
