#include "ops/attention/plain_attention.h"

#include <algorithm>
#include <limits>

#include "base/sizes.h"
#include "ferrule/ops.h"
#include "graph/trace.h"
#include "ops/checks.h"
#include "ops/composites.h"
#include "ops/elementwise/slopes.h"
#include "ops/indexing/windows.h"
#include "runtime/device_scope.h"
#include "runtime/device_traits.h"

namespace ferrule::detail {
namespace {

constexpr double minus_infinity = -std::numeric_limits<double>::infinity();

/// Some queries, and the keys that they can see.
struct AttentionBlock {
  Slice queries;
  Slice keys;
};

std::vector<AttentionBlock> attention_blocks(std::span<const Array> inputs,
                                             const AttentionParameters& parameters) {
  const DeviceTraits& device = traits_of(default_device());
  const std::int64_t queries = inputs[0].shape(2);
  const std::int64_t keys = inputs[1].shape(2);
  const std::int64_t row =
      std::max<std::int64_t>(inputs[0].shape(0) * inputs[0].shape(1) * keys, 1);
  const std::int64_t step =
      round_up(ceil_div(device.attention_block_scores, row), device.attention_block_queries);
  std::vector<AttentionBlock> blocks;
  for (std::int64_t first = 0; first < queries; first += step) {
    const std::int64_t end = std::min(first + step, queries);
    // With no key to see, a block takes in the next queries too.
    if (parameters.causal && end + keys - queries < 1) continue;
    blocks.push_back(
        {{blocks.empty() ? 0 : first, end}, {0, parameters.causal ? end + keys - queries : keys}});
  }
  return blocks;
}

bool has_rows(const Array& mask) { return mask.ndim() >= 2 && mask.shape(-2) != 1; }

/// The part of each input that a block uses. All but the mask are in the working dtype.
Arrays parts_for(const AttentionBlock& block, const Arrays& wide,
                 const AttentionParameters& parameters) {
  Arrays parts = wide;
  parts[0] = astype(slice_axis(wide[0], 2, block.queries), wide[1].dtype());
  for (const int i : {1, 2}) parts[i] = slice_axis(wide[i], 2, block.keys);
  if (parameters.has_mask && has_rows(wide[3]))
    parts[3] = slice_axis(wide[3], wide[3].ndim() - 2, block.queries);
  return parts;
}

/// With k and v in the working dtype.
Arrays widened(std::span<const Array> inputs) {
  Arrays wide(inputs.begin(), inputs.end());
  // The marks keep the planner from holding the forward pass's copies for the backward one.
  for (const int i : {1, 2})
    wide[i] = astype(make_mark(wide[i], Mark::Barrier), working_dtype(wide[i].dtype()));
  return wide;
}

/// The rows of the heads that share a key head, under one another, so that the keys and values are
/// neither repeated nor read twice.
Array by_key_head(const Array& x, std::int64_t key_heads) {
  return reshape(x, {x.shape(0), key_heads, x.shape(1) / key_heads * x.shape(2), x.shape(3)});
}

Array grouped_matmul(const Array& x, const Array& y) {
  return reshape(matmul(by_key_head(x, y.shape(1)), y),
                 {x.shape(0), x.shape(1), x.shape(2), y.shape(3)});
}

Array is_visible(const Array& mask) { return mask.dtype() == Dtype::Bool ? mask : !isneginf(mask); }

/// With zeros for the keys that a mask array hides from every query, such as padding. Whatever they
/// hold then reaches no gradient.
Arrays without_hidden_keys(std::span<const Array> inputs, const AttentionParameters& parameters) {
  Arrays cleared(inputs.begin(), inputs.end());
  if (!parameters.has_mask) return cleared;
  Shape shape = inputs[3].shape();
  while (shape.size() < 4) shape.insert(shape.begin(), 1);
  const Array by_query = reshape(is_visible(inputs[3]), shape);
  const Array is_seen = any(by_key_head(by_query, std::min(shape[1], inputs[1].shape(1))), 2, true);
  for (const int i : {1, 2}) cleared[i] = where(matrix_transpose(is_seen), inputs[i], 0);
  return cleared;
}

/// The values' NaNs and infinities, which a GEMM would multiply by the zero weights of hidden keys.
/// So they are taken out, and added to the rows that see any. See Note [Hidden keys].
class NonFiniteValues {
 public:
  NonFiniteValues(const Array& values, std::int64_t heads)
      : by_key_(
            repeat(matrix_transpose(any(!isfinite(values), 3, true)), heads / values.shape(1), 1)),
        by_feature_(repeat(sum(where(isfinite(values), 0, stop_gradient(values)), 2, true),
                           heads / values.shape(1), 1)) {}

