#include "ops/attention/attention_backward.h"

#include "ferrule/ops.h"
#include "graph/attention.h"
#include "ops/attention/plain_attention.h"
#include "ops/composites.h"
#include "ops/elementwise/slopes.h"
#include "ops/indexing/windows.h"
#include "runtime/device_scope.h"
#include "runtime/device_traits.h"

namespace ferrule::detail {
namespace {

Array decompose_logsumexp(std::span<const Array> all, const CompositeParameters& given,
                          DeviceId device) {
  const DeviceScope scope(device);
  const auto& parameters = std::get<AttentionLogsumexpParameters>(given);
  return plain_logsumexp(all.first(parameters.input_count()), parameters);
}

Array decompose_gradients(std::span<const Array> all, const CompositeParameters& given,
                          DeviceId device) {
  const DeviceScope scope(device);
  const auto& parameters = std::get<AttentionGradientParameters>(given);
  if (const std::size_t needed = needed_inputs(given, all.size()); needed < all.size())
    return composite_of(all.first(needed), parameters);
  const AttentionShape shape = attention_shape(all, parameters);
  const Arrays gradients =
      plain_attention_gradients(all.first(all.size() - 1), parameters, all.back());
  const PackedGradients packed(shape);
  Arrays rows;
  for (const int i : {0, 1, 2})
    rows.push_back(flatten(contiguous(swapaxes(astype(gradients[i], shape.dtype), 1, 2)),
                           packed.is_interleaved ? 2 : 1, 3));
  if (packed.is_interleaved) rows = {flatten(concatenate(rows, 2), 1, 2)};
  if (parameters.has_sinks) {
    const Array terms = flatten(where(arange(shape.queries) == 0, gradients.back(), 0), 1, 3);
    rows.push_back(pad(astype(terms, shape.dtype),
                       {{0, 0}, {0, packed.size - packed.sinks - terms.shape(1)}}));
  }
  return concatenate(rows, 1);
}

Array decompose_bias_gradient(std::span<const Array> all, const CompositeParameters& given,
                              DeviceId device) {
  const DeviceScope scope(device);
  const auto& parameters = std::get<AttentionBiasGradientParameters>(given);
  if (const std::size_t needed = needed_inputs(given, all.size()); needed < all.size())
    return composite_of(all.first(needed), parameters);
  return plain_bias_gradient(all.first(all.size() - 1), parameters, all.back());
}

/// A GPU's threadgroup takes a block of keys through all the heads that share it. With too few keys
/// to fill the device, each head does better with a copy.
bool repays_repeating(const Array& q, const Array& k) {
  const DeviceTraits& device = traits_of(default_device());
  return q.shape(1) > k.shape(1) && device.is_simt && device.has_attention_gradient &&
         q.shape(2) >= 128 && k.shape(0) * k.shape(1) * k.shape(2) <= 4096;
}

}  // namespace

Array composite_of(std::span<const Array> inputs, const AttentionLogsumexpParameters& parameters) {
  Shape shape = inputs[0].shape();
  shape.back() = parameters.terms;
  return make_composite(parameters, decompose_logsumexp, attention_operands(inputs, parameters),
                        shape, default_device(), Dtype::Float32);
}

Array composite_of(std::span<const Array> inputs, const AttentionGradientParameters& parameters) {
  const Operands all = attention_operands(inputs, parameters);
  const AttentionShape shape = attention_shape(all, parameters);
  return make_composite(parameters, decompose_gradients, all,
                        {shape.batch, PackedGradients(shape).size}, default_device());
}

Array composite_of(std::span<const Array> inputs,
                   const AttentionBiasGradientParameters& parameters) {
  const Operands all = attention_operands(inputs, parameters);
  const Array& bias = all[3 + parameters.steps.arrays_before(parameters.step)];
  return make_composite(parameters, decompose_bias_gradient, all,
                        {bias.shape(0), all[0].shape(1), all[0].shape(2), all[1].shape(2)},
                        default_device(), bias.dtype());
}

AttentionBackward::AttentionBackward(std::span<const Array> inputs,
                                     const AttentionParameters& parameters, const Array& result,
                                     const Array& cotangent)
    : parameters_(parameters), inputs_(without_hidden_keys(inputs, parameters)) {
  inputs_.push_back(cotangent);
  if (!traits_of(default_device()).reuses_logsumexp || result.dtype() == Dtype::Float64) return;
  Arrays with_result(inputs.begin(), inputs.end());
  with_result.push_back(result);
  inputs_.push_back(result);
  inputs_.push_back(composite_of(
      with_result, AttentionLogsumexpParameters{parameters, parameters.steps.empty() ? 1 : 2}));
}

Arrays AttentionBackward::of_operands() const {
  Arrays inputs = inputs_;
  const std::int64_t copies =
      repays_repeating(inputs[0], inputs[1]) ? inputs[0].shape(1) / inputs[1].shape(1) : 1;
  for (const int i : {1, 2}) inputs[i] = repeat(inputs[i], copies, 1);
  const Array rows = composite_of(inputs, AttentionGradientParameters{parameters_});
  const AttentionShape shape = attention_shape(inputs, parameters_);
  const PackedGradients packed(shape);
  const auto take = [](const Array& from, std::int64_t first, const Shape& sizes) {
    const int last = from.ndim() - 1;
    return unflatten(slice_axis(from, last, {first, first + element_count(sizes)}), last, sizes);
  };
  const Array whole =
      packed.is_interleaved ? take(rows, 0, {shape.keys, packed.q.position_step}) : rows;
  Arrays gradients;
  for (const PackedGradients::Part& part : {packed.q, packed.k, packed.v}) {
    const Shape& own = inputs[gradients.size()].shape();
    const Shape sizes =
        packed.is_interleaved ? Shape{own[1], own[3]} : Shape{own[2], own[1], own[3]};
    Array found = take(whole, part.first, sizes);
    if (copies > 1 && !gradients.empty()) found = sum(unflatten(found, 2, {-1, copies}), 3);
    gradients.push_back(swapaxes(found, 1, 2));
  }
  if (parameters_.has_sinks) {
    const Array& sinks = inputs_[parameters_.end_of_arrays()];
    const Array terms = take(rows, packed.sinks, {shape.query_heads, shape.queries, 1});
    gradients.push_back(summed_to(astype(terms, sinks.dtype()), sinks));
  }
  return gradients;
}

Array AttentionBackward::of_bias(int step) const {
  return summed_to(composite_of(inputs_, AttentionBiasGradientParameters{parameters_, step}),
                   inputs_[3 + parameters_.steps.arrays_before(step)]);
}

}  // namespace ferrule::detail
