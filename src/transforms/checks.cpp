#include "transforms/checks.h"

#include <algorithm>

#include "ferrule/fast.h"
#include "ferrule/ops.h"
#include "ops/checks.h"
#include "ops/composites.h"
#include "ops/quantized/quantized_matmul.h"

namespace ferrule::detail {
namespace {

using Inputs = std::span<const Array>;

bool is_like(const Array& a, const Op& op) {
  return a.dtype() == op.dtype && a.shape() == op.shape;
}

bool is_sound_map(const Op& op, Inputs in) {
  if (op.code >= map_ops.size()) return false;
  const MapRow& row = map_ops[op.code];
  const auto fits = [&](const Array& a) { return broadcasts_to(a.shape(), op.shape); };
  if (in.size() != static_cast<std::size_t>(row.arity) || !std::all_of(in.begin(), in.end(), fits))
    return false;
  const Dtype first = in.front().dtype();
  const Dtype last = in.back().dtype();
  switch (row.op) {
    case MapOp::Cast: return true;
    case MapOp::Imag: return last == Dtype::Complex64 && op.dtype == Dtype::Float32;
    case MapOp::MakeComplex:
      return first == last && last == Dtype::Float32 && op.dtype == Dtype::Complex64;
    case MapOp::RandomWord:
      return first == Dtype::UInt64 && in[1].dtype() == last && last == Dtype::UInt32 &&
             op.dtype == last;
    case MapOp::Select: return first == Dtype::Bool && in[1].dtype() == last && op.dtype == last;
    default:
      return first == last && accepts(row.op, last) &&
             op.dtype == (row.dtype_rule == DtypeRule::Compare ? Dtype::Bool : last);
  }
}

bool is_inside(const Op& op, const Shape& window_shape, const Shape& whole) {
  if (window_shape.size() != whole.size() || op.attributes.size() != 2 * whole.size()) return false;
  const Window window = op.window(window_shape);
  for (std::size_t axis = 0; axis < whole.size(); ++axis) {
    const std::int64_t start = window.starts[axis];
    const std::int64_t end = checked_sum(
        "import", start, checked_product("import", window_shape[axis] - 1, window.steps[axis]));
    if (std::min(start, end) < 0 || std::max(start, end) >= whole[axis]) return false;
  }
  return true;
}

bool is_sound_indexing(const Op& op, const Shape& table, const Shape& domain, Inputs indices) {
  if (indices.size() > 16 || op.attributes.size() != indices.size() + domain.size()) return false;
  std::vector<int> uses(table.size());
  for (std::size_t i = 0; i < op.attributes.size(); ++i) {
    const std::int64_t axis = op.attributes[i];
    if (axis == -1 && i >= indices.size()) continue;
    if (axis < 0 || axis >= static_cast<std::int64_t>(table.size()) || table[axis] == 0)
      return false;
    if (i >= indices.size() && table[axis] != 1 && table[axis] != domain[i - indices.size()])
      return false;
    ++uses[axis];
  }
  return std::count(uses.begin(), uses.end(), 1) == static_cast<std::ptrdiff_t>(uses.size()) &&
         std::all_of(indices.begin(), indices.end(), [&](const Array& index) {
           return is_integer(index.dtype()) && index.itemsize() >= 4 &&
                  index.dtype() != Dtype::UInt64 && broadcasts_to(index.shape(), domain);
         });
}

bool is_sound_scatter(const Op& op, Inputs in) {
  const auto code = static_cast<ScatterOp>(op.code);
  const bool orders = code == ScatterOp::Max || code == ScatterOp::Min;
  return code <= ScatterOp::OverwriteDistinct &&
         (code >= ScatterOp::Overwrite || size_of(op.dtype) >= 4) &&
         !(orders && op.dtype == Dtype::Complex64) && is_like(in[0], op) &&
         in[1].dtype() == op.dtype && is_sound_indexing(op, op.shape, in[1].shape(), in.subspan(2));
}

// The user's own ops check the rest.

bool is_sound(const RopeParameters& rope, Inputs in) {
  const std::optional<Array> frequencies = in.size() > 1 ? std::optional(in[1]) : std::nullopt;
  fast::rope(in[0], rope.rotated, rope.interleaved,
             frequencies ? std::nullopt : std::optional(rope.base), rope.scale, rope.offset,
             frequencies);
  return in.size() <= 2 && in[0].ndim() == 4 &&
         (!frequencies || frequencies->dtype() == working_dtype(in[0].dtype()));
}

bool is_sound(const AttentionParameters& attention, Inputs in) {
  if (in.size() != attention.input_count() || (attention.has_mask && attention.causal))
    return false;
  const Dtype dtype = in[0].dtype();
  fast::scaled_dot_product_attention(
      in[0], in[1], in[2], 1,
      attention.has_mask ? fast::AttentionMask(in[3]) : fast::AttentionMask());
  return in[1].dtype() == dtype && in[2].dtype() == dtype &&
         (!attention.has_mask || in[3].dtype() == dtype || in[3].dtype() == Dtype::Bool) &&
         (!attention.has_sinks || (in.back().shape() == Shape{in[0].shape(1), 1, 1} &&
                                   in.back().dtype() == working_dtype(dtype)));
}

bool is_sound(const AttentionLogsumexpParameters& statistics, Inputs in) {
  const AttentionParameters& attention = statistics;
  return in.size() == 4 && is_sound(attention, in.first(3)) && in[3].dtype() == in[0].dtype() &&
         in[3].shape() == composite_of(in.first(3), attention).shape();
}

bool is_sound(const AttentionGradientParameters& gradient, Inputs in) {
  const AttentionParameters& attention = gradient;
  const std::size_t count = attention.input_count();
  if (in.size() <= count || !is_sound(attention, in.first(count))) return false;
  const auto has_rows = [&](const Array& a, std::int64_t length, Dtype dtype) {
    return a.dtype() == dtype &&
           a.shape() == Shape{in[0].shape(0), in[0].shape(1), in[0].shape(2), length};
  };
  if (!has_rows(in[count], in[2].shape(3), in[0].dtype())) return false;
  return in.size() == count + 1 ||
         (in.size() == 6 && has_rows(in[5], 1, Dtype::Float32) &&
          is_sound(AttentionLogsumexpParameters{attention}, Arrays{in[0], in[1], in[2], in[4]}));
}

bool is_sound(const QuantizedMatmulParameters& product, Inputs in) {
  const QuantizedFormat format = product.format;
  if (format.coding > Coding::Plain ||
      in.size() != 1U + format.parts() + (product.has_indices ? 2 : 0))
    return false;
  const Dtype dtype = in[0].dtype();
  const auto is_of_dtype = [&](const Array& a) { return a.dtype() == dtype; };
  const auto is_index = [&](const Array& a) {
    return a.dtype() == Dtype::UInt32 && a.shape() == Shape{in.back().size()};
  };
  const Array weights = unpacked_weights(in.subspan(1, format.parts()), format, dtype);
  return is_floating(dtype) && (product.has_indices ? in[0].ndim() == 3 : in[0].ndim() >= 2) &&
         weights.ndim() == 2 + product.has_indices && weights.shape(-1) == in[0].shape(-1) &&
         is_of_dtype(weights) &&
         (!format.has_biases() || (is_of_dtype(in[2]) && is_of_dtype(in[3]))) &&
         (!product.has_indices || std::all_of(in.end() - 2, in.end(), is_index));
}

bool is_sound(const ConvolutionParameters& convolution, Inputs in) {
  const ConvolutionShape& shape = convolution.shape;
  using enum ConvolutionPass;
  check_shape("import", shape.result_shape());
  const auto is_in_range = [](const ConvolutionAxis& axis) {
    return std::min({axis.taps, axis.output, axis.stride, axis.dilation}) > 0 &&
           std::min(axis.input, axis.padding) >= 0 &&
           std::max({axis.taps, axis.output, axis.stride, axis.dilation, axis.padding}) <=
               INT32_MAX;
  };
  return in.size() == 2 && is_floating(shape.dtype) && in[0].dtype() == shape.dtype &&
         in[1].dtype() == shape.dtype && shape.groups > 0 && shape.channels % shape.groups == 0 &&
         shape.filters % shape.groups == 0 &&
         std::all_of(shape.axes.begin(), shape.axes.end(), is_in_range) &&
         shape.pass <= WeightGradient &&
         in[0].shape() ==
             (shape.pass == InputGradient ? shape.output_shape() : shape.input_shape()) &&
         in[1].shape() ==
             (shape.pass == WeightGradient ? shape.output_shape() : shape.weights_shape());
}

bool is_sound(const FftParameters& fft, Inputs in) {
  const FftShape& shape = fft.shape;
  if (shape.kind > FftKind::RealInverse || shape.rank < 1 ||
      shape.rank > (shape.kind == FftKind::RealInverse || shape.inner != 1 ? 1 : 3))
    return false;
  Shape sizes{shape.outer};
  sizes.append(shape.lengths.begin(), shape.lengths.begin() + shape.rank);
  if (sizes.back() < 1) return false;
  if (shape.kind == FftKind::RealInverse) sizes.back() = sizes.back() / 2 + 1;
  sizes.push_back(shape.inner);
  return in.size() == 1 && in[0].shape() == sizes &&
         in[0].dtype() == (shape.kind == FftKind::RealForward ? Dtype::Float32 : Dtype::Complex64);
}

}  // namespace

bool is_sound(const Op& op, Inputs in) {
  check_shape("import", op.shape);
  const auto& attributes = op.attributes;
  const auto has = [&](std::size_t inputs, std::size_t numbers) {
    return in.size() == inputs && attributes.size() == numbers;
  };
  const auto is_axis = [&](std::int64_t axis) { return axis >= 0 && axis < in[0].ndim(); };
  const auto has_axis_first = [&] { return is_axis(attributes[0]); };
  const auto has_own_dtype = [&](const Array& a) { return a.dtype() == op.dtype; };
  const bool keeps_dtype = !in.empty() && std::all_of(in.begin(), in.end(), has_own_dtype);
  if (element_count(op.shape) == 0 ||
      std::any_of(in.begin(), in.end(), [](const Array& a) { return a.size() == 0; }))
    return false;
  switch (op.kind) {
    case Kind::Constant: return has(0, 1) && (op.dtype != Dtype::Bool || (attributes[0] & ~1) == 0);
    case Kind::Iota:
      return has(0, 0) && op.shape.size() == 1 &&
             (op.dtype == Dtype::Int32 || op.dtype == Dtype::Int64);
    case Kind::Map: return is_sound_map(op, in);
    case Kind::Reduce:
      return has(1, 1) && keeps_dtype && in[0].shape().size() == op.shape.size() &&
             op.code <= static_cast<int>(ReduceOp::Min) &&
             (op.code < static_cast<int>(ReduceOp::Max)
                  ? is_inexact(op.dtype) || size_of(op.dtype) >= 4
                  : op.dtype != Dtype::Complex64);
    case Kind::ArgReduce:
      return has(1, 1) && has_axis_first() && op.code <= 1 && in[0].dtype() != Dtype::Complex64;
    case Kind::Scan:
      return has(1, 3) && has_axis_first() && op.code <= static_cast<int>(ScanOp::LogSumExp) &&
             accepts(static_cast<ScanOp>(op.code), in[0].dtype());
    case Kind::ArgSort:
      return has(1, 0) && in[0].ndim() > 0 && is_like(argsort(in[0]), op) &&
             in[0].dtype() != Dtype::Complex64;
    case Kind::Reshape:
      return has(1, 0) && in[0].size() == element_count(op.shape) &&
             op.code <= static_cast<int>(Mark::CallResult);
    case Kind::Transpose:
      return has(1, op.shape.size()) && !op.shape.empty() &&
             std::all_of(attributes.begin(), attributes.end(), is_axis) &&
             is_like(transpose(in[0], Axes(attributes.begin(), attributes.end())), op);
    case Kind::Broadcast: return has(1, 0) && broadcasts_to(in[0].shape(), op.shape);
    case Kind::Slice: return in.size() == 1 && is_inside(op, op.shape, in[0].shape());
    case Kind::Alias:
      return has(1, op.shape.size() + 1) &&
             (!keeps_dtype ||
              (attributes.back() % in[0].itemsize() == 0 &&
               is_like(
                   as_strided(in[0], op.shape, Strides(attributes.begin(), attributes.end() - 1),
                              attributes.back() / static_cast<std::int64_t>(in[0].itemsize())),
                   op)));
    case Kind::SliceUpdate:
      return in.size() == 2 && keeps_dtype && is_inside(op, in[1].shape(), in[0].shape());
    case Kind::Concatenate:
      return keeps_dtype && attributes.size() == 1 && has_axis_first() &&
             is_like(concatenate({in.begin(), in.end()}, attributes[0]), op);
    case Kind::Gather:
      return !in.empty() && is_sound_indexing(op, in[0].shape(), op.shape, in.subspan(1));
    case Kind::Scatter: return in.size() >= 2 && is_sound_scatter(op, in);
    case Kind::Matmul:
      return has(2, 0) && keeps_dtype && is_floating(op.dtype) &&
             std::min(in[0].ndim(), in[1].ndim()) >= 2 && is_like(matmul(in[0], in[1]), op);
    case Kind::Composite:
      return !in.empty() &&
             std::visit([&](const auto& parameters) { return is_sound(parameters, in); },
                        op.payload_as<CompositePayload>().parameters);
    case Kind::Input:
    case Kind::Custom:
    case Kind::Result:
    case Kind::Output:
    case Kind::Placeholder:
    case Kind::Call: break;
  }
  return false;
}

}  // namespace ferrule::detail
