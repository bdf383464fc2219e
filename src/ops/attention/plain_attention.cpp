#include "ops/attention/plain_attention.h"

#include <algorithm>
#include <limits>

#include "base/sizes.h"
#include "ferrule/ops.h"
#include "graph/trace.h"
#include "ops/checks.h"
#include "ops/indexing/windows.h"
#include "runtime/device_scope.h"
#include "runtime/device_traits.h"

namespace ferrule::detail {
namespace {

constexpr double minus_infinity = -std::numeric_limits<double>::infinity();

/// Some queries, and the keys that they can see.
struct AttentionBlock {
  std::int64_t first_query;
  std::int64_t end_query;
  std::int64_t first_key;
  std::int64_t end_key;
  std::int64_t diagonal;  ///< Which of its keys its first query is at.

  [[nodiscard]] Slice queries() const { return {first_query, end_query}; }
  [[nodiscard]] Slice keys() const { return {first_key, end_key}; }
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
  const std::int64_t behind = parameters.window != 0 ? parameters.window - 1 : queries + keys;
  const std::int64_t ahead = parameters.causal ? 0 : behind;
  std::vector<AttentionBlock> blocks;
  for (std::int64_t first = 0; first < queries; first += step) {
    const std::int64_t end = std::min(first + step, queries);
    const std::int64_t place = first + keys - queries;
    const std::int64_t first_key = std::max<std::int64_t>(place - behind, 0);
    // Even queries that see no key get one.
    const std::int64_t end_key =
        std::max(std::min(end + keys - queries + ahead, keys), first_key + 1);
    blocks.push_back({first, end, first_key, end_key, place - first_key});
  }
  return blocks;
}

/// A score array that broadcasts along the batch.
Array for_each_item(const Array& array, std::int64_t batch) {
  return array.shape(0) == 1 ? array : tile(array, {batch / array.shape(0), 1, 1, 1});
}

/// The part of each input that a block uses. All but the score arrays are in the working dtype.
Arrays parts_for(const AttentionBlock& block, const Arrays& wide,
                 const AttentionParameters& parameters) {
  Arrays parts = wide;
  parts[0] = astype(slice_axis(wide[0], 2, block.queries()), wide[1].dtype());
  for (const int i : {1, 2}) parts[i] = slice_axis(wide[i], 2, block.keys());
  for (std::size_t i = 3; i < parameters.end_of_arrays(); ++i) {
    if (wide[i].shape(2) != 1) parts[i] = slice_axis(parts[i], 2, block.queries());
    if (wide[i].shape(3) != 1) parts[i] = slice_axis(parts[i], 3, block.keys());
    parts[i] = for_each_item(parts[i], wide[0].shape(0));
  }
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

Array after_array(const Array& scores, const Array& array, float fill, bool is_literal) {
  if (array.dtype() == Dtype::Bool) return where(array, scores, fill);
  return is_literal ? scores + array : where(is_visible(array), scores + array, minus_infinity);
}

/// A block's scores after each step, and then without the keys that are out of a query's reach.
Arrays scores_of(const AttentionBlock& block, const Arrays& parts,
                 const AttentionParameters& parameters) {
  Array scores = grouped_matmul(parts[0], matrix_transpose(parts[1])) * parameters.scale;
  Arrays all;
  const Array* array = parts.data() + 3;
  for (const auto& [op, value] : parameters.steps) {
    scores = op == ScoreOp::Scale  ? scores * value
             : op == ScoreOp::Tanh ? tanh(scores)
                                   : after_array(scores, *array++, value, parameters.is_literal);
    all.push_back(scores);
  }
  const auto up_to = [&](std::int64_t ahead) {
    return tri(scores.shape(2), scores.shape(3), block.diagonal + ahead, Dtype::Bool);
  };
  if (parameters.causal || parameters.window != 0)
    scores = where(up_to(parameters.causal ? 0 : parameters.window - 1), scores, minus_infinity);
  if (parameters.window != 0) scores = where(up_to(-parameters.window), minus_infinity, scores);
  all.push_back(scores);
  return all;
}

/// What the weights are relative to.
Array largest_of(const Array& scores, const Arrays& parts, const AttentionParameters& parameters) {
  const Array largest = max(stop_gradient(scores), 3, true);
  return parameters.has_sinks ? maximum(largest, stop_gradient(parts.back())) : largest;
}

struct Weights {
  Array of_keys;
  std::optional<Array> of_sinks;
};

Weights weights_of(const Array& scores, const Arrays& parts,
                   const AttentionParameters& parameters) {
  // Without the mark this would be taken for written-out attention again.
  if (parameters.is_literal) return {make_mark(softmax(scores, 3), Mark::Barrier), {}};
  const Array largest = largest_of(scores, parts, parameters);
  const Array shift = where(isneginf(largest), 0, largest);
  Weights weights{exp(scores - shift), {}};
  Array total = sum(weights.of_keys, 3, true);
  if (parameters.has_sinks) total += weights.of_sinks.emplace(exp(parts.back() - shift));
  // A row of minus infinities gives zeros. Any other has a weight of 1 at its largest score.
  const Array factor = reciprocal(maximum(total, 0.5));
  weights.of_keys *= factor;
  if (weights.of_sinks) *weights.of_sinks *= factor;
  return weights;
}

/// The backward pass of a block, up to the cotangent of its scores.
class BlockBackward {
 public:
  /// It waits for `earlier`, or all the blocks' scores might exist at once.
  BlockBackward(const AttentionBlock& block, const Arrays& wide,
                const AttentionParameters& parameters, const Array& whole_cotangent,
                const Arrays& earlier)
      : parts(parts_for(block, wide, parameters)),
        cotangent(delayed(astype(slice_axis(whole_cotangent, 2, block.queries()), wide[1].dtype()),
                          earlier)),
        scores(scores_of(block, parts, parameters)),
        weights(weights_of(scores.back(), parts, parameters)),
        of_weights(grouped_matmul(cotangent, matrix_transpose(parts[2]))),
        mean(sum(weights.of_keys * of_weights, 3, true)) {}

  /// Of the scores as they are after so many steps.
  [[nodiscard]] Array of_scores(const ScoreSteps& steps, int taken) const {
    Array found = weights.of_keys * (of_weights - mean);
    for (int i = steps.count; i-- > taken;) {
      if (steps[i].op == ScoreOp::Scale) {
        found *= steps[i].value;
      } else if (steps[i].op == ScoreOp::Tanh) {
        found *= 1 - square(scores[i]);
      } else if (const Array& mask = parts[3 + steps.arrays_before(i)];
                 mask.dtype() == Dtype::Bool) {
        found = where(mask, found, 0);
      }
    }
    return found;
  }

  Arrays parts;
  Array cotangent;
  Arrays scores;
  Weights weights;
  Array of_weights;
  Array mean;

 private:
  Array delayed(const Array& given, const Arrays& earlier) {
    const Arrays both = depends({parts[0], given}, earlier);
    parts[0] = both[0];
    return both[1];
  }
};

/// Adds to some keys of `total`, and gives their new values.
Array add_to_keys(Array& total, const Array& term, Slice keys) {
  Window window = whole_window(total.shape());
  narrow(window, 2, keys);
  Array sum = make_slice(total, window) + term;
  total = make_slice_update(total, sum, window, default_device());
  return sum;
}

}  // namespace

Operands attention_operands(std::span<const Array> inputs, const AttentionParameters& parameters) {
  Operands all(inputs.begin(), inputs.end());
  for (std::size_t i = 3; i < parameters.end_of_arrays(); ++i) {
    Shape shape = all[i].shape();
    while (shape.size() < 4) shape.insert(shape.begin(), 1);
    all[i] = with_shape(all[i], shape, default_device());
    // The kernels read along the keys. A table of biases gives them with the heads last.
    const Strides& strides = all[i].strides();
    const auto repeats = [&](int axis) { return shape[axis] > 1 && strides[axis] == 0; };
    if (shape[2] > 16 && shape[3] > 1 && strides[3] > 1 && !repeats(0) && !repeats(1) &&
        !repeats(2))
      all[i] = make_contiguous(all[i], default_device());
  }
  return all;
}

void align_heads(std::span<Array> inputs) {
  if (inputs[0].shape(2) <= 16 || inputs[0].size() < 1 << 16) return;
  const DeviceTraits& device = traits_of(default_device());
  if (!device.is_simt || !device.has_attention_gradient) return;
  for (Array& heads : inputs.first(3)) {
    if (const std::int64_t rest = heads.shape(3) % 8; rest != 0)
      heads = pad(heads, {{0, 0}, {0, 0}, {0, 0}, {0, 8 - rest}});
  }
}

Array plain_attention(std::span<const Array> inputs, const AttentionParameters& parameters) {
  Arrays wide = widened(inputs);
  std::optional<NonFiniteValues> non_finite;
  if (parameters.hides_keys()) {
    non_finite.emplace(wide[2], inputs[0].shape(1));
    wide[2] = where(isfinite(wide[2]), wide[2], 0);
  }
  Arrays results;
  for (const AttentionBlock& block : attention_blocks(inputs, parameters)) {
    const Arrays parts = parts_for(block, wide, parameters);
    const Array weights =
        weights_of(scores_of(block, parts, parameters).back(), parts, parameters).of_keys;
    Array result = grouped_matmul(weights, parts[2]);
    if (non_finite) result = non_finite->added_to(result, weights, block.keys());
    results.push_back(astype(swapaxes(result, 1, 2), inputs[0].dtype()));
  }
  return concatenate(results, 1);
}

Array plain_logsumexp(std::span<const Array> inputs,
                      const AttentionLogsumexpParameters& parameters) {
  const Arrays wide = widened(inputs);
  Arrays results;
  for (const AttentionBlock& block : attention_blocks(inputs, parameters)) {
    const Arrays parts = parts_for(block, wide, parameters);
    const Array scores = scores_of(block, parts, parameters).back();
    const Array largest = largest_of(scores, parts, parameters);
    const Array shift = where(isneginf(largest), 0, largest);
    Array total = sum(exp(scores - shift), 3, true);
    if (parameters.has_sinks) total += exp(parts.back() - shift);
    const Array rest = log(maximum(total, 1));
    results.push_back(parameters.terms == 1 ? largest + rest : concatenate({largest, rest}, 3));
  }
  return astype(concatenate(results, 2), Dtype::Float32);
}

Arrays plain_attention_gradients(std::span<const Array> inputs,
                                 const AttentionParameters& parameters, const Array& cotangent) {
  const Arrays wide = widened(inputs);
  const auto summed_over_queries = [&](const Array& x, const Array& y) {
    return matmul(matrix_transpose(by_key_head(x, wide[1].shape(1))),
                  by_key_head(y, wide[1].shape(1)));
  };
  Arrays totals{cotangent, zeros_like(wide[1]), zeros_like(wide[2])};
  if (parameters.has_sinks) totals.push_back(zeros_like(wide.back()));
  Arrays of_queries;
  Arrays earlier{cotangent};
  for (const AttentionBlock& block : attention_blocks(inputs, parameters)) {
    const BlockBackward own(block, wide, parameters, cotangent, earlier);
    const Array of_scores = own.of_scores(parameters.steps, 0);
    of_queries.push_back(grouped_matmul(of_scores, own.parts[1]) * parameters.scale);
    earlier = {
        of_queries.back(),
        add_to_keys(totals[1], summed_over_queries(of_scores, own.parts[0]) * parameters.scale,
                    block.keys()),
        add_to_keys(totals[2], summed_over_queries(own.weights.of_keys, own.cotangent),
                    block.keys())};
    if (own.weights.of_sinks)
      earlier.push_back(totals.back() -= sum(*own.weights.of_sinks * own.mean, 2, true));
  }
  totals[0] = concatenate(of_queries, 2);
  return totals;
}

Array plain_bias_gradient(std::span<const Array> inputs,
                          const AttentionBiasGradientParameters& parameters,
                          const Array& cotangent) {
  const Arrays wide = widened(inputs);
  const Array& bias = inputs[3 + parameters.steps.arrays_before(parameters.step)];
  Arrays terms;
  for (const AttentionBlock& block : attention_blocks(inputs, parameters)) {
    const Array of_scores = BlockBackward(block, wide, parameters, cotangent,
                                          {terms.empty() ? cotangent : terms.back()})
                                .of_scores(parameters.steps, parameters.step + 1);
    const Array term = astype(sum(unflatten(of_scores, 0, {-1, bias.shape(0)}), 0), bias.dtype());
    terms.push_back(
        pad(term, {{0, 0}, {0, 0}, {0, 0}, {block.first_key, inputs[1].shape(2) - block.end_key}}));
  }
  return concatenate(terms, 2);
}

Arrays without_hidden_keys(std::span<const Array> inputs, const AttentionParameters& parameters) {
  Arrays cleared(inputs.begin(), inputs.end());
  if (parameters.is_literal) return cleared;
  for (const Array& mask : inputs.subspan(3, parameters.steps.array_count())) {
    const Array by_query =
        by_key_head(is_visible(mask), std::min(mask.shape(1), inputs[1].shape(1)));
    const Array is_seen = for_each_item(any(by_query, 2, true), inputs[0].shape(0));
    for (const int i : {1, 2}) cleared[i] = where(matrix_transpose(is_seen), cleared[i], 0);
  }
  return cleared;
}

}  // namespace ferrule::detail
