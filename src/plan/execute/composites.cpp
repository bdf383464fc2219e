#include "plan/execute/composites.h"

#include <algorithm>
#include <utility>

#include "kernels/kernel_set.h"
#include "kernels/launches/convolution.h"
#include "kernels/launches/fft.h"
#include "kernels/launches/linalg.h"
#include "kernels/launches/operand.h"
#include "kernels/launches/rope.h"
#include "kernels/launches/selection.h"
#include "ops/conv/plain_convolution.h"
#include "ops/fft/plain_fft.h"
#include "ops/linalg_routine.h"
#include "ops/reduce/selection.h"
#include "plan/execute/attention_binding.h"
#include "plan/execute/matmul_binding.h"
#include "plan/execute/recurrence_binding.h"
#include "plan/index_checks.h"

namespace ferrule::detail {
namespace {

/// A last axis of size 1 may have come with any stride.
Operand rows_of(const Binding& binding, EntryId entry) {
  Operand operand = binding.operand(entry);
  operand.strides.back() = 1;
  return operand;
}

void encode(const Binding& binding, EntryId id, const RopeParameters& rope) {
  const Node& node = binding.tape.node(id);
  const std::span<const EntryId> inputs = binding.tape.inputs(id);
  RopeLaunch launch{
      node.dtype,
      node.shape,
      rows_of(binding, inputs[0]),
      rope.rotated,
      rope.interleaved,
      rope.base,
      rope.scale,
      rope.offset,
      rope.has_frequencies(inputs.size()) ? std::optional(binding.locate(inputs[1])) : std::nullopt,
      binding.locate(id)};
  if (const Array& offsets = node.inputs.back(); rope.has_offsets)
    launch.offsets = {binding.locate(inputs.back()), offsets.dtype(), offsets.size() > 1 ? 1 : 0};
  binding.kernels.rope(binding.encoder, launch);
}

void encode(const Binding& binding, EntryId id, const AttentionParameters& /*attention*/) {
  encode_attention_node(binding, id);
}

void encode(const Binding& binding, EntryId id, const ConvolutionParameters& convolution) {
  const std::span<const EntryId> inputs = binding.tape.inputs(id);
  binding.kernels.convolution(binding.encoder, {convolution.shape, binding.locate(inputs[0]),
                                                binding.locate(inputs[1]), binding.locate(id)});
}

FftLayout fft_layout(const Node& node, const FftParameters& fft) {
  const Array& input = node.inputs.front();
  const Strides& strides = input.node()->layout.strides;
  const int frame = input.ndim() - 2 - fft.shape.rank;
  return {is_plain_input(input, fft.shape),
          input.dtype() == Dtype::Float32,
          fft.scale,
          input.shape(frame),
          input.shape(-2),
          frame == 0 ? 0 : strides[0],
          strides[frame],
          strides[input.ndim() - 2],
          strides.back()};
}

void encode(const Binding& binding, EntryId id, const FftParameters& fft) {
  binding.kernels.fft(binding.encoder,
                      {fft.shape, fft_layout(binding.tape.node(id), fft),
                       binding.locate(binding.tape.inputs(id).front()), binding.locate(id)});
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

void encode(const Binding& binding, EntryId id, const RecurrenceParameters& /*recurrence*/) {
  encode_recurrence(binding, id);
}

void encode(const Binding& binding, EntryId id, const SelectionParameters& selection) {
  const EntryId input = binding.tape.inputs(id).front();
  binding.kernels.select(binding.encoder, {selection_shape(binding.tape[input].array, selection),
                                           binding.locate(input), binding.locate(id)});
}

void encode(const Binding& binding, EntryId id, const QuantizedMatmulParameters& /*product*/) {
  encode_quantized_matmul(binding, id);
}

void encode(const Binding& binding, EntryId id, const MaskedMatmulParameters& /*product*/) {
  encode_masked_matmul(binding, id);
}

void encode(const Binding& /*binding*/, EntryId /*id*/,
            const StackedQuantizedMatmulParameters& /*product*/) {}

bool has_kernel(const Node& /*node*/, const StackedQuantizedMatmulParameters& /*product*/) {
  return false;
}

bool has_kernel(const Node& /*node*/, const MaskedMatmulParameters& /*product*/) { return true; }

bool has_kernel(const Node& node, const QuantizedMatmulParameters& product) {
  return node.dtype != Dtype::Float64 &&
         kernels_for(node.device)
             .has_quantized_matmul(quantized_matmul_shape(node.inputs, product));
}

bool has_kernel(const Node& node, const RopeParameters& /*rope*/) {
  return node.dtype != Dtype::Float64;
}

bool has_kernel(const Node& node, const AttentionParameters& /*attention*/) {
  return has_attention_kernel(node);
}

bool has_kernel(const Node& node, const ConvolutionParameters& convolution) {
  return !is_sum_of_shifts(convolution.shape) &&
         kernels_for(node.device).has_convolution(convolution.shape);
}

bool has_kernel(const Node& node, const FftParameters& fft) {
  return kernels_for(node.device).has_fft(fft.shape, fft_layout(node, fft));
}

bool has_kernel(const Node& node, const LinalgParameters& linalg) {
  return kernels_for(node.device).has_linalg(linalg_shape(node.inputs, linalg.routine));
}

bool has_kernel(const Node& node, const RecurrenceParameters& /*recurrence*/) {
  return has_recurrence_kernel(node);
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

}  // namespace ferrule::detail
