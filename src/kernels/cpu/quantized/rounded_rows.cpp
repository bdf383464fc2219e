// Rounding a row of x to integers. See Note [Rounded rows].
#include <array>
#include <bit>

#include "kernels/cpu/quantized/integer_matmul.h"
#include "kernels/cpu/simd/targets.h"
#include "kernels/cpu/support.h"

#define HWY_TARGET_INCLUDE "kernels/cpu/quantized/rounded_rows.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/quantized/integer_dot-inl.h"
#include "kernels/cpu/quantized/scales-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

constexpr std::int64_t largest_group = 128;
/// Rounding to bfloat16 changes a number by 0.00166 of itself, as a root mean square.
constexpr float allowed_error = 2 * 0.00166F;
/// Between these, no square of an ordinary element's error overflows or vanishes.
constexpr float least_mean = 0x1p-50F;
constexpr float most_mean = 0x1p50F;
constexpr float least_step = 0x1p-62F;

/// For eight integers, the bytes that go to the first plane, and then those of the second.
using Picks = std::array<std::uint8_t, 16>;
constexpr Picks plane_picks(bool has_bytes, bool has_nibbles) {
  Picks picks{};
  for (int i = 0; i < 16; ++i) {
    const int plane = i / 8;
    const int quad = i / 4 % 2;
    const int code = has_bytes ? i % 4 : (i & 2) + plane;
    // The low nibbles of a word are one quad, and the high ones the next.
    const int integer = has_nibbles ? 2 * code + quad : 4 * quad + code;
    picks[i] = static_cast<std::uint8_t>(2 * integer + (has_bytes ? 1 - plane : i % 2));
  }
  return picks;
}
constexpr std::array all_picks{plane_picks(false, false), plane_picks(false, true),
                               plane_picks(true, false), plane_picks(true, true)};

/// It stores up to half a vector too much in each plane.
HWY_INLINE void store_planes(const std::int16_t* integers, std::int64_t count, bool has_nibbles,
                             Rows<std::byte> planes) {
  const Tag<std::int16_t> short_tag;
  const Tag<std::uint64_t> long_tag;
  const hn::Half<Tag<std::uint8_t>> plane_tag;
  const bool has_bytes = has_byte_dot();
  const auto picks =
      hn::LoadDup128(Tag<std::uint8_t>(), all_picks[2 * has_bytes + has_nibbles].data());
  // A low byte is signed too, so it borrows from the high one.
  const auto half_byte = splat<std::int16_t>(has_bytes ? 128 : 0);
  for (std::int64_t at = 0; at < count; at += lanes<std::int16_t>) {
    const auto shorts = hn::Xor(hn::Add(hn::Load(short_tag, integers + at), half_byte), half_byte);
    const auto both = hn::BitCast(long_tag, hn::TableLookupBytes(shorts, picks));
    const auto put = [&](auto words, std::byte* plane) HWY_ATTR {
      hn::StoreU(hn::BitCast(plane_tag, hn::LowerHalf(words)), plane_tag,
                 reinterpret_cast<std::uint8_t*>(plane + at));
    };
    put(hn::ConcatEven(long_tag, both, both), planes[0]);
    put(hn::ConcatOdd(long_tag, both, both), planes[1]);
  }
}

/// The geometric mean of the sizes that are not zero. A float's bits are nearly its logarithm.
class GeometricMean {
 public:
  HWY_INLINE GeometricMean() : bits_(splat(0.0F)), count_(splat(0U)) {}
  HWY_INLINE void add(Words sizes) {
    bits_ += to_floats(sizes);
    count_ += hn::Min(sizes, splat(1U));
  }
  [[nodiscard]] HWY_INLINE float count() const { return static_cast<float>(sum_of(count_)); }
  [[nodiscard]] HWY_INLINE float value() const {
    return std::bit_cast<float>(static_cast<std::uint32_t>(sum_of(bits_) / count()));
  }

 private:
  Floats bits_;
  Words count_;
};

/// With which no integer passes 32,639, the most that two signed bytes hold.
HWY_INLINE float step_for(std::uint32_t top_bits) {
  const std::uint32_t power = (std::min(top_bits, 0x7f7e0000U) + 0x10000) & 0x7f800000;
  return std::max(std::bit_cast<float>(power) * 0x1p-14F, least_step);
}

template <typename T>
bool round(const QuantizedMatmulShape& shape, const T* x, std::byte* rounded) {
  const RoundedLayout layout(shape);
  const Rows<std::byte> planes{rounded, layout.plane_bytes};
  auto* steps = reinterpret_cast<float*>(planes[0] + layout.floats_at);
  auto* sums = reinterpret_cast<float*>(planes[1] + layout.floats_at);
  const std::int64_t group_size = shape.format.group_size;
  GeometricMean ordinary;
  float squared_steps = 0;
  HWY_ALIGN std::int16_t integers[largest_group] = {};
  for (std::int64_t first = 0; first < shape.k; first += largest_group, x += largest_group) {
    const std::int64_t count = std::min(largest_group, shape.k - first);
    for (std::int64_t group = 0; group < count; group += group_size) {
      Words top = splat(0U);
      for (std::int64_t at = group; at < group + group_size; at += lanes<float>) {
        const Words sizes = as_words(hn::Abs(load(x + at)));
        top = hn::Max(top, sizes);
        ordinary.add(sizes);
      }
      // That of a NaN or an infinity is so large that its square refuses the row.
      const float step = step_for(hn::GetLane(hn::MaxOfLanes(word_tag, top)));
      const Floats factor = splat(1 / step);
      Words sum = splat(0U);
      for (std::int64_t at = group; at < group + group_size; at += lanes<float>) {
        // Adding this leaves the nearest integer in the low bits.
        constexpr float shift = 0x1.8p23F;
        const Words whole = as_words(hn::MulAdd(load(x + at), factor, splat(shift))) -
                            splat(std::bit_cast<std::uint32_t>(shift));
        sum += whole;
        hn::StoreU(hn::TruncateTo(half_tag, whole), half_tag,
                   reinterpret_cast<std::uint16_t*>(integers + at));
      }
      *steps++ = step;
      *sums++ = step * static_cast<float>(static_cast<std::int32_t>(sum_of(sum)));
      squared_steps += step * step;
    }
    store_planes(integers, count, shape.format.bits == 4, planes.from(0, first));
  }
  if (ordinary.count() == 0) return true;
  const float mean = ordinary.value();
  const float allowed = allowed_error * mean;
  return mean >= least_mean && mean <= most_mean &&
         squared_steps * static_cast<float>(group_size) / 4 <= ordinary.count() * allowed * allowed;
}

}  // namespace

bool round_row(const QuantizedMatmulShape& shape, const std::byte* x, std::byte* rounded) {
  return shape.dtype == Dtype::Float16
             ? round(shape, reinterpret_cast<const Float16*>(x), rounded)
             : round(shape, reinterpret_cast<const BFloat16*>(x), rounded);
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_DISPATCH(round_row);
#endif
