// What the Fourier transforms' decomposition and kernels share.
#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <compare>
#include <complex>
#include <cstdint>
#include <numbers>

namespace ferrule::detail {

/// The spectrum of n real numbers is kept as its first n / 2 + 1 terms. The inverse ignores the
/// imaginary parts that a real signal cannot have. Nothing is scaled.
enum class FftKind : std::uint8_t { Forward, Inverse, RealForward, RealInverse };

constexpr bool is_real(FftKind kind) { return kind >= FftKind::RealForward; }
constexpr bool is_inverse(FftKind kind) {
  return kind == FftKind::Inverse || kind == FftKind::RealInverse;
}

/// Transforms the middle axes of a dense (outer, lengths..., inner), of complex64 or float32. With
/// a rank above 1, `inner` is 1 and the kind is not RealInverse. Only the last axis is real.
struct FftShape {
  FftKind kind = FftKind::Forward;
  int rank = 1;
  std::array<std::int64_t, 3> lengths{1, 1, 1};  ///< Of the signal.
  std::int64_t outer = 1;
  std::int64_t inner = 1;

  [[nodiscard]] std::int64_t points() const { return lengths[0] * lengths[1] * lengths[2]; }
  // NOLINTNEXTLINE(modernize-use-nullptr): it mistakes the comparison with 0 for a pointer's.
  friend auto operator<=>(const FftShape&, const FftShape&) = default;
};

/// A length with a larger prime factor goes by Bluestein's algorithm.
inline constexpr std::int64_t largest_radix = 64;

constexpr bool is_smooth(std::int64_t length) {
  for (std::int64_t factor = 2; factor <= largest_radix; ++factor) {
    while (length % factor == 0) length /= factor;
  }
  return length == 1;
}

/// A convenient length for Bluestein's convolution: at least twice `length`, less one.
inline std::int64_t chirp_length(std::int64_t length) {
  const auto power = static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(2 * length - 1));
  for (const std::int64_t sixteenths : {9, 10, 12, 15}) {
    if (power / 16 * sixteenths >= 2 * length - 1) return power / 16 * sixteenths;
  }
  return power;
}

/// The largest divisor that is not above the square root.
inline std::int64_t middle_divisor(std::int64_t length) {
  auto divisor = static_cast<std::int64_t>(std::sqrt(static_cast<double>(length)));
  while (length % divisor != 0) --divisor;
  return divisor;
}

/// exp(-2 pi i k / n), exact at the quarter turns.
inline std::complex<float> root_of_unity(std::int64_t k, std::int64_t n) {
  const std::int64_t quarters = k % n * 4;
  std::complex<double> root = std::polar(
      1.0, -std::numbers::pi / 2 * static_cast<double>(quarters % n) / static_cast<double>(n));
  for (std::int64_t turn = 0; turn < quarters / n; ++turn) root = {root.imag(), -root.real()};
  return std::complex<float>(root);
}

}  // namespace ferrule::detail
