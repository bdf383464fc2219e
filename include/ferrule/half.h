// The two 16-bit floating-point types, as storage that converts to and from float.
#pragma once

#include <bit>
#include <cstdint>

namespace ferrule {

/// IEEE binary16. Conversion from float rounds to nearest, ties to even.
struct Float16 {
  std::uint16_t bits;

  Float16() = default;
  constexpr explicit Float16(float value) : bits(narrow(value)) {}

  constexpr operator float() const {  // NOLINT(google-explicit-constructor): widening is exact.
    const std::uint32_t sign = std::uint32_t{bits & 0x8000U} << 16;
    const std::uint32_t magnitude = bits & 0x7fffU;
    if (magnitude >= 0x7c00) return std::bit_cast<float>(sign | 0x7f800000 | (magnitude << 13));
    if (magnitude >= 0x400) return std::bit_cast<float>(sign | ((magnitude << 13) + (112U << 23)));
    const float subnormal = static_cast<float>(magnitude) * 0x1p-24F;
    return sign != 0 ? -subnormal : subnormal;
  }

 private:
  static constexpr std::uint16_t narrow(float value) {
    const auto word = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = word & 0x7fffffff;
    std::uint32_t result = 0;
    if (magnitude > 0x7f800000) {
      result = 0x7e00;
    } else if (magnitude >= 0x47800000) {
      result = 0x7c00;
    } else if (magnitude >= 0x38800000) {
      result = (magnitude - (112U << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    } else {
      // Floats next to 0.5 are 2^-24 apart, as subnormal halves are: the addition does the
      // rounding.
      result = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3f000000;
    }
    return static_cast<std::uint16_t>(((word >> 16) & 0x8000) | result);
  }
};

/// The upper half of a float. Conversion from float rounds to nearest, ties to even.
struct BFloat16 {
  std::uint16_t bits;

  BFloat16() = default;
  constexpr explicit BFloat16(float value) : bits(narrow(std::bit_cast<std::uint32_t>(value))) {}

  constexpr operator float() const {  // NOLINT(google-explicit-constructor): widening is exact.
    return std::bit_cast<float>(std::uint32_t{bits} << 16);
  }

 private:
  static constexpr std::uint16_t narrow(std::uint32_t word) {
    if ((word & 0x7fffffff) > 0x7f800000) return static_cast<std::uint16_t>((word >> 16) | 0x40);
    return static_cast<std::uint16_t>((word + 0x7fff + ((word >> 16) & 1)) >> 16);
  }
};

}  // namespace ferrule
