// The loops of the dtypes that need speed: float32, 16-bit floats and 32-bit integers.
#include "base/threefry.h"
#include "kernels/cpu/loops.h"
#include "kernels/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/vector_loops.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/wide_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::Rebind<std::uint8_t, Tag<float>> byte_tag;

/// Walks along a source, `Vectors` at a time. A bool comes as a lane of 32 bits.
template <typename T, int Vectors = 1>
class Reader {
 public:
  explicit Reader(const Source& source)
      : next_(reinterpret_cast<const T*>(source.data)),
        step_(source.stride * Vectors * lanes<float>) {}

  /// `vector` counts up to `Vectors`, again and again.
  HWY_INLINE auto next(int vector = 0) {
    const T* from = next_ + vector * lanes<float>;
    if (vector == Vectors - 1) next_ += step_;
    if constexpr (std::is_same_v<T, bool>) {
      return hn::PromoteTo(int_tag,
                           hn::LoadU(byte_tag, reinterpret_cast<const std::uint8_t*>(from)));
    } else {
      return load(from);
    }
  }

 private:
  const T* next_;
  std::int64_t step_;
};

/// For an op so cheap that the loop's own instructions would slow it down.
constexpr int granule_vectors = granule / lanes<float>;

/// Calls `body(vector, to)` for each vector of a run, where `vector` is as a Reader takes it.
template <int Vectors, typename T, typename Body>
HWY_INLINE void for_vectors(std::byte* out, std::int64_t count, const Body& body) {
  static_assert(Vectors == 1 || Vectors == 2 || Vectors == 4);
  auto* to = reinterpret_cast<T*>(out);
  for (const T* end = to + count; to < end; to += Vectors * lanes<float>) {
    body(0, to);
    if constexpr (Vectors > 1) body(1, to + lanes<float>);
    if constexpr (Vectors > 2) body(2, to + 2 * lanes<float>), body(3, to + 3 * lanes<float>);
  }
}

/// A bool goes as a mask.
template <typename T, typename V>
HWY_INLINE void write(V v, T* to) {
  if constexpr (std::is_same_v<T, bool>) {
    const Ints ones = hn::IfThenElseZero(hn::RebindMask(int_tag, v), splat(1));
    hn::StoreU(hn::DemoteTo(byte_tag, ones), byte_tag, reinterpret_cast<std::uint8_t*>(to));
  } else {
    store(v, to);
  }
}

template <typename To, typename From, typename V>
HWY_INLINE auto cast(V a) {
  if constexpr (std::is_same_v<To, bool>) {
    return hn::Not(hn::Eq(a, splat(From{0})));
  } else if constexpr (std::is_same_v<From, bool>) {
    return hn::IfThenZeroElse(hn::RebindMask(Tag<To>(), hn::Eq(a, splat(0))), splat(To{1}));
  } else if constexpr (std::is_same_v<Wide<To>, Wide<From>>) {
    return a;
  } else if constexpr (std::is_same_v<From, float>) {
    return hn::ConvertTo(int_tag, hn::IfThenZeroElse(hn::IsNaN(a), a));  // It saturates.
  } else {
    return hn::ConvertTo(float_tag, a);
  }
}

template <MapOp op, typename V>
HWY_INLINE V apply(V a) {
  if constexpr (op == MapOp::Abs) return hn::Abs(a);
  if constexpr (op == MapOp::Negative) return hn::Neg(a);
  if constexpr (op == MapOp::Sign) {
    const Floats zero = splat(0.0F);
    return hn::IfThenElse(hn::Gt(hn::Abs(a), zero), hn::CopySignToAbs(splat(1.0F), a), hn::Abs(a));
  }
  if constexpr (op == MapOp::Floor) return hn::Floor(a);
  if constexpr (op == MapOp::Ceil) return hn::Ceil(a);
  if constexpr (op == MapOp::Round) return hn::Round(a);
  if constexpr (op == MapOp::Sqrt) return hn::Sqrt(a);
  if constexpr (op == MapOp::Rsqrt) return hn::Div(splat(1.0F), hn::Sqrt(a));
  if constexpr (op == MapOp::Exp) return math::exp(a);
  if constexpr (op == MapOp::Expm1) return math::expm1(a);
  if constexpr (op == MapOp::Log) return math::log(a);
  if constexpr (op == MapOp::Log1p) return math::log1p(a);
  if constexpr (op == MapOp::Sin) return math::sin(a);
  if constexpr (op == MapOp::Cos) return math::cos(a);
  if constexpr (op == MapOp::Tanh) return math::tanh(a);
  if constexpr (op == MapOp::Erf) return math::erf(a);
  if constexpr (op >= MapOp::Log2 && op <= MapOp::Erfinv) return math::in_double<op>(a);
  if constexpr (op == MapOp::Sigmoid) return math::sigmoid(a);
}

