// Scaled dot-product attention.
#include <algorithm>
#include <limits>

#include "base/sizes.h"
#include "ferrule/fast.h"
#include "ferrule/function.h"
#include "ferrule/ops.h"
#include "ops/checks.h"
#include "ops/composites.h"
#include "ops/windows.h"
#include "runtime/device_scope.h"

namespace ferrule::fast {

using namespace detail;

namespace {

constexpr std::string_view op = "scaled_dot_product_attention";
constexpr double minus_infinity = -std::numeric_limits<double>::infinity();

/// x @ y for each head of x, where a group of them shares a head of y. The group's rows are laid
/// under one another, so that y is neither repeated nor read twice.
Array grouped_product(const Array& x, const Array& y, StreamOrDevice s) {
  const std::int64_t rows = x.shape(1) / y.shape(1) * x.shape(2);
  const Array product = matmul(reshape(x, {x.shape(0), y.shape(1), rows, x.shape(3)}, s), y, s);
  return reshape(product, {x.shape(0), x.shape(1), x.shape(2), y.shape(3)}, s);
}

Array masked(const Array& scores, std::span<const Array> inputs,
             const AttentionParameters& parameters) {
  if (parameters.causal) {
    const std::int64_t queries = scores.shape(2);
    const std::int64_t keys = scores.shape(3);
    return where(tri(queries, keys, keys - queries, Dtype::Bool), scores, minus_infinity);
  }
  if (!parameters.has_mask) return scores;
  const Array& mask = inputs[3];
  return mask.dtype() == Dtype::Bool ? where(mask, scores, minus_infinity) : scores + mask;
}

/// A softmax in which a row of minus infinities gives zeros.
Array weights_of(const Array& scores, const std::optional<Array>& sinks, StreamOrDevice s) {
  Array largest = max(stop_gradient(scores), 3, true, s);
  if (sinks) largest = maximum(largest, stop_gradient(*sinks), s);
  const Array shift = where(isneginf(largest, s), 0, largest, s);
  const Array weights = exp(subtract(scores, shift, s), s);
  Array total = sum(weights, 3, true, s);
  if (sinks) total = add(total, exp(subtract(*sinks, shift, s), s), s);
  // Any other row has a weight of 1 at its largest score.
  return multiply(weights, reciprocal(maximum(total, 0.5, s), s), s);
}

Array decompose(std::span<const Array> inputs, const CompositeParameters& given, DeviceId device) {
  const DeviceScope scope(device);
  const auto& parameters = std::get<AttentionParameters>(given);
  const Dtype dtype = inputs[0].dtype();
  Arrays wide(inputs.begin(), inputs.end());
  for (const int i : {1, 2}) wide[i] = astype(wide[i], working_dtype(dtype));
  Arrays results;
  for (const AttentionBlock& block : attention_blocks(inputs, parameters)) {
    Arrays parts;
    for (const Array& input : wide)
      parts.push_back(part_for_block(input, parts.size(), block, parameters));
    results.push_back(astype(attend_to_block(parts, parameters), dtype));
  }
  return concatenate(results, 2);
}

/// What is wrong with the shapes; null if nothing is.
const char* shape_fault(const Shape& q, const Shape& k, const Shape& v) {
  if (q.size() != 4 || k.size() != 4 || v.size() != 4) {
    return "each must be (batch, heads, positions, features)";
  }
  if (k[0] != q[0] || v[0] != q[0]) return "their batch sizes must be equal";
  if (k[3] != q[3]) return "q and k must have the same number of features";
  if (k[1] != v[1] || k[2] != v[2]) return "k and v must have the same heads and positions";
  if (k[1] == 0 ? q[1] != 0 : q[1] % k[1] != 0)
    return "the heads of q must be a multiple of those of k";
  return nullptr;
}

Array checked_mask(const Array& mask, const Shape& scores, Dtype dtype, DeviceId device) {
  if (!broadcasts_to(mask.shape(), scores)) {
    refuse(op, "a mask of shape {} cannot be broadcast to (batch, heads, queries, keys) = {}.",
           mask.shape(), scores);
  }
  if (promote_types(mask.dtype(), dtype) != dtype) {
    refuse(op, "a {} mask does not promote to the result's {}. Convert it with astype.",
           name_of(mask.dtype()), name_of(dtype));
  }
  return mask.dtype() == Dtype::Bool ? mask : operand_as(mask, dtype, device);
}

Array checked_sinks(const Array& sinks, std::int64_t heads, Dtype dtype, StreamOrDevice where) {
  if (sinks.shape() != Shape{heads} || promote_types(sinks.dtype(), dtype) != dtype) {
    refuse(op, "the sinks must have shape ({},) and promote to {}, but are {} of shape {}.", heads,
           name_of(dtype), name_of(sinks.dtype()), sinks.shape());
  }
  return reshape(astype(sinks, working_dtype(dtype), where), {heads, 1, 1}, where);
}

}  // namespace

Array scaled_dot_product_attention(const Array& q, const Array& k, const Array& v, float scale,
                                   const AttentionMask& mask, const std::optional<Array>& sinks,
                                   StreamOrDevice where) {
  if (const char* fault = shape_fault(q.shape(), k.shape(), v.shape())) {
    refuse(op, "q, k and v have shapes {}, {} and {}, but {}.", q.shape(), k.shape(), v.shape(),
           fault);
  }
  const Dtype dtype = promote_types(promote_types(q.dtype(), k.dtype()), v.dtype());
  if (!is_floating(dtype)) refuse(op, "the inputs must be floating, not {}.", name_of(dtype));

  const DeviceId device = where.device();
  SmallVector<Array, 4> operands;
  for (const Array* operand : {&q, &k, &v}) operands.push_back(operand_as(*operand, dtype, device));
  Shape shape = q.shape();
  if (const Array* given = std::get_if<Array>(&mask)) {
    shape.back() = k.shape()[2];
    operands.push_back(checked_mask(*given, shape, dtype, device));
  }
  shape.back() = v.shape().back();
  if (sinks) operands.push_back(checked_sinks(*sinks, shape[1], dtype, where));
  if (element_count(shape) == 0 || k.shape()[2] == 0) return zeros(shape, dtype, where);
  const AttentionParameters parameters{scale, std::holds_alternative<CausalMask>(mask),
                                       std::holds_alternative<Array>(mask), sinks.has_value()};
  return make_composite(parameters, decompose, operands, shape, device);
}

}  // namespace ferrule::fast

