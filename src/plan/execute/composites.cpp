#include "plan/execute/composites.h"

#include "kernels/launches/attention.h"
#include "kernels/launches/operand.h"

#include <algorithm>
#include <utility>

#include "graph/attention.h"
#include "kernels/kernel_set.h"
#include "kernels/launches/convolution.h"
#include "kernels/launches/fft.h"
#include "kernels/launches/linalg.h"
#include "kernels/launches/rope.h"
#include "kernels/launches/selection.h"
#include "ops/linalg_routine.h"
#include "ops/reduce/selection.h"
#include "plan/execute/matmul_binding.h"
#include "plan/index_checks.h"

namespace ferrule::detail {
namespace {

AttentionLayout attention_layout(const Node& node, const AttentionParameters& attention) {
  AttentionLayout layout{.is_aligned = true};
  const auto steps_of = [&](const Array& input) {
    const Layout& own = input.node()->layout;
    // An axis of size 1 may have come with any stride.
    AttentionLayout::Steps steps{0, 0, 0, 1};
    std::int64_t bits = own.offset;
    for (int axis = 0; axis < 3; ++axis)
      bits |= steps[axis] = input.shape()[axis] == 1 ? 0 : own.strides[axis];
    layout.is_aligned &=
        input.node()->has_aligned_storage && bits * input.itemsize() % storage_alignment == 0;
    return steps;
  };
  layout.q = steps_of(node.inputs[0]);
  layout.k = steps_of(node.inputs[1]);
  layout.v = steps_of(node.inputs[2]);
  const CompositeParameters& parameters = node.as<CompositeAttributes>().parameters;
  layout.has_logsumexp = std::holds_alternative<AttentionLogsumexpParameters>(parameters);
  if (std::holds_alternative<AttentionGradientParameters>(parameters))
    layout.cotangent = steps_of(node.inputs[attention.input_count()]);
  for (std::size_t i = needed_inputs(parameters, node.inputs.size()); i < node.inputs.size(); ++i) {
    layout.has_logsumexp = true;
    layout.is_aligned &=
        node.inputs[i].node()->is_dense() && node.inputs[i].node()->has_aligned_storage;
  }
  if (!attention.steps.empty()) {
    const Node& mask = *node.inputs[3].node();
    std::copy_n(broadcast_strides(mask.shape, mask.layout.strides, 4).begin(), 4,
                layout.mask.begin());
  }
  return layout;
}

/// A last axis of size 1 may have come with any stride.
Operand rows_of(const Binding& binding, EntryId entry) {
  Operand operand = binding.operand(entry);
  operand.strides.back() = 1;
  return operand;
}

void encode(const Binding& binding, EntryId id, const RopeParameters& rope) {
  const Node& node = binding.tape.node(id);
  const std::span<const EntryId> inputs = binding.tape.inputs(id);
  binding.kernels.rope(binding.encoder,
                       {node.dtype, node.shape, rows_of(binding, inputs[0]), rope.rotated,
                        rope.interleaved, rope.base, rope.scale, rope.offset,
                        inputs.size() > 1 ? std::optional(binding.locate(inputs[1])) : std::nullopt,
                        binding.locate(id)});
}

AttentionLaunch attention_launch(const Binding& binding, EntryId id,
                                 const AttentionParameters& attention) {
  const std::span<const EntryId> inputs = binding.tape.inputs(id);
  const Node& node = binding.tape.node(id);
  const AttentionLayout layout = attention_layout(node, attention);
  const auto input_if = [&](bool is_there, std::size_t index) {
    return is_there ? binding.locate(inputs[index]) : Location{};
  };
  const bool has_spares = layout.cotangent && layout.has_logsumexp;
  return {attention_shape(node.inputs, attention),
          layout,
          attention.scale,
          binding.locate(inputs[0]),
          binding.locate(inputs[1]),
          binding.locate(inputs[2]),
          input_if(!attention.steps.empty(), 3),
          binding.locate(id),
          input_if(attention.has_sinks, attention.end_of_arrays()),
          input_if(layout.cotangent.has_value(), attention.input_count()),
          input_if(has_spares, inputs.size() - 2),
          input_if(has_spares, inputs.size() - 1)};
}

void encode(const Binding& binding, EntryId id, const AttentionParameters& attention) {
  binding.kernels.attention(binding.encoder, attention_launch(binding, id, attention));
}

void encode(const Binding& binding, EntryId id, const AttentionLogsumexpParameters& logsumexp) {
  AttentionLaunch launch = attention_launch(binding, id, logsumexp);
  launch.logsumexp = std::exchange(launch.out, {});
  binding.kernels.attention(binding.encoder, launch);
}

void encode(const Binding& binding, EntryId id, const ConvolutionParameters& convolution) {
  const std::span<const EntryId> inputs = binding.tape.inputs(id);
  binding.kernels.convolution(binding.encoder, {convolution.shape, binding.locate(inputs[0]),
                                                binding.locate(inputs[1]), binding.locate(id)});
}

void encode(const Binding& binding, EntryId id, const FftParameters& fft) {
  binding.kernels.fft(binding.encoder, {fft.shape, binding.locate(binding.tape.inputs(id).front()),
                                        binding.locate(id)});
}

/// An axis of size 1 may have come with any stride.
shader::MatrixStrides matrix_strides(const Node& node) {
  const Strides& strides = node.layout.strides;
  const std::int64_t row = node.shape[1] != 1 ? strides[1] : strides[2] == 1 ? node.shape[2] : 1;
  return {strides[0], row, node.shape[2] != 1 ? strides[2] : row == 1 ? node.shape[1] : 1};
}

void encode(const Binding& binding, EntryId id, const LinalgParameters& linalg) {
  const EntryId a = binding.tape.inputs(id).front();
  const EntryId b = binding.tape.inputs(id).back();
  binding.kernels.linalg(
      binding.encoder, {linalg_shape(binding.tape.node(id).inputs, linalg.routine),
                        binding.locate(a), binding.locate(b), matrix_strides(binding.tape.node(a)),
                        matrix_strides(binding.tape.node(b)), binding.locate(id),
                        binding.index_checks != nullptr
                            ? binding.index_checks->slot_for(id, binding.encoder.device())
                            : Location{}});
}

void encode(const Binding& binding, EntryId id, const SelectionParameters& selection) {
  const EntryId input = binding.tape.inputs(id).front();
  binding.kernels.select(binding.encoder, {selection_shape(binding.tape[input].array, selection),
                                           binding.locate(input), binding.locate(id)});
}

void encode(const Binding& binding, EntryId id, const QuantizedMatmulParameters& /*product*/) {
  encode_quantized_matmul(binding, id);
}

void encode(const Binding& /*binding*/, EntryId /*id*/,
            const StackedQuantizedMatmulParameters& /*product*/) {}

bool has_kernel(const Node& /*node*/, const StackedQuantizedMatmulParameters& /*product*/) {
  return false;
}

bool has_kernel(const Node& node, const QuantizedMatmulParameters& product) {
  return node.dtype != Dtype::Float64 &&
         kernels_for(node.device)
             .has_quantized_matmul(quantized_matmul_shape(node.inputs, product));
}

bool has_kernel(const Node& node, const RopeParameters& rope) {
  return node.dtype != Dtype::Float64 && !rope.has_offsets;
}

bool has_kernel(const Node& node, const AttentionParameters& attention) {
  if (attention.window != 0 || node.composite<AttentionBiasGradientParameters>() != nullptr ||
      (attention.input_count() > 3 && attention_layout(node, attention).has_logsumexp))
    return false;
  return node.inputs[0].dtype() != Dtype::Float64 &&
         kernels_for(node.device)
             .has_attention(attention_shape(node.inputs, attention),
                            attention_layout(node, attention));
}

bool has_kernel(const Node& node, const ConvolutionParameters& convolution) {
  return kernels_for(node.device).has_convolution(convolution.shape);
}

bool has_kernel(const Node& node, const FftParameters& fft) {
  return kernels_for(node.device).has_fft(fft.shape, {});
}

bool has_kernel(const Node& node, const LinalgParameters& linalg) {
  return kernels_for(node.device).has_linalg(linalg_shape(node.inputs, linalg.routine));
}

bool has_kernel(const Node& node, const SelectionParameters& selection) {
  return kernels_for(node.device).has_selection(selection_shape(node.inputs[0], selection));
}

}  // namespace

bool has_fast_kernel(const Node& composite) {
  return std::visit([&](const auto& parameters) { return has_kernel(composite, parameters); },
                    composite.as<CompositeAttributes>().parameters);
}

void encode_composite(const Binding& binding, EntryId id) {
  std::visit([&](const auto& parameters) { encode(binding, id, parameters); },
             binding.tape.node(id).as<CompositeAttributes>().parameters);
}

bool encode_with_logsumexp(const Binding& binding, EntryId attention, EntryId logsumexp) {
  const Tape& tape = binding.tape;
  const auto parameters_of = [&](EntryId id) {
    return *attention_in(tape.node(id).as<CompositeAttributes>().parameters);
  };
  if (parameters_of(attention) != parameters_of(logsumexp) ||
      !std::ranges::equal(tape.inputs(attention), tape.inputs(logsumexp).first(3)))
    return false;
  AttentionLaunch launch = attention_launch(binding, logsumexp, parameters_of(logsumexp));
  launch.logsumexp = std::exchange(launch.out, binding.locate(attention));
  binding.kernels.attention(binding.encoder, launch);
  return true;
}

}  // namespace ferrule::detail