template <typename V, typename M>
HWY_INLINE V first_if_or_nan(M chosen, V a, V b) {
  if constexpr (std::is_same_v<V, Floats>) chosen = hn::Or(chosen, hn::IsNaN(a));
  return hn::IfThenElse(chosen, a, b);
}

template <MapOp op, typename V>
HWY_INLINE auto apply(V a, V b) {
  if constexpr (op == MapOp::Add) return hn::Add(a, b);
  if constexpr (op == MapOp::Subtract) return hn::Sub(a, b);
  if constexpr (op == MapOp::Multiply) return hn::Mul(a, b);
  if constexpr (op == MapOp::Divide) return hn::Div(a, b);
  if constexpr (op == MapOp::Power) return math::pow(a, b);
  if constexpr (op == MapOp::Arctan2) return math::arctan2(a, b);
  if constexpr (op == MapOp::Maximum) return first_if_or_nan(hn::Gt(a, b), a, b);
  if constexpr (op == MapOp::Minimum) return first_if_or_nan(hn::Lt(a, b), a, b);
  if constexpr (op == MapOp::Equal) return hn::Eq(a, b);
  if constexpr (op == MapOp::NotEqual) return hn::Not(hn::Eq(a, b));
  if constexpr (op == MapOp::Less) return hn::Lt(a, b);
  if constexpr (op == MapOp::LessEqual) return hn::Or(hn::Lt(a, b), hn::Eq(a, b));
  if constexpr (op == MapOp::BitwiseAnd) return hn::And(a, b);
  if constexpr (op == MapOp::BitwiseOr) return hn::Or(a, b);
  if constexpr (op == MapOp::BitwiseXor) return hn::Xor(a, b);
  if constexpr (op == MapOp::LeftShift) return hn::IfThenElseZero(hn::Lt(b, splat(32U)), a << b);
  if constexpr (op == MapOp::RightShift) return hn::IfThenElseZero(hn::Lt(b, splat(32U)), a >> b);
}

template <MapOp op, typename T, typename Result>
void map_loop(std::byte* out, const Source* sources, std::int64_t count) {
  constexpr int arity = row_of(op).arity;
  constexpr int vectors = cost_of(op) == 1 ? granule_vectors : 1;
  Reader<std::conditional_t<op == MapOp::Select, bool, T>, vectors> first(sources[0]);
  Reader<T, vectors> second(sources[std::min(1, arity - 1)]);
  Reader<T, vectors> last(sources[arity - 1]);
  for_vectors<vectors, Result>(out, count, [&](int i, Result* to) HWY_ATTR FERRULE_INLINE_LAMBDA {
    if constexpr (op == MapOp::Cast) {
      write(cast<Result, T>(first.next(i)), to);
    } else if constexpr (op == MapOp::Select) {
      const auto is_false = hn::RebindMask(Tag<T>(), hn::Eq(first.next(i), splat(0)));
      write(hn::IfThenElse(is_false, last.next(i), second.next(i)), to);
    } else if constexpr (arity == 1) {
      write(apply<op>(first.next(i)), to);
    } else {
      write(apply<op>(first.next(i), last.next(i)), to);
    }
  });
}

