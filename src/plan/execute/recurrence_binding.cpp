#include "plan/execute/recurrence_binding.h"

#include <algorithm>

#include "kernels/kernel_set.h"
#include "kernels/launches/recurrence.h"
#include "ops/recurrence/recurrence.h"

namespace ferrule::detail {
namespace {

/// An axis of size 1 may have come with any stride.
Operand operand_at(const Binding& binding, EntryId entry) {
  const Node& node = binding.tape.node(entry);
  return {binding.locate(entry), broadcast_strides(node.shape, node.layout.strides, 4)};
}

RecurrenceLaunch launch_of(const Binding& binding, EntryId id) {
  const Node& node = binding.tape.node(id);
  const RecurrenceParameters& parameters = *node.composite<RecurrenceParameters>();
  const std::span<const EntryId> inputs = binding.tape.inputs(id);
  RecurrenceLaunch launch{recurrence_shape(node.inputs, parameters)};
  const std::size_t count = launch.shape.operand_count();
  for (std::size_t i = 0; i < count; ++i) launch.operands[i] = operand_at(binding, inputs[i]);
  switch (parameters.part) {
    case RecurrencePart::State: launch.state = binding.locate(id); break;
    case RecurrencePart::Outputs: launch.outputs = binding.locate(id); break;
    case RecurrencePart::Gradient:
      launch.gradient = {operand_at(binding, inputs[count]), operand_at(binding, inputs.back()),
                         binding.locate(id)};
      break;
  }
  return launch;
}

}  // namespace

bool has_recurrence_kernel(const Node& node) {
  const RecurrenceShape shape =
      recurrence_shape(node.inputs, *node.composite<RecurrenceParameters>());
  return shape.dtype != Dtype::Float64 && kernels_for(node.device).has_recurrence(shape);
}

void encode_recurrence(const Binding& binding, EntryId id) {
  binding.kernels.recurrence(binding.encoder, launch_of(binding, id));
}

bool encode_with_outputs(const Binding& binding, EntryId state, EntryId outputs) {
  const Tape& tape = binding.tape;
  const auto* first = tape.node(state).composite<RecurrenceParameters>();
  const auto* second = tape.node(outputs).composite<RecurrenceParameters>();
  // A transform makes each node's views of the operands apart.
  const auto is_same = [&](EntryId one, EntryId other) {
    const Node& a = tape.node(one);
    const Node& b = tape.node(other);
    return binding.plan.value_of[one] == binding.plan.value_of[other] && a.shape == b.shape &&
           a.dtype == b.dtype && a.layout.offset == b.layout.offset &&
           a.layout.strides == b.layout.strides;
  };
  const std::span<const EntryId> inputs = tape.inputs(outputs);
  if (first->part != RecurrencePart::State ||
      *second != RecurrenceParameters{first->rule, first->gate, RecurrencePart::Outputs} ||
      !std::ranges::equal(tape.inputs(state), inputs.first(inputs.size() - 1), is_same))
    return false;
  RecurrenceLaunch launch = launch_of(binding, outputs);
  launch.state = binding.locate(state);
  binding.kernels.recurrence(binding.encoder, launch);
  return true;
}

}  // namespace ferrule::detail
