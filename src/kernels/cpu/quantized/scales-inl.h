// The small floats that are the codes and the scales of mxfp4, mxfp8 and nvfp4.
#if defined(FERRULE_CPU_SCALES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_SCALES_INL_H
#undef FERRULE_CPU_SCALES_INL_H
#else
#define FERRULE_CPU_SCALES_INL_H
#endif

#include "base/quantized_matmul_shape.h"
#include "kernels/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {

HWY_INLINE Floats to_floats(Words v) { return hn::ConvertTo(float_tag, hn::BitCast(int_tag, v)); }

HWY_INLINE Words widened_bytes(const std::byte* from, std::int64_t count = lanes<float>) {
  return hn::PromoteTo(word_tag, load_lanes(hn::Rebind<std::uint8_t, Tag<float>>(),
                                            reinterpret_cast<const std::uint8_t*>(from), count));
}

/// The values of floats with a sign bit and no infinities.
template <int ExponentBits, int FractionBits>
HWY_INLINE Floats small_floats(Words codes) {
  constexpr int sign = ExponentBits + FractionBits;
  constexpr std::uint32_t bias = (1U << (ExponentBits - 1)) - 1;
  const Words size = hn::ShiftLeft<23 - FractionBits>(hn::And(codes, splat((1U << sign) - 1)));
  const Floats normal = as_floats(hn::Add(size, splat((127 - bias) << 23)));
  // That is right but for an exponent of 0, where it has a leading 1 too many.
  const Floats magnitude =
      hn::Min(normal, hn::MulSub(normal, splat(2.0F), splat(2.0F / (1U << bias))));
  return hn::Or(magnitude, as_floats(hn::And(hn::ShiftLeft<31 - sign>(codes), splat(0x80000000U))));
}

/// The values of scales that are one byte each.
HWY_INLINE Floats byte_scales(Coding coding, Words codes) {
  if (coding != Coding::Nvfp4) return as_floats(hn::Max(hn::ShiftLeft<23>(codes), splat(1U << 22)));
  const auto is_nan = hn::Eq(hn::And(codes, splat(0x7FU)), splat(0x7FU));
  return hn::IfThenElse(hn::RebindMask(float_tag, is_nan), hn::NaN(float_tag),
                        small_floats<4, 3>(codes));
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
