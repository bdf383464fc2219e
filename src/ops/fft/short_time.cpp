// The short-time Fourier transform and its inverse.
#include "base/sizes.h"
#include "ferrule/fft.h"
#include "ferrule/ops.h"
#include "ops/checks.h"
#include "ops/indexing/windows.h"
#include "runtime/device_scope.h"

namespace ferrule::fft {

using namespace detail;

namespace {

Array padded(const Array& a, int axis, PadWidth width, PadMode mode = PadMode::Constant) {
  std::vector<PadWidth> widths(a.ndim());
  widths[axis] = width;
  return pad(a, widths, mode);
}

std::int64_t checked_hop(std::string_view op, std::int64_t size, const Framing& framing) {
  const std::int64_t hop = framing.hop.value_or(size / 4);
  if (size < 1 || hop < 1)
    refuse(op, "the size of a frame and the hop must be positive, but are {} and {}.", size, hop);
  return hop;
}

/// In the middle of a frame.
Array window_for(std::string_view op, std::int64_t size, const Framing& framing) {
  const Shape shape =
      framing.window ? framing.window->shape() : Shape{framing.window_size.value_or(size)};
  if (shape.size() != 1 || shape[0] < 1 || shape[0] > size)
    refuse(op, "the window must be a vector of 1 to {} elements, but has shape {}.", size, shape);
  const std::int64_t before = (size - shape[0]) / 2;
  const Array window = framing.window ? astype(*framing.window, Dtype::Float32) : ones(shape);
  return padded(window, 0, {before, size - shape[0] - before});
}

/// From (signals, frames, size) to (signals, samples), with each frame `hop` after the last.
Array overlap_add(const Array& frames, std::int64_t hop) {
  const std::int64_t signals = frames.shape(0);
  const std::int64_t count = frames.shape(1);
  const std::int64_t size = frames.shape(2);
  const std::int64_t pieces = ceil_div(size, hop);
  const Array cut = unflatten(padded(frames, 2, {0, pieces * hop - size}), 2, {pieces, hop});
  // In rows that are read one shorter than they were written, piece j lies j places further on.
  const Array rows = flatten(padded(swapaxes(cut, 1, 2), 2, {0, pieces}), 1, -1);
  const std::int64_t length = (count + pieces - 1) * hop;
  const Array skewed =
      reshape(slice_axis(rows, 1, {0, pieces * length}), {signals, pieces, length});
  return slice_axis(sum(skewed, 1), 1, {0, (count - 1) * hop + size});
}

}  // namespace

Array stft(const Array& x, std::int64_t size, const Framing& framing, PadMode mode,
           StreamOrDevice where) {
  constexpr std::string_view op = "stft";
  const DeviceScope scope(where);
  const int last = checked_axis(op, -1, x.ndim());
  const std::int64_t hop = checked_hop(op, size, framing);
  const Array signal = framing.center ? padded(x, last, {size / 2, size / 2}, mode) : x;
  const std::int64_t length = signal.shape(-1);
  if (length < size)
    refuse(op, "the signal has {} samples, too few for a frame of {}.", length, size);
  Shape shape = signal.shape();
  Strides strides = contiguous_strides(shape);
  shape.back() = (length - size) / hop + 1;
  strides.back() = hop;
  shape.push_back(size);
  strides.push_back(1);
  const Array frames = as_strided(signal, shape, strides) * window_for(op, size, framing);
  const Options options{.axes = -1, .norm = framing.norm};
  const bool is_onesided = framing.onesided.value_or(x.dtype() != Dtype::Complex64);
  return swapaxes(is_onesided ? rfftn(frames, options) : fftn(frames, options), -1, -2);
}

Array istft(const Array& spectra, std::optional<std::int64_t> frame_size, const Framing& framing,
            std::optional<std::int64_t> length, StreamOrDevice stream) {
  constexpr std::string_view op = "istft";
  const DeviceScope scope(stream);
  if (spectra.ndim() < 2 || spectra.shape(-1) == 0)
    refuse(op, "it needs a shape (..., frequencies, frames) with a frame, not {}.",
           spectra.shape());
  if (length && *length < 0) refuse(op, "the length is {}, but must not be negative.", *length);
  const bool is_onesided = framing.onesided.value_or(true);
  const std::int64_t size =
      frame_size.value_or(is_onesided ? 2 * (spectra.shape(-2) - 1) : spectra.shape(-2));
  const std::int64_t hop = checked_hop(op, size, framing);
  const std::int64_t count = spectra.shape(-1);
  const Array window = window_for(op, size, framing);

  Shape shape(spectra.shape().begin(), spectra.shape().end() - 2);
  const Array rows =
      swapaxes(reshape(spectra, {element_count(shape), spectra.shape(-2), count}), 1, 2);
  const Options options{.axes = -1, .lengths = Shape{size}, .norm = framing.norm};
  const Array frames = is_onesided ? irfftn(rows, options) : real(ifftn(rows, options));
  const Array envelope = overlap_add(broadcast_to(square(window), {1, count, size}), hop);
  const Array signal = overlap_add(frames * window, hop) / where(envelope > 1e-11, envelope, 1);

  const std::int64_t margin = framing.center ? size / 2 : 0;
  shape.push_back(length.value_or(signal.shape(1) - 2 * margin));
  const Array kept = slice_axis(signal, 1, {margin, checked_sum(op, margin, shape.back())});
  return reshape(padded(kept, 1, {0, shape.back() - kept.shape(1)}), shape);
}

}  // namespace ferrule::fft
