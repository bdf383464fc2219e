// The Map loops of the dtypes that need speed: float32, 16-bit floats, 32-bit integers and bool.
#include "base/threefry.h"
#include "kernels/cpu/elementwise/loops.h"
#include "kernels/cpu/simd/targets.h"

#define HWY_TARGET_INCLUDE "kernels/cpu/elementwise/vector_loops.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/elementwise/ops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::Rebind<std::uint8_t, Tag<float>> byte_tag;

template <typename T>
constexpr bool is_narrow_integer =
    std::is_integral_v<T> && !std::is_same_v<T, bool> && sizeof(T) < 4;

/// Walks along a source. A bool or a narrow integer comes as a lane of 32 bits.
template <typename T>
class Reader {
 public:
  explicit Reader(const Source& source)
      : next_(reinterpret_cast<const T*>(source.data)), step_(source.stride * lanes<float>) {}

  [[nodiscard]] HWY_INLINE auto operator[](int vector) const {
    const T* from = next_ + vector * step_;
    if constexpr (std::is_same_v<T, bool>) {
      return hn::PromoteTo(int_tag,
                           hn::LoadU(byte_tag, reinterpret_cast<const std::uint8_t*>(from)));
    } else if constexpr (is_narrow_integer<T>) {
      return hn::PromoteTo(int_tag, hn::LoadU(hn::Rebind<T, Tag<float>>(), from));
    } else {
      return load(from);
    }
  }
  HWY_INLINE void skip(int vectors) { next_ += vectors * step_; }
  HWY_INLINE auto next() {
    skip(1);
    return (*this)[-1];
  }

 private:
  const T* next_;
  std::int64_t step_;
};

/// A bool goes as a mask.
template <typename T, typename V>
HWY_INLINE void write(V v, T* to) {
  if constexpr (std::is_same_v<T, bool>) {
    const Ints ones = hn::IfThenElseZero(hn::RebindMask(int_tag, v), splat(1));
    hn::StoreU(hn::DemoteTo(byte_tag, ones), byte_tag, reinterpret_cast<std::uint8_t*>(to));
  } else if constexpr (is_narrow_integer<T>) {  // It saturates.
    const hn::Rebind<T, Tag<float>> tag;
    hn::StoreU(hn::DemoteTo(tag, v), tag, to);
  } else {
    store(v, to);
  }
}

/// Writes `compute(vector)` for each vector of a run, where `vector` is as the readers take it.
/// Some are computed together: for a cheap op that spares the loop's own instructions, and in a
/// long one the processor finds several to do at any time.
template <int Together, typename T, typename Compute, typename... Readers>
HWY_INLINE void write_vectors(std::byte* out, std::int64_t count, const Compute& compute,
                              Readers&... readers) {
  auto* to = reinterpret_cast<T*>(out);
  if constexpr (Together > 1) {
    for (; count >= Together * lanes<float>; count -= Together * lanes<float>) {
      decltype(compute(0)) results[Together];
      FERRULE_UNROLL
      for (int i = 0; i < Together; ++i) results[i] = compute(i);
      FERRULE_UNROLL
      for (int i = 0; i < Together; ++i, to += lanes<float>) write(results[i], to);
      (readers.skip(Together), ...);
    }
    if constexpr (Together * lanes<float> <= granule) return;
  }
  for (; count > 0; count -= lanes<float>, to += lanes<float>) {
    write(compute(0), to);
    (readers.skip(1), ...);
  }
}

/// Not the rare ops, for which it would only lengthen the build.
constexpr int vectors_together(MapOp op) {
  using enum MapOp;
  return cost_of(op) <= cost_of(Divide) || op == Exp || op == Log || op == Tanh || op == Erf ||
                 op == Sigmoid || op == Sin || op == Cos
             ? 4
             : 1;
}