namespace ferrule::detail {

Array composite_of(std::span<const Array> inputs, const AttentionParameters& parameters) {
  Shape shape = inputs[0].shape();
  shape.back() = inputs[2].shape(-1);
  return make_composite(parameters, fast::decompose, inputs, shape, default_device());
}

std::vector<AttentionBlock> attention_blocks(std::span<const Array> inputs,
                                             const AttentionParameters& parameters) {
  const bool on_cpu = default_device() == cpu;
  const std::int64_t most_scores = on_cpu ? 1 << 18 : 1 << 24;
  const std::int64_t queries = inputs[0].shape(2);
  const std::int64_t keys = inputs[1].shape(2);
  const std::int64_t row =
      std::max<std::int64_t>(inputs[0].shape(0) * inputs[0].shape(1) * keys, 1);
  // Fewer queries than this make poor matrix products.
  const std::int64_t step = round_up(ceil_div(most_scores, row), on_cpu ? 64 : 128);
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

Array part_for_block(const Array& input, std::size_t index, const AttentionBlock& block,
                     const AttentionParameters& parameters) {
  if (index < 3) return slice_axis(input, 2, index == 0 ? block.queries : block.keys);
  const bool has_rows =
      index == 3 && parameters.has_mask && input.ndim() >= 2 && input.shape(-2) != 1;
  return has_rows ? slice_axis(input, input.ndim() - 2, block.queries) : input;
}

Array attend_to_block(std::span<const Array> parts, const AttentionParameters& parameters) {
  const Dtype working = working_dtype(parts[0].dtype());
  const Array products = fast::grouped_product(astype(parts[0], working),
                                               swapaxes(astype(parts[1], working), 2, 3), {});
  const Array scores = fast::masked(products * parameters.scale, parts, parameters);
  const std::optional<Array> sinks =
      parameters.has_sinks ? std::optional(parts.back()) : std::nullopt;
  return fast::grouped_product(fast::weights_of(scores, sinks, {}), astype(parts[2], working), {});
}

}  // namespace ferrule::detail
