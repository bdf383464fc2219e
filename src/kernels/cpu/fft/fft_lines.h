// Fourier transforms of a few lines at once, one in each lane of a vector.
#pragma once

#include <complex>
#include <cstddef>
#include <cstdint>

#include "base/fourier.h"
#include "kernels/cpu/simd/dispatch.h"

namespace ferrule::detail::cpu {

/// A block has this many lines at the most, which is the widest vector.
inline constexpr std::int64_t fft_block_lines = 16;

/// In floats. `part` leads from a point's real part to its imaginary one, and is 0 if it has none.
struct LineStrides {
  std::int64_t line;
  std::int64_t point;
  std::int64_t part = 1;
};

/// For Bluestein's algorithm: a transform as a convolution with a chirp, of a smooth length.
struct FftChirp {
  std::int64_t length;
  const std::complex<float>* roots;     ///< As a pass of that length has them.
  const std::complex<float>* factors;   ///< For each point of the transform.
  const std::complex<float>* spectrum;  ///< Of their conjugates, divided by the length.
};

struct FftPass {
  FftKind kind;
  std::int64_t length;  ///< Of the complex transform.
  LineStrides in;
  LineStrides out;
  const std::complex<float>* roots;  ///< The powers of the root of unity of twice `length`.
  const FftChirp* chirp = nullptr;   ///< If the length is not smooth.
  /// The pairs of a real signal are its points, so its length is half the signal's.
  bool is_packed = false;
  /// How many parts of points the input's lines have, before zeros. The first `longer_lines` have
  /// those of one more point.
  std::int64_t given_parts = 2 * length;
  std::int64_t longer_lines = 0;
  float scale = 1;
};

/// Turns point k of line `first + i` by the power k * (first + i) of the root of unity of
/// `length * lines`, which joins the two passes of a long transform.
struct FftTwist {
  std::int64_t lines;
  const std::complex<float>* fine;  ///< The first `lines` powers.
  const float*
      by_lane;  ///< For each k, the powers k * i: a block of real and one of imaginary parts.
};

/// With a chirp, `length` is that of the chirp.
constexpr std::size_t fft_work_bytes(std::int64_t length) {
  return 2 * (length + 1) * fft_block_lines * sizeof(std::complex<float>);
}

/// Transforms `count` lines from `first` on. `in` may be `out`, and `twist` may be null.
extern Dispatched<void(const FftPass& pass, const FftTwist* twist, const float* in, float* out,
                       std::int64_t first, std::int64_t count, std::byte* work)>
    transform_lines;

}  // namespace ferrule::detail::cpu