  [[nodiscard]] Array added_to(const Array& result, const Array& weights, Slice keys) const {
    const Array seen = sum(where(slice_axis(by_key_, 3, keys), stop_gradient(weights), 0), 3, true);
    return result + where(seen > 0, by_feature_, 0);
  }

 private:
  Array by_key_;
  Array by_feature_;
};

Array scores_of(std::span<const Array> inputs, const AttentionParameters& parameters) {
  Array scores = grouped_matmul(inputs[0], matrix_transpose(inputs[1])) * parameters.scale;
  if (parameters.causal) {
    const std::int64_t queries = scores.shape(2);
    const std::int64_t keys = scores.shape(3);
    return where(tri(queries, keys, keys - queries, Dtype::Bool), scores, minus_infinity);
  }
  if (!parameters.has_mask) return scores;
  const Array& mask = inputs[3];
  return where(is_visible(mask), mask.dtype() == Dtype::Bool ? scores : scores + mask,
               minus_infinity);
}

struct Weights {
  Array of_keys;
  std::optional<Array> of_sinks;
};

/// A softmax in which a row of minus infinities gives zeros.
Weights weights_of(const Arrays& parts, const AttentionParameters& parameters) {
  const Array scores = scores_of(parts, parameters);
  Array largest = max(stop_gradient(scores), 3, true);
  if (parameters.has_sinks) largest = maximum(largest, stop_gradient(parts.back()));
  const Array shift = where(isneginf(largest), 0, largest);
  Weights weights{exp(scores - shift), {}};
  Array total = sum(weights.of_keys, 3, true);
  if (parameters.has_sinks) total += weights.of_sinks.emplace(exp(parts.back() - shift));
  // Any other row has a weight of 1 at its largest score.
  const Array factor = reciprocal(maximum(total, 0.5));
  weights.of_keys *= factor;
  if (weights.of_sinks) *weights.of_sinks *= factor;
  return weights;
}

/// Adds to the first keys of `total`, and gives their new values.
Array add_to_keys(Array& total, const Array& term, Slice keys) {
  Window window = whole_window(total.shape());
  narrow(window, 2, keys);
  Array sum = make_slice(total, window) + term;
  total = make_slice_update(total, sum, window, default_device());
  return sum;
}

Array plain_logsumexp(std::span<const Array> all, const CompositeParameters& given,
                      DeviceId device) {
  const DeviceScope scope(device);
  const AttentionParameters& parameters = *attention_in(given);
  const Arrays wide = widened(all.first(3));
  Arrays parts;
  for (const AttentionBlock& block : attention_blocks(all, parameters))
    parts.push_back(logsumexp(scores_of(parts_for(block, wide, parameters), parameters), 3, true));
  return astype(concatenate(parts, 2), Dtype::Float32);
}

Array packed_gradients(std::span<const Array> all, const CompositeParameters& given,
                       DeviceId device) {
  const DeviceScope scope(device);
  const AttentionParameters& parameters = *attention_in(given);
  if (const std::size_t needed = needed_inputs(given, all.size()); needed < all.size())
    return composite_of(all.first(needed), AttentionGradientParameters{parameters});
  const AttentionShape shape = attention_shape(all, parameters);
  const Arrays gradients = plain_attention_gradients(all.first(all.size() - 1), parameters,
                                                     all.back(), MaskGradient::Skip);
  const PackedGradients packed(shape);
  Arrays rows;
  for (const int i : {0, 1, 2})
    rows.push_back(flatten(contiguous(swapaxes(astype(gradients[i], shape.dtype), 1, 2)),
                           packed.is_interleaved ? 2 : 1, 3));
  if (packed.is_interleaved) rows = {flatten(concatenate(rows, 2), 1, 2)};
  if (shape.has_sinks) {
    const Array terms = flatten(where(arange(shape.queries) == 0, gradients.back(), 0), 1, 3);
    rows.push_back(pad(astype(terms, shape.dtype),
                       {{0, 0}, {0, packed.size - packed.sinks - terms.shape(1)}}));
  }
  return concatenate(rows, 1);
}

}  // namespace

Array plain_attention(std::span<const Array> inputs, const AttentionParameters& parameters) {
  Arrays wide = widened(inputs);
  std::optional<NonFiniteValues> non_finite;
  if (parameters.causal || parameters.has_mask) {
    non_finite.emplace(wide[2], inputs[0].shape(1));
    wide[2] = where(isfinite(wide[2]), wide[2], 0);
  }
  Arrays results;
  for (const AttentionBlock& block : attention_blocks(inputs, parameters)) {
    const Arrays parts = parts_for(block, wide, parameters);
    const Array weights = weights_of(parts, parameters).of_keys;
    Array result = grouped_matmul(weights, parts[2]);
    if (non_finite) result = non_finite->added_to(result, weights, block.keys);
    results.push_back(astype(swapaxes(result, 1, 2), inputs[0].dtype()));
  }
  return concatenate(results, 1);
}

Arrays plain_attention_gradients(std::span<const Array> inputs,
                                 const AttentionParameters& parameters, const Array& cotangent,
                                 MaskGradient mask_gradient) {
  // Only the gradient of a mask does not come by way of `attention_gradients`.
  const Arrays wide = mask_gradient == MaskGradient::Skip
                          ? widened(inputs)
                          : widened(without_hidden_keys(inputs, parameters));
  const Dtype working = wide[1].dtype();
  const auto summed_over_queries = [&](const Array& x, const Array& y) {
    return matmul(matrix_transpose(by_key_head(x, wide[1].shape(1))),
                  by_key_head(y, wide[1].shape(1)));
  };
  Arrays totals;
  for (const Array& input : wide) totals.push_back(zeros(input.shape(), working));
  Arrays of_queries;
  Arrays of_mask;
  Arrays earlier{cotangent};
  for (const AttentionBlock& block : attention_blocks(inputs, parameters)) {
    Arrays parts = parts_for(block, wide, parameters);
    // Each block waits for the one before, or all their scores might exist at once.
    const Arrays delayed =
        depends({parts[0], astype(slice_axis(cotangent, 2, block.queries), working)}, earlier);
    parts[0] = delayed[0];
    const Weights weights = weights_of(parts, parameters);
    const Array of_weights = grouped_matmul(delayed[1], matrix_transpose(parts[2]));
    const Array mean = sum(weights.of_keys * of_weights, 3, true);
    const Array of_scores = weights.of_keys * (of_weights - mean);
    of_queries.push_back(grouped_matmul(of_scores, parts[1]) * parameters.scale);
    earlier = {
        of_queries.back(),
        add_to_keys(totals[1], summed_over_queries(of_scores, parts[0]) * parameters.scale,
                    block.keys),
        add_to_keys(totals[2], summed_over_queries(weights.of_keys, delayed[1]), block.keys)};
    if (weights.of_sinks)
      earlier.push_back(totals.back() -= sum(*weights.of_sinks * mean, 2, true));
    if (mask_gradient == MaskGradient::Skip) continue;
    const Array term = summed_to(of_scores, astype(parts[3], working));
    earlier.push_back(has_rows(wide[3]) ? of_mask.emplace_back(term) : totals[3] += term);
  }
  totals[0] = concatenate(of_queries, 2);
  if (!of_mask.empty()) totals[3] = concatenate(of_mask, -2);
  return totals;
}

Array composite_of(std::span<const Array> inputs, const AttentionGradientParameters& parameters) {
  const AttentionShape shape = attention_shape(inputs, parameters);
  return make_composite(parameters, packed_gradients, inputs,
                        {shape.batch, PackedGradients(shape).size}, default_device());
}

Array composite_of(std::span<const Array> inputs, const AttentionLogsumexpParameters& parameters) {
  Shape shape = inputs[0].shape();
  shape.back() = 1;
  return make_composite(parameters, plain_logsumexp, inputs, shape, default_device(),
                        Dtype::Float32);
}

Arrays attention_gradients(std::span<const Array> inputs, const AttentionParameters& parameters,
                           const Array& result, const Array& cotangent) {
  Arrays all = without_hidden_keys(inputs, parameters);
  all.push_back(cotangent);
  if (traits_of(default_device()).reuses_logsumexp && is_half(result.dtype()) &&
      inputs.size() == 3) {
    all.push_back(result);
    all.push_back(composite_of(Arrays{inputs[0], inputs[1], inputs[2], result},
                               AttentionLogsumexpParameters{parameters}));
  }
  const Array rows = composite_of(all, AttentionGradientParameters{parameters});
  const AttentionShape shape = attention_shape(inputs, parameters);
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
    gradients.push_back(swapaxes(take(whole, part.first, sizes), 1, 2));
  }
  if (parameters.has_sinks) {
    const Array terms = take(rows, packed.sinks, {shape.query_heads, shape.queries, 1});
    gradients.push_back(summed_to(astype(terms, inputs.back().dtype()), inputs.back()));
  }
  return gradients;
}

}  // namespace ferrule::detail