template <MapOp inner, MapOp outer, int side>
void pair_loop(std::byte* out, const Source* sources, std::int64_t count) {
  Reader<float, granule_vectors> a(sources[0]);
  Reader<float, granule_vectors> b(sources[1]);
  Reader<float, granule_vectors> c(sources[2]);
  for_vectors<granule_vectors, float>(
      out, count, [&](int i, float* to) HWY_ATTR FERRULE_INLINE_LAMBDA {
        const Floats within = apply<inner>(a.next(i), b.next(i));
        const Floats other = c.next(i);
        store(side == 0 ? apply<outer>(within, other) : apply<outer>(other, within), to);
      });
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

template <typename Half>
void round_loop(std::byte* out, const Source* sources, std::int64_t count) {
  auto* to = reinterpret_cast<float*>(out);
  Reader<float> from(sources[0]);
  for (const float* end = to + count; to < end; to += lanes<float>) {
    if constexpr (std::is_same_v<Half, BFloat16>) {
      store(as_floats(hn::And(bfloat16_words(from.next()), splat(0xffff0000U))), to);
    } else {
      store(widen<Half>(narrow<Half>(from.next())), to);
    }
  }
}

template <MapOp op, typename T>
constexpr T identity() {
  using Limits = std::numeric_limits<T>;
  constexpr T highest = Limits::has_infinity ? Limits::infinity() : Limits::max();
  constexpr T lowest = Limits::has_infinity ? -highest : Limits::min();
  return op == MapOp::Add ? 0 : op == MapOp::Multiply ? 1 : op == MapOp::Maximum ? lowest : highest;
}

/// Folds a run to one vector. Each lane adds at most 16 terms, and then the sums of such blocks.
template <MapOp op, bool Squares = false, typename T>
HWY_INLINE Vector<T> fold_to_vector(const T* in, std::int64_t count) {
  constexpr std::int64_t step = 4 * lanes<T>;
  const Vector<T> neutral = splat(identity<op, T>());
  const auto term = [](Vector<T> v) FERRULE_INLINE_LAMBDA { return Squares ? hn::Mul(v, v) : v; };
  Vector<T> total = neutral;
  std::int64_t i = 0;
  while (i + step <= count) {
    Vector<T> sums[4] = {neutral, neutral, neutral, neutral};
    for (const std::int64_t end = std::min(count, i + 16 * step); i + step <= end; i += step) {
      FERRULE_UNROLL
      for (int j = 0; j < 4; ++j) sums[j] = apply<op>(sums[j], term(load(in + i + j * lanes<T>)));
    }
    total = apply<op>(total, apply<op>(apply<op>(sums[0], sums[1]), apply<op>(sums[2], sums[3])));
  }
  for (; i < count; i += lanes<T>) {
    const auto inside = hn::FirstN(Tag<T>(), std::min(count - i, lanes<T>));
    total = apply<op>(total, hn::IfThenElse(inside, term(load_up_to(in + i, count - i)), neutral));
  }
  return total;
}

/// The same for the largest or smallest float. The processor's own instruction may drop a NaN, so a
/// sum runs beside it, and only if that is NaN is the run folded with care.
template <MapOp op>
HWY_INLINE Floats extreme_to_vector(const float* in, std::int64_t count) {
  constexpr std::int64_t width = lanes<float>;
  if (count < 4 * width) return fold_to_vector<op>(in, count);
  const auto pick = [](Floats a, Floats b) FERRULE_INLINE_LAMBDA {
    return op == MapOp::Maximum ? hn::Max(a, b) : hn::Min(a, b);
  };
  Floats best = load(in);
  Floats sum = splat(0.0F);
  for (std::int64_t i = 0; i < count; i += 4 * width) {
    const float* from = in + std::min(i, count - 4 * width);
    const Floats v[] = {load(from), load(from + width), load(from + 2 * width),
                        load(from + 3 * width)};
    best = pick(best, pick(pick(v[0], v[1]), pick(v[2], v[3])));
    sum = hn::Add(sum, hn::Add(hn::Add(v[0], v[1]), hn::Add(v[2], v[3])));
  }
  return hn::AllFalse(float_tag, hn::IsNaN(sum)) ? best : fold_to_vector<op>(in, count);
}

/// Folds neighbouring lanes: those of `a` go to the lower half, and those of `b` to the upper.
template <MapOp op, typename V>
HWY_INLINE V fold_pairs(V a, V b) {
  const hn::DFromV<V> tag;
  return apply<op>(hn::ConcatEven(tag, b, a), hn::ConcatOdd(tag, b, a));
}

/// For rows of a few elements: each lane takes one.
template <MapOp op, bool Squares, typename T>
void fold_short_rows(T* out, const T* in, std::int64_t rows, std::int64_t columns) {
  for (std::int64_t row = 0; row < rows; row += lanes<T>, in += lanes<T> * columns) {
    const auto last = static_cast<std::int32_t>(std::min(lanes<T>, rows - row) - 1);
    const Ints starts = hn::Mul(hn::Min(hn::Iota(int_tag, 0), splat(last)),
                                splat(static_cast<std::int32_t>(columns)));
    Vector<T> total = splat(identity<op, T>());
    for (std::int64_t column = 0; column < columns; ++column) {
      const Vector<T> term = hn::GatherIndex(Tag<T>(), in + column, starts);
      total = apply<op>(total, Squares ? hn::Mul(term, term) : term);
    }
    store_up_to(total, out + row, rows - row);
  }
}

/// Takes a vector's worth of rows at a time, as they can share the work across lanes.
template <MapOp op, typename T, bool Squares = false>
void fold_loop(std::byte* out, const std::byte* in, std::int64_t rows, std::int64_t columns) {
  const auto* from = reinterpret_cast<const T*>(in);
  if (columns < 8)
    return fold_short_rows<op, Squares>(reinterpret_cast<T*>(out), from, rows, columns);
  for (std::int64_t row = 0; row < rows; row += lanes<T>) {
    const std::int64_t taken = std::min(lanes<T>, rows - row);
    Vector<T> folded[lanes<T>];
    for (std::int64_t i = 0; i < taken; ++i) {
      if constexpr (std::is_same_v<T, float> && (op == MapOp::Maximum || op == MapOp::Minimum)) {
        folded[i] = extreme_to_vector<op>(from + (row + i) * columns, columns);
      } else {
        folded[i] = fold_to_vector<op, Squares>(from + (row + i) * columns, columns);
      }
    }
    std::int64_t live = taken;
    for (std::int64_t width = lanes<T>; width > 1; width /= 2, live = (live + 1) / 2) {
      for (std::int64_t i = 0; i < live; i += 2) {
        folded[i / 2] = fold_pairs<op>(folded[i], folded[std::min(i + 1, live - 1)]);
      }
    }
    store_up_to(folded[0], reinterpret_cast<T*>(out) + row, taken);
  }
}

template <typename T, typename Result, MapOp... ops>
MapLoop loop_among(MapOp op) {
  MapLoop found = nullptr;
  ((found = op == ops ? &map_loop<ops, T, Result> : found), ...);
  return found;
}

template <typename T>
MapLoop loop_of(MapOp op) {
  using enum MapOp;
  if (MapLoop loop = loop_among<T, bool, Equal, NotEqual, Less, LessEqual>(op)) return loop;
  if (MapLoop loop = loop_among<T, T, Add, Subtract, Multiply, Maximum, Minimum, Select>(op)) {
    return loop;
  }
  if constexpr (std::is_same_v<T, float>) {
    return loop_among<T, T, Abs, Negative, Sign, Floor, Ceil, Round, Sqrt, Rsqrt, Exp, Expm1, Log,
                      Log1p, Sin, Cos, Tanh, Erf, Log2, Log10, Tan, Arcsin, Arccos, Arctan, Sinh,
                      Cosh, Arcsinh, Arccosh, Arctanh, Erfinv, Sigmoid, Divide, Power, Arctan2>(op);
  } else if constexpr (std::is_signed_v<T>) {
    return loop_among<T, T, Abs, Negative, BitwiseAnd, BitwiseOr, BitwiseXor>(op);
  } else {
    return loop_among<T, T, BitwiseAnd, BitwiseOr, BitwiseXor, LeftShift, RightShift>(op);
  }
}

template <MapOp inner, MapOp... outers>
MapLoop pair_among(MapOp outer, int side) {
  MapLoop found = nullptr;
  ((found = outer != outers ? found
            : side == 0     ? &pair_loop<inner, outers, 0>
                            : &pair_loop<inner, outers, 1>),
   ...);
  return found;
}

/// The cast between T and one of `Others`, in either direction.
template <typename T, typename... Others>
MapLoop cast_among(Dtype from, Dtype to) {
  MapLoop found = nullptr;
  if (from == dtype_of<T>()) {
    ((found = to == dtype_of<Others>() ? &map_loop<MapOp::Cast, T, Others> : found), ...);
  } else if (to == dtype_of<T>()) {
    ((found = from == dtype_of<Others>() ? &map_loop<MapOp::Cast, Others, T> : found), ...);
  }
  return found;
}

template <typename T>
FoldLoop fold_of(ReduceOp op) {
  switch (op) {
    case ReduceOp::Sum: return &fold_loop<MapOp::Add, T>;
    case ReduceOp::Product: return &fold_loop<MapOp::Multiply, T>;
    case ReduceOp::Max: return &fold_loop<MapOp::Maximum, T>;
    case ReduceOp::Min: break;
  }
  return &fold_loop<MapOp::Minimum, T>;
}

}  // namespace

