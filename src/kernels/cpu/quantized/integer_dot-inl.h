// The processor's integer dot products, on quads and planes. See Note [Rounded rows].
#if defined(FERRULE_CPU_INTEGER_DOT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_INTEGER_DOT_INL_H
#undef FERRULE_CPU_INTEGER_DOT_INL_H
#else
#define FERRULE_CPU_INTEGER_DOT_INL_H
#endif

#include "kernels/cpu/simd/vectors-inl.h"

#if HWY_ARCH_X86
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {

template <typename V>
HWY_INLINE Words words_of(V v) {
  return hn::BitCast(word_tag, v);
}

/// Keeps g++ from loading a value once for each use, and from reordering a sum, for which it would
/// lack the registers.
HWY_INLINE Words in_register(Words v) {
#if HWY_ARCH_X86
  asm("" : "+v"(v.raw));
#endif
  return v;
}

/// Whether the instruction of `ByteDot` is there.
inline bool has_byte_dot() {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  return __builtin_cpu_supports("avx512vnni");
#elif HWY_TARGET == HWY_AVX2
  static const bool has = [] {
    constexpr unsigned avx_vnni = 1U << 4;
    unsigned features = 0;
    unsigned unused = 0;
    return __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) != 0 &&
           (features & avx_vnni) != 0;
  }();
  return has;
#elif defined(__ARM_FEATURE_DOTPROD)
  return true;
#elif HWY_ARCH_ARM_A64 && defined(__linux__)
  static const bool has = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
  return has;
#else
  return false;
#endif
}

/// ARM multiplies signed bytes only, so codes of 8 bits are made less by this.
inline constexpr std::uint32_t byte_code_offset = HWY_ARCH_X86 ? 0 : 128;

/// Four bytes by four in each lane: VNNI, or NEON's dot product. Their intrinsics would need a
/// target of their own for every function that they are inlined into.
struct ByteDot {
  template <int Plane>
  static HWY_INLINE Words operand(Words quads) {
    return quads;
  }
  static HWY_INLINE Words add_product(Words x, Words operand, Words sum) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
    asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(operand.raw), "v"(x.raw));
#elif HWY_ARCH_X86
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum.raw) : "x"(operand.raw), "x"(x.raw));
#elif defined(__ARM_FEATURE_DOTPROD)
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum.raw) : "w"(operand.raw), "w"(x.raw));
#else
    asm(".arch armv8.2-a+crypto+dotprod\n sdot %0.4s, %1.16b, %2.16b"
        : "+w"(sum.raw)
        : "w"(operand.raw), "w"(x.raw));
#endif
    return sum;
  }
  /// The sums of the first plane, in the units of the second.
  static HWY_INLINE Words carried(Words sum) { return hn::ShiftLeft<8>(sum); }
};

#if HWY_ARCH_X86
/// Two 16-bit integers by two in each lane. Dot products of bytes without VNNI would saturate.
struct ShortDot {
  template <int Plane>
  static HWY_INLINE Words operand(Words quads) {
    if constexpr (Plane == 0) return hn::And(quads, splat(0x00ff00ffU));
    return words_of(hn::ShiftRight<8>(hn::BitCast(Tag<std::uint16_t>(), quads)));
  }
  static HWY_INLINE Words add_product(Words x, Words operand, Words sum) {
#if HWY_TARGET <= HWY_AVX3
    sum += Words{_mm512_madd_epi16(x.raw, operand.raw)};
#elif HWY_TARGET == HWY_AVX2
    sum += Words{_mm256_madd_epi16(x.raw, operand.raw)};
#else
    sum += Words{_mm_madd_epi16(x.raw, operand.raw)};
#endif
    return in_register(sum);
  }
  static HWY_INLINE Words carried(Words sum) { return sum; }
};
#endif

/// Calls `visit(Dot{})` with the best of those. ARM has none but `ByteDot`.
template <typename Visit>
HWY_INLINE void visit_dot(const Visit& visit) {
#if HWY_ARCH_X86 && HWY_TARGET > HWY_AVX2
  visit(ShortDot{});
#elif HWY_ARCH_X86
  has_byte_dot() ? visit(ByteDot{}) : visit(ShortDot{});
#else
  visit(ByteDot{});
#endif
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
