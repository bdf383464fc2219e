// The decomposition takes one step toward a simpler transform, so that a device's kernel is used as
// soon as it fits. With no kernel at all, it ends in matmuls with small matrices.
#include "ops/fft/plain_fft.h"

#include <algorithm>

#include "ferrule/ops.h"
#include "ops/composites.h"
#include "ops/elementwise/maps.h"
#include "ops/indexing/windows.h"
#include "runtime/device_scope.h"

namespace ferrule::detail {
namespace {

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
  const Array spectra =
      along(pad(lines * chirp, {{0, 0}, {0, padded - length}}), 1, FftKind::Forward);
  return slice_axis(along(spectra * filter, 1, FftKind::Inverse), 1, {0, length}) *
         (chirp * (1 / static_cast<double>(padded)));
}

Array transform_rows(const Array& lines, FftKind kind, std::int64_t length) {
  if (kind == FftKind::RealForward) {
    const Array whole = along(astype(lines, Dtype::Complex64), 1, FftKind::Forward);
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

Array decompose(std::span<const Array> inputs, const CompositeParameters& parameters,
                DeviceId device) {
  const DeviceScope scope(device);
  const FftShape& shape = std::get<FftParameters>(parameters).shape;
  const Array& a = inputs.front();
  if (shape.rank > 1) {
    Array result = along(a, shape.rank, shape.kind);
    for (int axis = shape.rank - 1; axis > 0; --axis)
      result = along(result, axis, complex_twin(shape.kind));
    return result;
  }
  if (shape.inner > 1)
    return swapaxes(plain_fft(swapaxes(a, 1, 2), shape.kind, 2, {shape.lengths[0]}), 1, 2);
  return expand_dims(transform_rows(squeeze(a, 2), shape.kind, shape.lengths[0]), 2);
}

}  // namespace

Array plain_fft(const Array& a, FftKind kind, int first, const Shape& lengths) {
  const Dtype dtype = kind == FftKind::RealInverse ? Dtype::Float32 : Dtype::Complex64;
  if (element_count(lengths) == 1) return astype(a, dtype);
  const auto rank = static_cast<int>(lengths.size());
  const std::int64_t* const begin = a.shape().begin() + first;
  FftShape shape{kind,
                 rank,
                 {1, 1, 1},
                 element_count(Shape(a.shape().begin(), begin)),
                 element_count(Shape(begin + rank, a.shape().end()))};
  std::copy(lengths.begin(), lengths.end(), shape.lengths.begin());

  Shape merged{shape.outer};
  merged.append(begin, begin + rank);
  merged.push_back(shape.inner);
  const DeviceId device = default_device();
  const Array input = make_aligned(reshape(a, merged), device);
  Shape result = a.shape();
  merged[rank] = result[first + rank - 1] =
      kind == FftKind::RealForward ? lengths.back() / 2 + 1 : lengths.back();
  if (a.size() == 0) return zeros(result, dtype);
  return reshape(
      make_composite(FftParameters{shape}, decompose, {&input, 1}, merged, device, dtype), result);
}

Array composite_of(std::span<const Array> inputs, const FftParameters& parameters) {
  const FftShape& shape = parameters.shape;
  return plain_fft(inputs[0], shape.kind, 1,
                   Shape(shape.lengths.begin(), shape.lengths.begin() + shape.rank));
}

}  // namespace ferrule::detail