template <typename To, typename From, typename V>
HWY_INLINE auto cast(V a) {
  if constexpr (std::is_same_v<To, bool>) {
    return hn::Not(hn::Eq(a, splat(From{0})));
  } else if constexpr (std::is_same_v<From, bool>) {
    return hn::IfThenZeroElse(hn::RebindMask(Tag<To>(), hn::Eq(a, splat(0))), splat(To{1}));
  } else if constexpr (std::is_same_v<Wide<To>, Wide<From>>) {
    return a;
  } else if constexpr (std::is_same_v<From, float> && std::is_same_v<To, std::uint32_t>) {
    const Floats number = hn::IfThenElseZero(hn::Gt(a, splat(0.0F)), a);
    const auto is_high = hn::Ge(number, splat(0x1p31F));
    const Ints rest =
        hn::ConvertTo(int_tag, hn::Sub(number, hn::IfThenElseZero(is_high, splat(0x1p31F))));
    return hn::Or(hn::BitCast(word_tag, rest), as_words(hn::IfThenElseZero(is_high, splat(-0.0F))));
  } else if constexpr (std::is_same_v<From, float>) {
    return hn::ConvertTo(int_tag, hn::IfThenZeroElse(hn::IsNaN(a), a));  // It saturates.
  } else if constexpr (std::is_same_v<From, std::uint32_t>) {
    // Both halves are exact, so only their sum is rounded.
    const auto half = [](Words bits) FERRULE_INLINE_LAMBDA HWY_ATTR {
      return hn::ConvertTo(float_tag, hn::BitCast(int_tag, bits));
    };
    return hn::MulAdd(half(hn::ShiftRight<16>(a)), splat(0x1p16F),
                      half(hn::And(a, splat(0xffffU))));
  } else {
    return hn::ConvertTo(float_tag, a);
  }
}

template <MapOp op, typename T, typename Result>
void vector_loop(std::byte* out, const Source* sources, std::int64_t count) {
  constexpr int arity = row_of(op).arity;
  Reader<std::conditional_t<op == MapOp::Select, bool, T>> first(sources[0]);
  Reader<T> second(sources[std::min(1, arity - 1)]);
  Reader<T> last(sources[arity - 1]);
  const auto compute = [&](int i) HWY_ATTR FERRULE_INLINE_LAMBDA {
    if constexpr (op == MapOp::Cast) {
      return cast<Result, T>(first[i]);
    } else if constexpr (op == MapOp::Select) {
      const auto is_false = hn::RebindMask(Tag<T>(), hn::Eq(first[i], splat(0)));
      return hn::IfThenElse(is_false, last[i], second[i]);
    } else if constexpr (arity == 1) {
      return on_vectors<op>(first[i]);
    } else {
      return on_vectors<op>(first[i], last[i]);
    }
  };
  write_vectors<vectors_together(op), Result>(out, count, compute, first, second, last);
}

/// The twin of `random_word`.
void random_loop(std::byte* out, const Source* sources, std::int64_t count) {
  const auto* key = reinterpret_cast<const std::uint32_t*>(sources[0].data);
  Reader<std::uint32_t> indices(sources[1]);
  Reader<std::uint32_t> counts(sources[2]);
  auto* to = reinterpret_cast<std::uint32_t*>(out);
  for (const std::uint32_t* end = to + count; to < end;
       to += lanes<float>, key += 2 * sources[0].stride * lanes<float>) {
    const Words high = hn::ConcatOdd(word_tag, load(key + lanes<float>), load(key));
    const Words low = hn::ConcatEven(word_tag, load(key + lanes<float>), load(key));
    const Words keys[] = {high, low, hn::Xor(hn::Xor(high, low), splat(threefry_parity))};
    const Words index = indices.next();
    const Words total = counts.next();
    const Words pairs = hn::ShiftRight<1>(total);
    const Words half = hn::Sub(total, pairs);
    const auto is_early = hn::Lt(index, half);
    const Words first = hn::IfThenElse(is_early, index, hn::Sub(index, half));
    Words x = hn::Add(first, keys[0]);
    Words y = hn::Add(hn::IfThenElseZero(hn::Lt(first, pairs), hn::Add(first, half)), keys[1]);
    FERRULE_UNROLL
    for (std::uint32_t block = 1; block <= 5; ++block) {
      FERRULE_UNROLL
      for (std::uint32_t round = 0; round < 4; ++round) {
        const int bits = threefry_rotations[(block - 1) % 2 * 4 + round];
        x = hn::Add(x, y);
        y = hn::Xor(hn::Or(hn::ShiftLeftSame(y, bits), hn::ShiftRightSame(y, 32 - bits)), x);
      }
      x = hn::Add(x, keys[block % 3]);
      y = hn::Add(y, hn::Add(keys[(block + 1) % 3], splat(block)));
    }
    store(hn::IfThenElse(is_early, x, y), to);
  }
}