MapLoop find_map_loop(MapOp op, Dtype operand, Dtype result) {
  if (op == MapOp::Cast) {
    const MapLoop loop = cast_among<float, Float16, BFloat16, std::int32_t, bool>(operand, result);
    return loop != nullptr ? loop : cast_among<std::int32_t, bool>(operand, result);
  }
  if (op == MapOp::RandomWord) return &random_loop;
  if (operand == Dtype::Float32) return loop_of<float>(op);
  if (operand == Dtype::Int32) return loop_of<std::int32_t>(op);
  return operand == Dtype::UInt32 ? loop_of<std::uint32_t>(op) : nullptr;
}

MapLoop find_pair_loop(MapOp inner, MapOp outer, int side) {
  using enum MapOp;
  if (inner == Add) return pair_among<Add, Add, Subtract, Multiply, Maximum>(outer, side);
  if (inner == Subtract) return pair_among<Subtract, Add, Subtract, Multiply>(outer, side);
  return inner == Multiply ? pair_among<Multiply, Add, Subtract, Multiply>(outer, side) : nullptr;
}

FoldLoop find_fold_loop(ReduceOp op, Dtype dtype) {
  if (dtype == Dtype::Float32) return fold_of<float>(op);
  return dtype == Dtype::Int32 ? fold_of<std::int32_t>(op) : nullptr;
}

