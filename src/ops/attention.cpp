// Scaled dot-product attention.
#include <limits>

#include "ferrule/fast.h"
#include "ferrule/ops.h"
#include "graph/composite.h"
#include "ops/checks.h"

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

Array masked(const Array& scores, std::span<const Array> inputs, bool causal, StreamOrDevice s) {
  if (causal) {
    const std::int64_t queries = scores.shape(2);
    const std::int64_t keys = scores.shape(3);
    return where(tri(queries, keys, keys - queries, Dtype::Bool, s), scores, minus_infinity, s);
  }
  if (inputs.size() < 4) return scores;
  const Array& mask = inputs[3];
  return mask.dtype() == Dtype::Bool ? where(mask, scores, minus_infinity, s)
                                     : add(scores, mask, s);
}

/// A softmax in which a row of minus infinities gives zeros.
Array weights_of(const Array& scores, const std::optional<Array>& sinks, StreamOrDevice s) {
  Array largest = max(scores, 3, true, s);
  if (sinks) largest = maximum(largest, *sinks, s);
  const Array shift = where(isneginf(largest, s), 0, largest, s);
  const Array weights = exp(subtract(scores, shift, s), s);
  Array total = sum(weights, 3, true, s);
  if (sinks) total = add(total, exp(subtract(*sinks, shift, s), s), s);
  // Any other row has a weight of 1 at its largest score.
  return multiply(weights, reciprocal(maximum(total, 0.5, s), s), s);
}

/// `inputs` are as for the Composite; `sinks` have the shape (heads, 1, 1).
Array attend(std::span<const Array> inputs, const AttentionParameters& parameters,
             const std::optional<Array>& sinks, StreamOrDevice s) {
  const Dtype dtype = inputs[0].dtype();
  const Dtype working = working_dtype(dtype);
  const Array keys = swapaxes(astype(inputs[1], working, s), 2, 3, s);
  const Array products = grouped_product(astype(inputs[0], working, s), keys, s);
  const Array scores =
      masked(multiply(products, parameters.scale, s), inputs, parameters.causal, s);
  return astype(grouped_product(weights_of(scores, sinks, s), astype(inputs[2], working, s), s),
                dtype, s);
}

Array decompose(std::span<const Array> inputs, const CompositeParameters& parameters,
                DeviceId device) {
  return attend(inputs, std::get<AttentionParameters>(parameters), std::nullopt, device);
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
  std::optional<Array> head_sinks;
  if (sinks) head_sinks = checked_sinks(*sinks, shape[1], dtype, where);
  if (element_count(shape) == 0 || k.shape()[2] == 0) return zeros(shape, dtype, where);

  const std::span<const Array> inputs(operands.data(), operands.size());
  const AttentionParameters parameters{.scale = scale,
                                       .causal = std::holds_alternative<CausalMask>(mask)};
  // No device has a kernel for these.
  if (sinks || dtype == Dtype::Float64 || q.size() == 0)
    return attend(inputs, parameters, head_sinks, where);
  return make_composite(parameters, decompose, inputs, shape, device);
}

}  // namespace ferrule::fast