/// Any byte but 0 is true.
template <MapOp op, typename D>
HWY_INLINE std::int64_t combine_truths(D tag, std::byte* out, const Source* sources,
                                       std::int64_t first, std::int64_t count) {
  constexpr auto step = static_cast<std::int64_t>(hn::MaxLanes(D()));
  const auto one = hn::Set(tag, 1);
  const std::array own{sources[0], sources[row_of(op).arity - 1]};
  for (; first + step <= count; first += step) {
    const auto truth = [&](Source source) HWY_ATTR FERRULE_INLINE_LAMBDA {
      const auto* const from = reinterpret_cast<const std::uint8_t*>(source.data);
      return hn::Min(source.stride == 0 ? hn::Set(tag, *from) : hn::LoadU(tag, from + first), one);
    };
    const auto a = truth(own[0]);
    const auto b = op == MapOp::BitwiseNot ? one : truth(own[1]);
    hn::StoreU(op == MapOp::BitwiseAnd  ? hn::And(a, b)
               : op == MapOp::BitwiseOr ? hn::Or(a, b)
                                        : hn::Xor(a, b),
               tag, reinterpret_cast<std::uint8_t*>(out) + first);
  }
  return first;
}

template <MapOp op>
void logic_loop(std::byte* out, const Source* sources, std::int64_t count) {
  const std::int64_t done = combine_truths<op>(Tag<std::uint8_t>(), out, sources, 0, count);
  combine_truths<op>(hn::Full128<std::uint8_t>(), out, sources, done, count);
}

template <typename Half>
void round_loop(std::byte* out, const Source* sources, std::int64_t count) {
  Reader<float> from(sources[0]);
  const auto compute = [&](int i)
                           HWY_ATTR FERRULE_INLINE_LAMBDA { return round_to<Half>(from[i]); };
  write_vectors<4, float>(out, count, compute, from);
}

template <MapOp op, typename T>
constexpr MapLoop loop_of() {
  if constexpr (op == MapOp::Select || has_formula<op, T, Vector<T>>()) {
    return &vector_loop<op, T,
                        std::conditional_t<row_of(op).dtype_rule == DtypeRule::Compare, bool, T>>;
  }
  return nullptr;
}

/// The cast between T and one of `Others`, in either direction.
template <typename T, typename... Others>
MapLoop cast_among(Dtype from, Dtype to) {
  MapLoop found = nullptr;
  if (from == dtype_of<T>()) {
    ((found = to == dtype_of<Others>() ? &vector_loop<MapOp::Cast, T, Others> : found), ...);
  } else if (to == dtype_of<T>()) {
    ((found = from == dtype_of<Others>() ? &vector_loop<MapOp::Cast, Others, T> : found), ...);
  }
  return found;
}

}  // namespace

MapLoop vector_map_loop(MapOp op, Dtype operand, Dtype result) {
  if (op == MapOp::Cast) {
    const MapLoop loop = cast_among<float, Float16, BFloat16, std::int32_t, std::uint32_t,
                                    std::int16_t, std::uint8_t, bool>(operand, result);
    return loop != nullptr ? loop : cast_among<std::int32_t, bool>(operand, result);
  }
  if (op == MapOp::RandomWord) return &random_loop;
  return visit_op(op, [&]<MapOp each>() HWY_ATTR {
    if constexpr (each == MapOp::BitwiseAnd || each == MapOp::BitwiseOr ||
                  each == MapOp::BitwiseXor || each == MapOp::BitwiseNot ||
                  each == MapOp::NotEqual) {
      if (operand == Dtype::Bool) return MapLoop{&logic_loop<each>};
    }
    if (operand == Dtype::Float32) return loop_of<each, float>();
    if (operand == Dtype::Int32) return loop_of<each, std::int32_t>();
    return operand == Dtype::UInt32 ? loop_of<each, std::uint32_t>() : nullptr;
  });
}

MapLoop rounding_loop(Dtype half) {
  return half == Dtype::Float16 ? &round_loop<Float16> : &round_loop<BFloat16>;
}

int vector_lanes() { return lanes<float>; }

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_DISPATCH(vector_map_loop);
FERRULE_DISPATCH(rounding_loop);
FERRULE_DISPATCH(vector_lanes);
#endif
