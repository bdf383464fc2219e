#include "plan/execute/attention_binding.h"

#include <algorithm>
#include <utility>

#include "graph/attention.h"
#include "kernels/kernel_set.h"
#include "kernels/launches/attention.h"

namespace ferrule::detail {
namespace {

const CompositeParameters& parameters_of(const Node& node) {
  return node.as<CompositeAttributes>().parameters;
}

/// An axis of size 1 may have come with any stride.
AttentionLayout::Steps steps_of(const Array& input) {
  AttentionLayout::Steps steps{};
  for (int axis = 0; axis < 4; ++axis)
    steps[axis] = input.shape()[axis] == 1 ? 0 : input.node()->layout.strides[axis];
  return steps;
}

AttentionLayout attention_layout(const Node& node) {
  const AttentionParameters& attention = *attention_in(parameters_of(node));
  AttentionLayout layout{.is_aligned = true};
  const auto rows_of = [&](const Array& input) {
    AttentionLayout::Steps steps = steps_of(input);
    const std::int64_t bits = input.node()->layout.offset | steps[0] | steps[1] | steps[2];
    layout.is_aligned &=
        input.node()->has_aligned_storage && bits * input.itemsize() % storage_alignment == 0;
    steps[3] = 1;
    return steps;
  };
  layout.q = rows_of(node.inputs[0]);
  layout.k = rows_of(node.inputs[1]);
  layout.v = rows_of(node.inputs[2]);
  for (int i = 0; i < attention.steps.array_count(); ++i)
    layout.arrays[i] = steps_of(node.inputs[3 + i]);
  for (std::size_t i = 0; attention.bits != 0 && i < layout.scales.size(); ++i)
    layout.scales[i] = steps_of(node.inputs[attention.end_of_arrays() + i]);
  if (const auto* logsumexp = node.composite<AttentionLogsumexpParameters>())
    layout.logsumexp_terms = logsumexp->terms;
  if (const auto* bias = node.composite<AttentionBiasGradientParameters>())
    layout.bias_step = bias->step;
  if (!is_attention_gradient(parameters_of(node))) return layout;
  layout.cotangent = rows_of(node.inputs[attention.input_count()]);
  for (std::size_t i = attention.input_count() + 1; i < node.inputs.size(); ++i) {
    const Node& spare = *node.inputs[i].node();
    layout.logsumexp_terms = static_cast<int>(node.inputs.back().shape(3));
    layout.is_aligned &= spare.is_dense() && spare.has_aligned_storage;
  }
  return layout;
}

AttentionLaunch attention_launch(const Binding& binding, EntryId id) {
  const Node& node = binding.tape.node(id);
  const AttentionParameters& attention = *attention_in(parameters_of(node));
  const EntryId* input = binding.tape.inputs(id).data();
  const auto next = [&] { return binding.locate(*input++); };
  AttentionLaunch launch{attention_shape(node.inputs, attention),
                         attention_layout(node),
                         next(),
                         next(),
                         next(),
                         binding.locate(id)};
  std::generate_n(launch.arrays.begin(), attention.steps.array_count(), next);
  if (attention.has_sinks) launch.sinks = next();
  if (attention.bits != 0) std::ranges::generate(launch.scales, next);
  if (launch.layout.cotangent) launch.cotangent = next();
  if (launch.layout.logsumexp_terms == 0) return launch;
  if (launch.layout.cotangent) launch.result = next();
  launch.logsumexp = launch.layout.cotangent ? next() : std::exchange(launch.out, {});
  return launch;
}

}  // namespace

bool has_attention_kernel(const Node& node) {
  const AttentionParameters& attention = *attention_in(parameters_of(node));
  const auto is_dense = [](const Array& spare) { return spare.node()->is_dense(); };
  return node.inputs[0].dtype() != Dtype::Float64 &&
         std::all_of(node.inputs.begin() + needed_inputs(parameters_of(node), node.inputs.size()),
                     node.inputs.end(), is_dense) &&
         kernels_for(node.device)
             .has_attention(attention_shape(node.inputs, attention), attention_layout(node));
}

void encode_attention_node(const Binding& binding, EntryId id) {
  binding.kernels.attention(binding.encoder, attention_launch(binding, id));
}

bool encode_with_logsumexp(const Binding& binding, EntryId attention, EntryId logsumexp) {
  const Tape& tape = binding.tape;
  const std::span<const EntryId> inputs = tape.inputs(logsumexp);
  if (*attention_in(parameters_of(tape.node(attention))) !=
          *attention_in(parameters_of(tape.node(logsumexp))) ||
      !std::ranges::equal(tape.inputs(attention), inputs.first(inputs.size() - 1)))
    return false;
  AttentionLaunch launch = attention_launch(binding, logsumexp);
  launch.out = binding.locate(attention);
  binding.kernels.attention(binding.encoder, launch);
  return true;
}

}  // namespace ferrule::detail
