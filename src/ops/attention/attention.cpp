// Scaled dot-product attention.
#include <algorithm>

#include "base/attention_shape.h"
#include "ferrule/fast.h"
#include "ferrule/ops.h"
#include "ops/attention/plain_attention.h"
#include "ops/checks.h"
#include "ops/composites.h"
#include "ops/indexing/windows.h"
#include "ops/quantized/quantized_matmul.h"
#include "runtime/device_scope.h"

namespace ferrule::fast {

using namespace detail;

namespace {

constexpr std::string_view op = "scaled_dot_product_attention";

Array decompose(std::span<const Array> inputs, const CompositeParameters& given, DeviceId device) {
  const DeviceScope scope(device);
  const auto& parameters = std::get<AttentionParameters>(given);
  if (parameters.bits == 0) return plain_attention(inputs, parameters);
  const QuantizedFormat format{Coding::Affine, parameters.bits, parameters.group_size};
  Arrays unpacked(inputs.begin(), inputs.end() - 4);
  for (const int i : {1, 2}) {
    const std::span<const Array> own = inputs.subspan(unpacked.size() + 2 * (i - 1), 2);
    unpacked[i] = unpacked_weights(Arrays{inputs[i], own[0], own[1]}, format, inputs[0].dtype());
  }
  return composite_of(unpacked, AttentionParameters{static_cast<const ScoreFunction&>(parameters)});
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

void check_options(const AttentionOptions& options, Dtype dtype, std::int64_t head_size) {
  if (options.window_size <= 0 && options.window_size != -1)
    refuse(op, "window_size must be positive, or -1 for no window, not {}.", options.window_size);
  if (options.force_fused && (dtype == Dtype::Float64 || head_size > max_head_size)) {
    refuse(op,
           "force_fused is set, but there is no fused kernel for {} and heads of {}. The kernels "
           "take floats of up to 32 bits, and heads of up to {}.",
           name_of(dtype), head_size, max_head_size);
  }
}

}  // namespace

Array scaled_dot_product_attention(const Array& q, const Array& k, const Array& v, float scale,
                                   const AttentionMask& mask, const std::optional<Array>& sinks,
                                   StreamOrDevice where) {
  return scaled_dot_product_attention(q, k, v, scale, mask, sinks, {}, where);
}

Array scaled_dot_product_attention(const Array& q, const Array& k, const Array& v, float scale,
                                   const AttentionMask& mask, const std::optional<Array>& sinks,
                                   const AttentionOptions& options, StreamOrDevice where) {
  if (const char* fault = shape_fault(q.shape(), k.shape(), v.shape())) {
    refuse(op, "q, k and v have shapes {}, {} and {}, but {}.", q.shape(), k.shape(), v.shape(),
           fault);
  }
  const Dtype dtype = promote_types(promote_types(q.dtype(), k.dtype()), v.dtype());
  if (!is_floating(dtype)) refuse(op, "the inputs must be floating, not {}.", name_of(dtype));
  check_options(options, dtype, std::max(q.shape(3), v.shape(3)));

  AttentionParameters parameters{{.scale = scale,
                                  .causal = std::holds_alternative<CausalMask>(mask),
                                  .has_sinks = sinks.has_value(),
                                  .must_fuse = options.force_fused,
                                  .window = static_cast<std::int32_t>(std::clamp<std::int64_t>(
                                      options.window_size, 0, INT32_MAX))}};
  const DeviceId device = where.device();
  SmallVector<Array, 4> operands;
  for (const Array* operand : {&q, &k, &v}) operands.push_back(operand_as(*operand, dtype, device));
  Shape shape = q.shape();
  if (const Array* given = std::get_if<Array>(&mask)) {
    shape.back() = k.shape()[2];
    operands.push_back(checked_mask(*given, shape, dtype, device));
    parameters.steps.push_back(mask_step);
  }
  shape.back() = v.shape().back();
  if (sinks) operands.push_back(checked_sinks(*sinks, shape[1], dtype, where));
  if (element_count(shape) == 0 || k.shape()[2] == 0) return zeros(shape, dtype, where);
  const DeviceScope scope(device);
  align_heads(operands);
  return swapaxes(slice_axis(composite_of(operands, parameters), 3, {0, shape.back()}), 1, 2);
}

}  // namespace ferrule::fast

namespace ferrule::detail {

Array composite_of(std::span<const Array> inputs, const AttentionParameters& parameters) {
  const Shape& q = inputs[0].shape();
  const std::int64_t features =
      parameters.bits == 0 ? inputs[2].shape(-1) : inputs.back().shape(-1) * parameters.group_size;
  return make_composite(parameters, fast::decompose, attention_operands(inputs, parameters),
                        {q[0], q[2], q[1], features}, default_device());
}

}  // namespace ferrule::detail
