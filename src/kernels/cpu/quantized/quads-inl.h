// Turning each format's codes into quads. See Note [Rounded rows].
#if defined(FERRULE_CPU_QUADS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_QUADS_INL_H
#undef FERRULE_CPU_QUADS_INL_H
#else
#define FERRULE_CPU_QUADS_INL_H
#endif

#include "kernels/cpu/quantized/integer_dot-inl.h"
#include "kernels/cpu/quantized/quantized_rows.h"
#include "kernels/cpu/quantized/scales-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {

/// The lanes of a vector of words. So many groups make a *stretch* of the depth.
inline constexpr std::int64_t side = lanes<float>;
inline constexpr std::int64_t vector_bytes = 4 * side;

HWY_INLINE Words load_words(const std::byte* from) {
  return words_of(load(reinterpret_cast<const std::uint8_t*>(from)));
}

// Each of the next four makes a vector of words with `read`, which loads a whole vector but goes
// on by `bytes`. A word has `per_word` quads, and `quad` takes them out.

struct ByteQuads {
  static constexpr int per_word = 1;
  static constexpr std::int64_t bytes = vector_bytes;
  static HWY_INLINE Words read(const std::byte* from) {
    return load_words(from) ^ splat(byte_code_offset * 0x01010101U);
  }
  static HWY_INLINE Words quad(Words words, int /*i*/) { return words; }
};

struct NibbleQuads {
  static constexpr int per_word = 2;
  static constexpr std::int64_t bytes = vector_bytes;
  static HWY_INLINE Words read(const std::byte* from) { return load_words(from); }
  static HWY_INLINE Words quad(Words words, int i) {
    return (i == 0 ? words : hn::ShiftRight<4>(words)) & splat(0x0f0f0f0fU);
  }
};

/// A byte is twice the sum of the float's value and 6.
struct E2m1Quads : NibbleQuads {
  static HWY_INLINE Words quad(Words words, int i) {
    alignas(16) static constexpr std::uint8_t table[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                                           12, 11, 10, 9,  8,  6,  4,  0};
    return hn::TableLookupBytes(hn::LoadDup128(Tag<std::uint8_t>(), table),
                                NibbleQuads::quad(words, i));
  }
};

/// For 2, 3, 5 and 6 bits. Each half of a word takes the two bytes that hold a pair of codes.
class SpreadQuads {
 public:
  static constexpr int per_word = 1;
  std::int64_t bytes;

  explicit HWY_INLINE SpreadQuads(int bits)
      : bytes(side * bits / 2), mask_(splat((1U << bits) - 1)) {
    // Bytes are picked within blocks of four words, which first take the words that they need.
    const Words lane = hn::Iota(word_tag, 0);
    const Words block_bit = hn::ShiftRight<2>(lane) * splat(16U * bits);
    words_ = hn::ShiftRight<5>(block_bit) + (lane & splat(3U));
    const Words even = (block_bit & splat(31U)) + (lane & splat(3U)) * splat(4U * bits);
    const Words odd = even + splat(2U * bits);
    picks_ = (hn::ShiftRight<3>(even) | hn::ShiftLeft<16>(hn::ShiftRight<3>(odd))) * splat(0x101U) +
             splat(0x01000100U);
    // A pair starts at one of a byte's first 7 bits, and one of 12 bits at one of its first 5.
    // Multiplying moves it to the top of its half.
    const Words room = splat(16U - 2 * bits);
    factors_ = (splat(1U) << (room - (even & splat(7U)))) |
               (splat(1U << 16) << (room - (odd & splat(7U))));
    first_factor_ = splat(0x10001U << 2 * bits);
    second_factor_ = splat(0x10001U << (8 + bits));
    mask_ = mask_ * splat(0x10001U);
  }

  HWY_INLINE Words read(const std::byte* from) const {
    const Tag<std::uint16_t> tag;
    const auto halves = [&](Words v) HWY_ATTR { return hn::BitCast(tag, v); };
    Words words = load_words(from);
    if constexpr (side > 4)
      words = hn::TableLookupLanes(words, hn::IndicesFromVec(word_tag, words_));
    const auto pairs = halves(hn::TableLookupBytes(words, picks_)) * halves(factors_);
    return (words_of(hn::MulHigh(pairs, halves(first_factor_))) & mask_) |
           (words_of(hn::MulHigh(pairs, halves(second_factor_))) & hn::ShiftLeft<8>(mask_));
  }
  static HWY_INLINE Words quad(Words words, int /*i*/) { return words; }

 private:
  Words mask_;
  Words words_;
  Words picks_;
  Words factors_;
  Words first_factor_;
  Words second_factor_;
};

template <typename Visit>
HWY_INLINE void visit_quads(QuantizedFormat format, const Visit& visit) {
  if (!format.has_biases()) return visit(E2m1Quads{});
  if (format.bits == 4) return visit(NibbleQuads{});
  if (format.bits == 8) return visit(ByteQuads{});
  visit(SpreadQuads(format.bits));
}

/// Of a group in each lane. A weight is its byte in a quad times the scale, plus the bias.
struct Factors {
  Floats scale;
  Floats bias;
};

HWY_INLINE Factors affine_factors(int bits, Floats scale, Floats bias) {
  if (byte_code_offset == 0 || bits != 8) return {scale, bias};
  return {scale, hn::MulAdd(scale, splat<float>(byte_code_offset), bias)};
}

HWY_INLINE Factors e2m1_factors(Coding coding, Words codes) {
  const Floats scale = byte_scales(coding, codes);
  return {scale * splat(0.5F), scale * splat(-6.0F)};
}

/// The rows of the codes, of the scales or of the biases, to the end of their array.
struct PartRows {
  const std::byte* data;
  std::int64_t stride;
  std::int64_t size;
};

struct WeightParts {
  WeightParts(const QuantizedMatmulShape& shape, const QuantizedRows& rows) {
    const std::int64_t count = (rows.end - rows.codes) / shape.row_bytes();
    const std::int64_t stride = shape.groups() * (shape.format.has_biases() ? 2 : 1);
    codes = {rows.codes, shape.row_bytes(), rows.end - rows.codes};
    scales = {rows.scales, stride, count * stride};
    biases = shape.format.has_biases() ? PartRows{rows.biases, stride, count * stride} : scales;
  }

  PartRows codes;
  PartRows scales;
  PartRows biases;  ///< The scales again, for a format without any.
};

/// Stores up to `count` results, from element `at` on.
HWY_INLINE void store_results(Floats results, Dtype dtype, std::byte* out, std::int64_t at,
                              std::int64_t count) {
  if (dtype == Dtype::Float16)
    return store_up_to(results, reinterpret_cast<Float16*>(out) + at, count);
  store_up_to(results, reinterpret_cast<BFloat16*>(out) + at, count);
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
