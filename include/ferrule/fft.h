// Discrete Fourier transforms, in single precision and in O(n log n) for every length.
#pragma once

#include <cstdint>
#include <optional>

#include "ferrule/ops/shapes.h"

namespace ferrule::fft {

/// Which direction divides by the number of points. With Ortho, both divide by its root.
enum class Norm : std::uint8_t { Backward, Ortho, Forward };

struct Options {
  AxisChoice axes = {};
  /// Of the signal along each of the axes, which is cut or filled with zeros to fit.
  std::optional<Shape> lengths = {};
  Norm norm = Norm::Backward;
};

Array fftn(const Array& a, const Options& options = {}, StreamOrDevice where = {});
Array ifftn(const Array& a, const Options& options = {}, StreamOrDevice where = {});
/// Of the real part. Along the last of the axes, it keeps the first n / 2 + 1 terms.
Array rfftn(const Array& a, const Options& options = {}, StreamOrDevice where = {});
/// The inverse of that. The last length is by default even.
Array irfftn(const Array& a, const Options& options = {}, StreamOrDevice where = {});

/// How a signal is cut into frames.
struct Framing {
  std::optional<std::int64_t> hop = {};  ///< By default a quarter of a frame.
  std::optional<Array> window = {};  ///< It lies in the middle of a frame. By default it is ones.
  std::optional<std::int64_t> window_size = {};  ///< Of those ones; by default a frame's.
  bool center = true;  ///< The signal is extended by half a frame at each end.
  Norm norm = Norm::Backward;
  std::optional<bool> onesided = {};  ///< By default, unless the signal is complex.
};

/// The transform of each frame along the last axis, as (..., frequencies, frames).
Array stft(const Array& x, std::int64_t frame_size = 2048, const Framing& framing = {},
           PadMode mode = PadMode::Reflect, StreamOrDevice where = {});
/// The real signal that comes closest to having these spectra, cut or filled with zeros to
/// `length`.
Array istft(const Array& spectra, std::optional<std::int64_t> frame_size = {},
            const Framing& framing = {}, std::optional<std::int64_t> length = {},
            StreamOrDevice where = {});

/// The frequency of each term, for `count` samples that lie `spacing` apart.
Array fftfreq(std::int64_t count, double spacing = 1, StreamOrDevice where = {});
Array rfftfreq(std::int64_t count, double spacing = 1, StreamOrDevice where = {});
/// Moves the term of frequency 0 to the middle, and back.
Array fftshift(const Array& a, const AxisChoice& axes = {}, StreamOrDevice where = {});
Array ifftshift(const Array& a, const AxisChoice& axes = {}, StreamOrDevice where = {});

}  // namespace ferrule::fft
