#include "plan/composites.h"

namespace ferrule::detail {
namespace {

AttentionShape attention_shape(const Node& node, const AttentionParameters& parameters) {
  const Shape& q = node.inputs[0].shape();
  const Shape& v = node.inputs[2].shape();
  MaskKind mask = parameters.causal ? MaskKind::Causal : MaskKind::None;
  if (parameters.has_mask) {
    mask = node.inputs[3].dtype() == Dtype::Bool ? MaskKind::Boolean : MaskKind::Additive;
  }
  return {node.dtype, mask, q[0], q[1], v[1], q[2], v[2], q[3], v[3]};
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

void encode(const Binding& binding, EntryId id, const AttentionParameters& attention) {
  const std::span<const EntryId> inputs = binding.tape.inputs(id);
  AttentionLaunch launch{attention_shape(binding.tape.node(id), attention),
                         attention.scale,
                         rows_of(binding, inputs[0]),
                         rows_of(binding, inputs[1]),
                         rows_of(binding, inputs[2]),
                         {},
                         binding.locate(id)};
  if (attention.has_mask) {
    const Node& mask = binding.tape.node(inputs[3]);
    launch.mask = {binding.locate(inputs[3]),
                   broadcast_strides(mask.shape, mask.layout.strides, 4)};
  }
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

bool has_kernel(const Node& node, const RopeParameters& /*rope*/) {
  return node.dtype != Dtype::Float64;
}

bool has_kernel(const Node& node, const AttentionParameters& attention) {
  return node.dtype != Dtype::Float64 && !attention.has_sinks &&
         kernels_for(node.device).has_attention(attention_shape(node, attention));
}

bool has_kernel(const Node& node, const ConvolutionParameters& convolution) {
  return kernels_for(node.device).has_convolution(convolution.shape);
}

bool has_kernel(const Node& node, const FftParameters& fft) {
  return kernels_for(node.device).has_fft(fft.shape);
}

}  // namespace

bool has_fast_kernel(const Node& composite) {
  return std::visit([&](const auto& parameters) { return has_kernel(composite, parameters); },
                    composite.payload_as<CompositePayload>().parameters);
}

void encode_composite(const Binding& binding, EntryId id) {
  std::visit([&](const auto& parameters) { encode(binding, id, parameters); },
             binding.tape.node(id).payload_as<CompositePayload>().parameters);
}

}  // namespace ferrule::detail