FoldLoop find_squares_loop() { return &fold_loop<MapOp::Add, float, true>; }

MapLoop find_rounding_loop(Dtype half) {
  return half == Dtype::Float16 ? &round_loop<Float16> : &round_loop<BFloat16>;
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::detail::cpu {

HWY_EXPORT(find_map_loop);
HWY_EXPORT(find_pair_loop);
HWY_EXPORT(find_fold_loop);
HWY_EXPORT(find_squares_loop);
HWY_EXPORT(find_rounding_loop);

MapLoop vector_map_loop(MapOp op, Dtype operand, Dtype result) {
  return HWY_DYNAMIC_DISPATCH(find_map_loop)(op, operand, result);
}
MapLoop paired_loop(MapOp inner, MapOp outer, int side) {
  return HWY_DYNAMIC_DISPATCH(find_pair_loop)(inner, outer, side);
}
FoldLoop vector_fold_loop(ReduceOp op, Dtype dtype) {
  return HWY_DYNAMIC_DISPATCH(find_fold_loop)(op, dtype);
}
FoldLoop sum_of_squares_loop() { return HWY_DYNAMIC_DISPATCH(find_squares_loop)(); }
MapLoop rounding_loop(Dtype half) { return HWY_DYNAMIC_DISPATCH(find_rounding_loop)(half); }

}  // namespace ferrule::detail::cpu
#endif
