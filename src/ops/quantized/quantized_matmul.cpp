// Checks a quantized or a gathered matmul. Its decomposition dequantizes, a slab at a time.
#include "ops/quantized/quantized_matmul.h"

#include <algorithm>
#include <limits>

#include "base/sizes.h"
#include "ferrule/function.h"
#include "ferrule/ops.h"
#include "graph/formula.h"
#include "ops/checks.h"
#include "ops/composites.h"
#include "ops/indexing/gathers.h"
#include "ops/indexing/windows.h"
#include "ops/quantized/formats.h"
#include "runtime/device_scope.h"

namespace ferrule::detail {
namespace {

/// A decomposition dequantizes about so many weights at a time.
constexpr std::int64_t slab_elements = std::int64_t{1} << 26;

/// With indices it is another such node, as picking the matrices would copy one for each pair.
Array decompose_across(std::span<const Array> inputs, const QuantizedMatmulParameters& product) {
  const Array& x = inputs[0];
  const QuantizedFormat format = product.format;
  Arrays parts(inputs.begin() + 1, inputs.begin() + 1 + format.parts());
  // Waiting for x keeps a backward pass from unpacking the weights of all layers at once.
  if (format.has_scales()) parts[1] = depends({parts[1]}, {x}).front();
  const Array weights = unpacked_weights(parts, format, x.dtype());
  if (!product.has_indices) return matmul(x, weights);
  return composite_of(Arrays{x, format.has_scales() ? weights : matrix_transpose(weights),
                             *(inputs.end() - 2), inputs.back()},
                      QuantizedMatmulParameters{{}, true, format.has_scales()});
}

Array decompose(std::span<const Array> inputs, const CompositeParameters& given, DeviceId device) {
  const DeviceScope scope(device);
  const auto& product = std::get<QuantizedMatmulParameters>(given);
  if (product.across_groups) return decompose_across(inputs, product);
  const QuantizedFormat format = product.format;
  const bool has_indices = product.has_indices;
  const auto picked = [&](const Array& stack, std::size_t from_end) {
    return has_indices ? take(stack, minimum(*(inputs.end() - from_end), stack.shape(0) - 1), 0)
                       : stack;
  };
  const Array x = picked(inputs[0], 2);
  const std::int64_t rows = inputs[1].shape(-2);
  const std::int64_t row_elements =
      std::max<std::int64_t>(x.shape(-1) * (has_indices ? x.shape(0) : 1), 1);
  const std::int64_t step = round_up(ceil_div(slab_elements, row_elements), has_indices ? 1 : 256);
  Arrays results;
  for (std::int64_t first = 0; first < rows; first += step) {
    Arrays parts;
    for (const Array& part : inputs.subspan(1, format.parts())) {
      parts.push_back(picked(slice_axis(part, part.ndim() - 2, {first, first + step}), 1));
    }
    results.push_back(matmul(x, matrix_transpose(unpacked_weights(parts, format, x.dtype()))));
  }
  return concatenate(results, -1);
}

Shape leading_axes(const Array& a) { return {a.shape().begin(), a.shape().end() - 2}; }

Array stack_of(const Array& a) {
  return reshape(a, {element_count(leading_axes(a)), a.shape(-2), a.shape(-1)});
}

/// As uint32, in which an index out of range is too high.
Array indices_into(std::string_view op, const Array& a, const std::optional<Array>& given) {
  const std::int64_t count = element_count(leading_axes(a));
  if (!given) return reshape(arange(count, Dtype::UInt32), leading_axes(a));
  if (count == 0 && given->size() > 0)
    refuse(op, "an operand of shape {} has no matrix to pick.", a.shape());
  if (given->dtype() == Dtype::UInt32) return *given;
  const Array wide = astype(as_indices(op, *given, default_device()), Dtype::Int64);
  return astype(where(wide < -count || wide > count, count, where(wide < 0, wide + count, wide)),
                Dtype::UInt32);
}

Array decompose_stacked(std::span<const Array> inputs, const CompositeParameters& given,
                        DeviceId device) {
  const DeviceScope scope(device);
  const auto [format, is_transposed] = std::get<StackedQuantizedMatmulParameters>(given);
  return quantized_matmul("quantized_matmul", inputs[0], {inputs.begin() + 1, inputs.end()}, format,
                          {}, is_transposed ? Contraction::AlongGroups : Contraction::AcrossGroups);
}

Array checked_matmul(std::string_view op, const Array& x, QuantizedArray w,
                     const MatrixIndices& indices, const Quantization& quantization,
                     Contraction contraction) {
  const QuantizedFormat format = checked_format(op, quantization);
  const std::optional<Array> global_scale = std::exchange(w.global_scale, std::nullopt);
  check_parts(op, w, format);
  if (global_scale &&
      (format.coding != Coding::Nvfp4 ||
       (global_scale->size() != 1 && global_scale->size() != element_count(leading_axes(w.codes)))))
    refuse(op, "a global scale is only for nvfp4, and is one number, or one for each matrix.");
  const Dtype dtype =
      w.biases ? promote_types(x.dtype(), promote_types(w.scales.dtype(), w.biases->dtype()))
               : x.dtype();
  const std::int64_t depth = contraction == Contraction::AlongGroups
                                 ? w.scales.shape(-1) * format.group_size
                                 : w.codes.shape(-2);
  if (!is_floating(dtype) || x.ndim() == 0 || x.shape(-1) != depth) {
    refuse(op, "x must be floats with a last axis of {} for these weights, but is {} of shape {}.",
           depth, name_of(x.dtype()), x.shape());
  }
  // Before its global scale, a result may be thousands of times too large for float16.
  const Dtype working = global_scale ? working_dtype(dtype) : dtype;
  const Array rows = atleast_2d(astype(x, working));
  Arrays parts;
  parts.reserve(4);
  parts.push_back(w.codes);
  parts.push_back(w.biases ? astype(w.scales, dtype) : std::move(w.scales));
  if (w.biases) parts.push_back(astype(*w.biases, dtype));
  const bool is_stacked = w.biases && w.codes.ndim() > 2 && !indices.left && !indices.right;
  Array result = is_stacked
                     ? composite_of(Arrays{rows, parts[0], parts[1], parts[2]},
                                    StackedQuantizedMatmulParameters{
                                        format, contraction == Contraction::AlongGroups})
                     : quantized_matmul(op, rows, std::move(parts), format, indices, contraction);
  if (global_scale) {
    const Array each =
        global_scale->size() == 1
            ? reshape(*global_scale, {})
            : take(flatten(*global_scale), indices_into(op, w.codes, indices.right), 0);
    result = astype(
        result * expand_dims(astype(each, working) / (largest_e4m3 * largest_e2m1), {-1, -2}),
        dtype);
  }
  if (x.ndim() == 1) return squeeze(result, -2);
  return result;
}

/// The arguments that are no arrays, as the number of a Formula. Its inputs are x, the codes and
/// the scales, and then the biases and the indices where it has them.
struct Packed {
  std::uint8_t coding;
  std::uint8_t group_size;
  std::uint8_t bits;
  bool has_biases;
  bool has_left;
  bool has_right;
  bool is_along_groups;
  bool is_gathered;
};

Array expand_product(std::span<const Array> inputs, const FormulaAttributes& attributes,
                     DeviceId device) {
  const DeviceScope scope(device);
  const auto packed = std::bit_cast<Packed>(attributes.number);
  const Array* next = inputs.data() + 3;
  const auto take_if = [&](bool is_there) {
    return is_there ? std::optional(*next++) : std::nullopt;
  };
  const QuantizedArray w{inputs[1], inputs[2], take_if(packed.has_biases)};
  const MatrixIndices indices{take_if(packed.has_left), take_if(packed.has_right)};
  return checked_matmul(
      packed.is_gathered ? "gather_qmm" : "quantized_matmul", inputs[0], w, indices,
      {static_cast<QuantizationMode>(packed.coding), packed.group_size, packed.bits},
      packed.is_along_groups ? Contraction::AlongGroups : Contraction::AcrossGroups);
}
constexpr Formula product_formula{"quantized_matmul", expand_product};

Array product(std::string_view op, const Array& x, const QuantizedArray& w,
              const MatrixIndices& indices, const Quantization& quantization,
              Contraction contraction, DeviceId device) {
  const QuantizedFormat format = checked_format(op, quantization);
  if (w.global_scale || format.group_size > UINT8_MAX) {
    const DeviceScope scope(device);
    return checked_matmul(op, x, w, indices, quantization, contraction);
  }
  SmallVector<Array, 6> inputs;
  for (const Array* input : {&x, &w.codes, &w.scales}) inputs.push_back(*input);
  for (const std::optional<Array>* input : {&w.biases, &indices.left, &indices.right}) {
    if (*input) inputs.push_back(**input);
  }
  const Packed packed{static_cast<std::uint8_t>(quantization.mode),
                      static_cast<std::uint8_t>(format.group_size),
                      static_cast<std::uint8_t>(format.bits),
                      w.biases.has_value(),
                      indices.left.has_value(),
                      indices.right.has_value(),
                      contraction == Contraction::AlongGroups,
                      op == "gather_qmm"};
  return infer_formula(product_formula, std::bit_cast<double>(packed), inputs, device);
}

}  // namespace

Array composite_of(std::span<const Array> inputs, const QuantizedMatmulParameters& parameters) {
  Shape shape = inputs[0].shape();
  shape.back() = parameters.columns(inputs[1]);
  if (parameters.has_indices) shape.front() = inputs.back().size();
  return make_composite(parameters, decompose, inputs, shape, default_device());
}

Array composite_of(std::span<const Array> inputs,
                   const StackedQuantizedMatmulParameters& parameters) {
  const Array& scales = inputs[2];
  Shape shape = common_shape(parameters.name, leading_axes(inputs[0]), leading_axes(scales));
  shape.push_back(inputs[0].shape(-2));
  shape.push_back(parameters.is_transposed ? scales.shape(-2)
                                           : scales.shape(-1) * parameters.format.group_size);
  return make_composite(parameters, decompose_stacked, inputs, shape, default_device());
}

Array unpacked_weights(std::span<const Array> parts, QuantizedFormat format, Dtype dtype) {
  if (!format.has_scales()) return parts[0];
  return dequantize(
      {parts[0], parts[1], format.has_biases() ? std::optional(parts[2]) : std::nullopt},
      {static_cast<QuantizationMode>(format.coding), format.group_size, format.bits}, dtype);
}

Array quantized_matmul(std::string_view op, const Array& x, Arrays parts, QuantizedFormat format,
                       const MatrixIndices& indices, Contraction contraction) {
  const QuantizedMatmulParameters product{format,
                                          parts[0].ndim() > 2 || indices.left || indices.right,
                                          contraction == Contraction::AcrossGroups};
  if (!product.has_indices) {
    parts.insert(parts.begin(), x);
    return composite_of(parts, product);
  }
  const std::int64_t columns = product.columns(parts[0]);
  const Array left = indices_into(op, x, indices.left);
  const Array right = indices_into(op, parts[0], indices.right);
  Shape shape = common_shape(op, left.shape(), right.shape());
  parts.insert(parts.begin(), x);
  for (Array& part : parts) part = stack_of(part);
  for (const Array* index : {&left, &right}) parts.push_back(flatten(broadcast_to(*index, shape)));
  shape.push_back(x.shape(-2));
  shape.push_back(columns);
  Array result = reshape(composite_of(parts, product), shape);
  // The kernels clamp an index. As in any gather of floats, one out of range gives NaN.
  const auto spoil = [&](const Array& index, const Array& stack) {
    result = where(expand_dims(index, {-1, -2}) < stack.shape(0), result,
                   std::numeric_limits<double>::quiet_NaN());
  };
  if (indices.left) spoil(left, parts[0]);
  if (indices.right) spoil(right, parts[1]);
  return result;
}

}  // namespace ferrule::detail

namespace ferrule {

Array quantized_matmul(const Array& x, const QuantizedArray& w, const Quantization& quantization,
                       Contraction contraction, StreamOrDevice where) {
  return detail::product("quantized_matmul", x, w, {}, quantization, contraction, where.device());
}

Array gather_qmm(const Array& x, const QuantizedArray& w, const MatrixIndices& indices,
                 const Quantization& quantization, Contraction contraction, StreamOrDevice where) {
  return detail::product("gather_qmm", x, w, indices, quantization, contraction, where.device());
}

}  // namespace ferrule
