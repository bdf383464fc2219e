// The decomposition takes one step toward a simpler transform, so that a device's kernel is used as
// soon as it fits. With no kernel at all, it ends in matmuls with small matrices.
#include "ops/fft/plain_fft.h"

#include <algorithm>

#include "ferrule/ops.h"
#include "graph/node.h"
#include "ops/composites.h"
#include "ops/elementwise/maps.h"
#include "ops/indexing/windows.h"
#include "runtime/device_scope.h"

namespace ferrule::detail {
namespace {

/// Along an axis that is not the last, kernels take padding and a scale up to this length.
constexpr std::int64_t longest_column = 1024;

constexpr Dtype input_dtype(FftKind kind) {
  return kind == FftKind::RealForward ? Dtype::Float32 : Dtype::Complex64;
}

constexpr FftKind complex_twin(FftKind kind) {
  return is_inverse(kind) ? FftKind::Inverse : FftKind::Forward;
}

Array counting(std::int64_t count) { return arange(count, Dtype::Int64); }

/// exp(-2 pi i k / n), or its conjugate. Whole quarter turns are taken off in integers.
Array roots(const Array& k, std::int64_t n, FftKind kind) {
  const Array quarters = floor_divide(k * 4 + n / 2, n);
  const Array angle = astype(k * 4 - quarters * n, Dtype::Float32) *
                      (std::numbers::pi / 2 / static_cast<double>(n));
  const Array is_odd = (quarters & 1) != 0;
  const Array sign = where((quarters & 2) != 0, -1.0, 1.0);
  const Array cosine = cos(angle);
  const Array sine = sin(angle);
  return complex_from_parts(where(is_odd, -sine, cosine) * sign,
                            where(is_odd, cosine, sine) * (is_inverse(kind) ? sign : -sign), {});
}

Array along(const Array& a, int axis, FftKind kind) {
  return plain_fft(a, kind, axis, {a.shape(axis)});
}

/// Cooley and Tukey's step: the line as a matrix, its columns, a twist, and its rows.
Array by_factors(const Array& lines, FftKind kind) {
  const std::int64_t length = lines.shape(1);
  const std::int64_t rows = middle_divisor(length);
  const Array columns = along(unflatten(lines, 1, {rows, -1}), 1, kind);
  const Array twist = roots(outer(counting(rows), counting(length / rows)), length, kind);
  return flatten(swapaxes(along(columns * twist, 2, kind), 1, 2), 1);
}

/// Bluestein's: a convolution with a chirp, by transforms of a convenient length.
Array by_chirp(const Array& lines, FftKind kind) {
  const std::int64_t length = lines.shape(1);
  const std::int64_t padded = chirp_length(length);
  const auto chirp_at = [&](const Array& k) {
    return roots(square(k) % (2 * length), 2 * length, kind);
  };
  const Array chirp = chirp_at(counting(length));
  const Array around = counting(padded);
  const Array filter =
      along(conjugate(chirp_at(minimum(around, padded - around))), 0, FftKind::Forward);
  const Array spectra = plain_fft(lines * chirp, FftKind::Forward, 1, {padded});
  return slice_axis(along(spectra * filter, 1, FftKind::Inverse), 1, {0, length}) *
         (chirp * (1 / static_cast<double>(padded)));
}

Array transform_rows(const Array& lines, FftKind kind, std::int64_t length) {
  if (kind == FftKind::RealForward) {
    const Array whole = along(lines, 1, FftKind::Forward);
    return slice_axis(whole, 1, {0, length / 2 + 1});
  }
  if (kind == FftKind::RealInverse) {
    const Array mirror = conjugate(slice_axis(lines, 1, {(length - 1) / 2, 0, -1}));
    return real(along(concatenate({lines, mirror}, 1), 1, FftKind::Inverse));
  }
  if (length <= largest_radix)
    return matmul(lines, roots(outer(counting(length), counting(length)), length, kind));
  return is_smooth(length) ? by_factors(lines, kind) : by_chirp(lines, kind);
}

/// As numbers, since a complex product would turn an infinity into NaN.
Array scaled(const Array& a, float scale) {
  if (scale == 1) return a;
  if (a.dtype() != Dtype::Complex64) return a * scale;
  return reshape(view(view(flatten(a), Dtype::Float32) * scale, Dtype::Complex64), a.shape());
}

Array decompose(std::span<const Array> inputs, const CompositeParameters& parameters,
                DeviceId device) {
  const DeviceScope scope(device);
  const auto& [shape, scale] = std::get<FftParameters>(parameters);
  const Array& a = inputs.front();
  const int last = a.ndim() - 2;
  const int first = last + 1 - shape.rank;
  const Shape lengths(shape.lengths.begin(), shape.lengths.begin() + shape.rank);
  const bool is_plain = is_plain_input(a, shape);
  if (shape.rank > 1 && ((is_plain && scale == 1) ||
                         *std::max_element(lengths.begin(), lengths.end() - 1) <= longest_column)) {
    Array result = plain_fft(a, shape.kind, last, {lengths.back()});
    for (int axis = last - 1; axis >= first; --axis)
      result = plain_fft(result, complex_twin(shape.kind), axis, {a.shape(axis)},
                         axis == first ? scale : 1);
    return result;
  }
  if (!is_plain) {
    std::vector<PadWidth> widths(a.ndim());
    widths[last].second = input_length(shape) - a.shape(last);
    return plain_fft(make_aligned(pad(astype(a, input_dtype(shape.kind)), widths), device),
                     shape.kind, first, lengths, scale);
  }
  if (scale != 1) return scaled(plain_fft(a, shape.kind, first, lengths), scale);
  if (shape.inner > 1) {
    const Array rows = make_aligned(swapaxes(a, -1, -2), device);
    return swapaxes(plain_fft(rows, shape.kind, last + 1, lengths), -1, -2);
  }
  Shape result = a.shape();
  result[last] = -1;
  return reshape(transform_rows(reshape(a, {shape.outer, -1}), shape.kind, lengths[0]), result);
}

/// The shape (outer, given..., inner). Where `a` would have to be copied for that, as the frames
/// of several signals would, `outer` may be two axes.
Shape merged_shape(const Array& a, int first, const FftShape& shape) {
  const std::int64_t* const begin = a.shape().begin();
  Shape merged{shape.outer};
  merged.append(begin + first, begin + first + shape.rank);
  merged.push_back(shape.inner);
  Shape split = merged;
  for (int axis = 0; axis < first && shape.rank == 1; ++axis) {
    if (reshaped_strides(a.shape(), a.node()->layout.strides, split)) return split;
    const std::int64_t batch = element_count(Shape(begin, begin + axis + 1));
    split = {batch, shape.outer / batch, merged[1], shape.inner};
  }
  return merged;
}

}  // namespace

bool is_plain_input(const Array& input, const FftShape& shape) {
  return input.node()->contiguous && is_aligned(input, storage_alignment) &&
         input.shape(-2) == input_length(shape) && input.dtype() == input_dtype(shape.kind);
}

Array plain_fft(const Array& a, FftKind kind, int first, const Shape& lengths, float scale) {
  const Dtype dtype = kind == FftKind::RealInverse ? Dtype::Float32 : Dtype::Complex64;
  const auto rank = static_cast<int>(lengths.size());
  Shape result = a.shape();
  result[first + rank - 1] = kind == FftKind::RealForward ? lengths.back() / 2 + 1 : lengths.back();
  if (a.size() == 0) return zeros(result, dtype);
  if (element_count(lengths) == 1) return scaled(astype(a, dtype), scale);
  const std::int64_t* const begin = a.shape().begin() + first;
  FftShape shape{kind,
                 rank,
                 {1, 1, 1},
                 element_count(Shape(a.shape().begin(), begin)),
                 element_count(Shape(begin + rank, a.shape().end()))};
  std::copy(lengths.begin(), lengths.end(), shape.lengths.begin());
  Shape merged = merged_shape(a, first, shape);
  const Array input = reshape(a, merged);
  merged[merged.size() - 2] = result[first + rank - 1];
  return reshape(make_composite(FftParameters{shape, scale}, decompose, {&input, 1}, merged,
                                default_device(), dtype),
                 result);
}

Array composite_of(std::span<const Array> inputs, const FftParameters& parameters) {
  const FftShape& shape = parameters.shape;
  return plain_fft(inputs[0], shape.kind, inputs[0].ndim() - 1 - shape.rank,
                   Shape(shape.lengths.begin(), shape.lengths.begin() + shape.rank),
                   parameters.scale);
}

}  // namespace ferrule::detail
