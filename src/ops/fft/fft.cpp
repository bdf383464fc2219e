#include "ferrule/fft.h"

#include <algorithm>
#include <cmath>

#include "ferrule/ops.h"
#include "ops/checks.h"
#include "ops/fft/plain_fft.h"
#include "ops/indexing/windows.h"
#include "runtime/device_scope.h"

namespace ferrule::fft {

using namespace detail;

namespace {

Shape signal_lengths(std::string_view op, const Array& a, FftKind kind, const Axes& axes,
                     const Options& options) {
  Shape lengths;
  for (const int axis : axes) lengths.push_back(a.shape(axis));
  if (kind == FftKind::RealInverse && !axes.empty()) lengths.back() = 2 * (lengths.back() - 1);
  if (options.lengths) lengths = *options.lengths;
  if (lengths.size() != axes.size() || (options.lengths && options.axes.listed() == nullptr))
    refuse(op, "the lengths {} need as many axes to be named.", lengths);
  if (std::any_of(lengths.begin(), lengths.end(), [](auto length) { return length < 1; }))
    refuse(op, "the signal's lengths must be positive, but are {} for the shape {}.", lengths,
           a.shape());
  return lengths;
}

/// Whether one kernel may take them all: they are the last two or three, in order, and only the
/// very last is padded.
bool are_last(const Array& a, const Axes& axes, const Shape& lengths) {
  return axes.size() <= 3 && axes.front() + static_cast<int>(axes.size()) == a.ndim() &&
         std::is_sorted(axes.begin(), axes.end()) &&
         std::find(lengths.begin(), lengths.end(), 1) == lengths.end() &&
         std::equal(lengths.begin(), lengths.end() - 1, a.shape().begin() + axes.front());
}

float scale_of(FftKind kind, Norm norm, const Shape& lengths) {
  const auto points = static_cast<double>(element_count(lengths));
  if (norm == (is_inverse(kind) ? Norm::Forward : Norm::Backward)) return 1;
  return static_cast<float>(1 / (norm == Norm::Ortho ? std::sqrt(points) : points));
}

Array transform(std::string_view op, FftKind kind, const Array& a, const Options& options,
                StreamOrDevice where) {
  const DeviceScope scope(where);
  if (a.ndim() == 0) refuse<AxisError>(op, "the array has no axes.");
  const Axes* listed = options.axes.listed();
  const Axes axes =
      listed != nullptr ? checked_axes(op, *listed, a.ndim()) : chosen_axes(op, {}, a.ndim());
  const Shape lengths = signal_lengths(op, a, kind, axes, options);
  if (axes.empty()) return a;

  const std::size_t last = axes.size() - 1;
  const bool stays_real = kind == FftKind::RealForward ||
                          (kind != FftKind::RealInverse && a.dtype() != Dtype::Complex64);
  Array x = a;
  for (std::size_t i = 0; i <= last; ++i) {
    const bool is_halved = i == last && kind == FftKind::RealInverse;
    x = slice_axis(x, axes[i], {0, is_halved ? lengths[i] / 2 + 1 : lengths[i]});
  }
  x = astype(x, stays_real ? Dtype::Float32 : Dtype::Complex64);
  const float scale = scale_of(kind, options.norm, lengths);
  if (last == 0 || (kind != FftKind::RealInverse && are_last(x, axes, lengths)))
    return plain_fft(x, kind, axes.front(), lengths, scale);

  if (!is_inverse(kind)) x = plain_fft(x, kind, axes[last], {lengths[last]}, scale);
  for (std::size_t i = 0; i < last; ++i)
    x = plain_fft(x, is_inverse(kind) ? FftKind::Inverse : FftKind::Forward, axes[i], {lengths[i]});
  return is_inverse(kind) ? plain_fft(x, kind, axes[last], {lengths[last]}, scale) : x;
}

double frequency_step(std::string_view op, std::int64_t count, double spacing) {
  if (count < 1 || spacing == 0)
    refuse(op, "it needs samples and a spacing that is not 0, but got {} and {}.", count, spacing);
  return 1 / (static_cast<double>(count) * spacing);
}

Array shifted(std::string_view op, const Array& a, const AxisChoice& axes, int direction,
              StreamOrDevice where) {
  Array result = a;
  for (const int axis : chosen_axes(op, axes, a.ndim()))
    result = roll(result, {a.shape(axis) / 2 * direction}, axis, where);
  return result;
}

}  // namespace

Array fftn(const Array& a, const Options& options, StreamOrDevice where) {
  return transform("fft", FftKind::Forward, a, options, where);
}
Array ifftn(const Array& a, const Options& options, StreamOrDevice where) {
  return transform("ifft", FftKind::Inverse, a, options, where);
}
Array rfftn(const Array& a, const Options& options, StreamOrDevice where) {
  return transform("rfft", FftKind::RealForward, a, options, where);
}
Array irfftn(const Array& a, const Options& options, StreamOrDevice where) {
  return transform("irfft", FftKind::RealInverse, a, options, where);
}

Array fftfreq(std::int64_t count, double spacing, StreamOrDevice stream) {
  const DeviceScope scope(stream);
  const double step = frequency_step("fftfreq", count, spacing);
  const Array k = arange(count);
  return where(k < (count + 1) / 2, k, k - count) * step;
}

Array rfftfreq(std::int64_t count, double spacing, StreamOrDevice where) {
  const double step = frequency_step("rfftfreq", count, spacing);
  return multiply(arange(count / 2 + 1, std::nullopt, where), step, where);
}

Array fftshift(const Array& a, const AxisChoice& axes, StreamOrDevice where) {
  return shifted("fftshift", a, axes, 1, where);
}
Array ifftshift(const Array& a, const AxisChoice& axes, StreamOrDevice where) {
  return shifted("ifftshift", a, axes, -1, where);
}

}  // namespace ferrule::fft
