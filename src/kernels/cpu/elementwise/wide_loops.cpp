// Functions of float64 are within 4 ulp. Most are Highway's, which serve a part of the line; the C
// library takes the rest. The cheap ops that have no formula here are the plain loops, built for
// each target.
#include "kernels/cpu/elementwise/wide_loops.h"

#include <tuple>

#include "kernels/cpu/elementwise/granule_loops.h"
#include "kernels/cpu/simd/targets.h"

#define HWY_TARGET_INCLUDE "kernels/cpu/elementwise/wide_loops.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/elementwise/ops-inl.h"

#include <hwy/contrib/math/math-inl.h>

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

using enum MapOp;
using math::double_tag;
using math::Doubles;
using math::polynomial;

/// Chebyshev fits of erf(a) / a - 1 in a^2 below 1, and of erfc(a) exp(a^2) in 1 / (a + 2) up to 6.
HWY_INLINE Doubles error_function(Doubles x) {
  const Doubles a = math::at_most(hn::Abs(x), 6.0);
  const Doubles one = splat(1.0);
  const auto is_near = hn::Lt(a, one);
  const Doubles excess = polynomial(
      hn::MulSub(a, a, splat(0.5)), -0.03453126133013269, -0.2810721780454342, 0.07940998675593483,
      -0.018283884489152906, 0.003480274496665589, -0.0005611894221159957, 7.82964952550334e-05,
      -9.614808686837411e-06, 1.053644949301286e-06, -1.0420369437776738e-07, 9.387642467190585e-09,
      -7.798543168142326e-10, 5.957176147748911e-11);
  Doubles result = hn::MulAdd(a, excess, a);
  if (!hn::AllTrue(double_tag, is_near)) {
    const Doubles ratio = polynomial(
        hn::Sub(hn::Div(one, hn::Add(a, splat(2.0))), splat(0.234375)), 0.2296213198668404,
        1.5915997174746572, 3.6312651223838968, 4.977707342666835, 1.5005795236317447,
        -6.75857075267288, -5.195133943975629, 15.31941080762855, 9.519636730023985,
        -48.4740627645428, 5.370116570995229, 156.42139630933102, -190.85016088923578,
        -350.31766250693033, 1227.2565804191722, -81.37751943087576, -4191.549513976256);
    result = hn::IfThenElse(is_near, result,
                            hn::NegMulAdd(hn::Exp(double_tag, hn::Neg(hn::Mul(a, a))), ratio, one));
  }
  return hn::CopySignToAbs(result, x);
}

/// Chebyshev fits of erfinv(x) / x, in w = -log(1 - x^2) up to 6 and in its root up to 4.
HWY_INLINE Doubles inverse_error_function(Doubles x) {
  const Doubles one = splat(1.0);
  const Doubles w = hn::Neg(hn::Log(double_tag, hn::Mul(hn::Sub(one, x), hn::Add(one, x))));
  const auto is_near = hn::Lt(w, splat(6.0));
  Doubles ratio = polynomial(
      hn::Sub(w, splat(3.0)), 1.6235420064648298, 0.24163040416615827, -0.005738135221005968,
      -0.0008361817769093166, 0.00019506132441372799, -1.2716422638720585e-05,
      -1.7480020967030342e-06, 4.4998542545718333e-07, -2.368872626492295e-08,
      -5.4671789842189004e-09, 1.1107974232037305e-09, -3.1425551279949383e-11,
      -1.7328538731928835e-11, 2.6989652309090837e-12, 6.190781479406349e-15,
      -5.292972044721015e-14, 6.339002394406591e-15, 2.7405937576493665e-16, -1.62547328079684e-16,
      1.2874404438465058e-17, 2.0411289874716924e-18, -3.916147418354864e-19,
      -1.0208579184069643e-20, 4.3365108728076584e-21);
  if (!hn::AllTrue(double_tag, is_near))
    ratio = hn::IfThenElse(
        is_near, ratio,
        polynomial(hn::Sub(hn::Sqrt(w), splat(3.25)), 3.0838856104922208, 1.0052589676941657,
                   0.005370914553555188, -0.0037512085082555663, 0.002491442097940379,
                   -0.001688275534501321, 0.0009532893420951598, -0.00035503782697777434,
                   2.4031505618728117e-05, 6.8287216630741e-05, -4.732062577135856e-05,
                   1.2464590583704795e-05, 2.932335126132017e-06, -3.984541190025271e-06,
                   1.482247772451172e-06, -2.9457433655777357e-08, -2.465276677856548e-07,
                   1.3317554744122385e-07, -2.002437693398137e-08, -1.588277574445994e-08,
                   7.356535213592584e-09));
  return hn::Mul(x, ratio);
}

/// A formula, and the bounds between which it holds.
struct Partial {
  Doubles value;
  double low;
  double high;
};

template <MapOp op>
HWY_INLINE auto partial_formula([[maybe_unused]] Doubles x) {
  [[maybe_unused]] constexpr double huge = 0x1p500;
  [[maybe_unused]] const Doubles one = splat(1.0);
  [[maybe_unused]] const auto tag = double_tag;
  if constexpr (op == Exp) return Partial{hn::Exp(tag, x), -700, 700};
  if constexpr (op == Expm1) return Partial{hn::Expm1(tag, x), -700, 700};
  if constexpr (op == Log) return Partial{hn::Log(tag, x), 0x1p-1000, 0x1p1000};
  if constexpr (op == Log1p) return Partial{hn::Log1p(tag, x), -1, huge};
  if constexpr (op == Sin) return Partial{hn::Sin(tag, x), -39000, 39000};
  if constexpr (op == Cos) return Partial{hn::Cos(tag, x), -39000, 39000};
  if constexpr (op == Tan) return Partial{hn::Div(hn::Sin(tag, x), hn::Cos(tag, x)), -39000, 39000};
  if constexpr (op == Sinh) return Partial{hn::Sinh(tag, x), -700, 700};
  if constexpr (op == Tanh) return Partial{hn::Tanh(tag, x), -300, 300};
  if constexpr (op == Arcsin) return Partial{hn::Asin(tag, x), -1, 1};
  if constexpr (op == Arccos) return Partial{hn::Acos(tag, x), -1, 1};
  if constexpr (op == Arctan) return Partial{hn::Atan(tag, x), -huge, huge};
  if constexpr (op == Arcsinh) return Partial{hn::Asinh(tag, x), -huge, huge};
  if constexpr (op == Arccosh) return Partial{hn::Acosh(tag, x), 1, huge};
  if constexpr (op == Arctanh) return Partial{hn::Atanh(tag, x), -1, 1};
  if constexpr (op == Erf) return Partial{error_function(x), -huge, huge};
  if constexpr (op == Erfinv) return Partial{inverse_error_function(x), 1e-7 - 1, 1 - 1e-7};
  if constexpr (op == Cosh) {
    const Doubles grown = hn::Exp(tag, hn::Abs(x));
    return Partial{hn::Mul(hn::Add(grown, hn::Div(one, grown)), splat(0.5)), -700, 700};
  }
  if constexpr (op == Sigmoid) {
    const Doubles small = hn::Exp(tag, hn::Neg(hn::Abs(x)));
    return Partial{hn::Div(hn::IfThenElse(hn::Lt(x, splat(0.0)), small, one), hn::Add(one, small)),
                   -700, 700};
  }
}

template <MapOp op>
HWY_INLINE auto formula([[maybe_unused]] Doubles x) {
  if constexpr (op == Abs) return hn::Abs(x);
  if constexpr (op == Negative) return hn::Neg(x);
  if constexpr (op == Sqrt) return hn::Sqrt(x);
  if constexpr (op == Floor) return hn::Floor(x);
  if constexpr (op == Ceil) return hn::Ceil(x);
  if constexpr (op == Round) return hn::Round(x);
  if constexpr (!std::is_void_v<decltype(partial_formula<op>(x))>) {
    const Partial partial = partial_formula<op>(x);
    // The odd functions keep the sign of a zero.
    const Doubles zero = splat(0.0);
    const Doubles value =
        hn::IfThenElse(hn::And(hn::Eq(x, zero), hn::Eq(partial.value, zero)), x, partial.value);
    return math::or_on_elements<op>(
        hn::And(hn::Gt(x, splat(partial.low)), hn::Lt(x, splat(partial.high))), value, x);
  }
}

template <MapOp op>
HWY_INLINE auto formula([[maybe_unused]] Doubles a, [[maybe_unused]] Doubles b) {
  if constexpr (op == Add) return hn::Add(a, b);
  if constexpr (op == Subtract) return hn::Sub(a, b);
  if constexpr (op == Multiply) return hn::Mul(a, b);
  if constexpr (op == Divide) return hn::Div(a, b);
  if constexpr (op == Maximum || op == Minimum) return on_vectors<op>(a, b);
  if constexpr (op == Equal) return hn::Eq(a, b);
  if constexpr (op == Less) return hn::Lt(a, b);
  if constexpr (op == LessEqual) return hn::Le(a, b);
  if constexpr (op == Remainder || op == FloorDivide) return math::divide_whole<op>(a, b);
  if constexpr (op == Arctan2) {
    const Doubles slope = hn::Div(a, b);
    const Doubles half_turn = hn::IfThenElseZero(hn::Lt(b, splat(0.0)), splat(std::numbers::pi));
    const Doubles angle = hn::Abs(hn::Sub(half_turn, hn::Atan(double_tag, hn::Abs(slope))));
    return math::or_on_elements<op>(hn::Lt(hn::Abs(slope), splat(0x1p500)),
                                    hn::CopySignToAbs(angle, a), a, b);
  }
}

/// The real and the imaginary part of a number are neighbouring lanes.
HWY_INLINE Floats multiply_complex(Floats a, Floats b) {
  const Floats across = hn::Mul(hn::DupOdd(a), hn::Reverse2(float_tag, b));
  return hn::Add(hn::Mul(hn::DupEven(a), b), hn::OddEven(across, hn::Neg(across)));
}

// For as many elements as there are doubles.
constexpr hn::Rebind<std::int32_t, Tag<double>> narrow_tag;
constexpr hn::Rebind<std::uint8_t, Tag<double>> byte_tag;

/// Of elements of `Bytes`, as lanes of T.
template <typename T, int Bytes = 8>
HWY_INLINE Vector<T> load_at(Source source, std::int64_t index) {
  return load(reinterpret_cast<const T*>(source.data + index * source.stride * Bytes));
}

template <MapOp op>
void formula_loop(std::byte* out, const Source* sources, std::int64_t count) {
  const Source first = sources[0];
  const Source last = sources[row_of(op).arity - 1];
  for (std::int64_t i = 0; i < count; i += lanes<double>) {
    if constexpr (row_of(op).arity == 1) {
      store(formula<op>(load_at<double>(first, i)), reinterpret_cast<double*>(out) + i);
    } else if constexpr (row_of(op).dtype_rule == DtypeRule::Compare) {
      const Doubles ones = hn::IfThenElseZero(
          formula<op>(load_at<double>(first, i), load_at<double>(last, i)), splat(1.0));
      hn::StoreU(hn::DemoteTo(byte_tag, hn::DemoteTo(narrow_tag, ones)), byte_tag,
                 reinterpret_cast<std::uint8_t*>(out) + i);
    } else {
      store(formula<op>(load_at<double>(first, i), load_at<double>(last, i)),
            reinterpret_cast<double*>(out) + i);
    }
  }
}

/// It moves bits, so it serves every dtype here.
void select_loop(std::byte* out, const Source* sources, std::int64_t count) {
  const auto [conditions, if_true, if_false] = std::tuple(sources[0], sources[1], sources[2]);
  for (std::int64_t i = 0; i < count; i += lanes<double>) {
    const auto bytes = hn::LoadU(
        byte_tag, reinterpret_cast<const std::uint8_t*>(conditions.data) + i * conditions.stride);
    const auto is_false =
        hn::Eq(hn::PromoteTo(double_tag, hn::PromoteTo(narrow_tag, bytes)), splat(0.0));
    store(hn::IfThenElse(is_false, load_at<double>(if_false, i), load_at<double>(if_true, i)),
          reinterpret_cast<double*>(out) + i);
  }
}

/// In doubles no square overflows or underflows. Infinities, NaN and divisions by zero go by the
/// standard library's rules.
void complex_divide_loop(std::byte* out, const Source* sources, std::int64_t count) {
  for (std::int64_t i = 0; i < count; i += lanes<double>) {
    const auto parts_of = [&](Source source) FERRULE_INLINE_LAMBDA HWY_ATTR {
      const Floats z = load_at<float>(source, i);
      return std::pair(math::lower_doubles(hn::ConcatEven(float_tag, z, z)),
                       math::lower_doubles(hn::ConcatOdd(float_tag, z, z)));
    };
    const auto [a, b] = parts_of(sources[0]);
    const auto [c, d] = parts_of(sources[1]);
    const Doubles size = hn::Add(hn::Mul(c, c), hn::Mul(d, d));
    const Doubles x = hn::Div(hn::Add(hn::Mul(a, c), hn::Mul(b, d)), size);
    const Doubles y = hn::Div(hn::Sub(hn::Mul(b, c), hn::Mul(a, d)), size);
    std::array<std::complex<float>, lanes<double>> results;
    hn::StoreInterleaved2(hn::DemoteTo(math::half_of_floats, x),
                          hn::DemoteTo(math::half_of_floats, y), math::half_of_floats,
                          reinterpret_cast<float*>(results.data()));
    if (!hn::AllFalse(double_tag, hn::And(hn::IsNaN(x), hn::IsNaN(y)))) {
      const Granule<std::complex<float>> first(sources[0], i);
      const Granule<std::complex<float>> second(sources[1], i);
      for (int lane = 0; lane < lanes<double>; ++lane) {
        if (std::isnan(results[lane].real()) && std::isnan(results[lane].imag()))
          results[lane] = first[lane] / second[lane];
      }
    }
    std::memcpy(out + i * sizeof(results[0]), results.data(), sizeof(results));
  }
}

void widen_to_complex_loop(std::byte* out, const Source* sources, std::int64_t count) {
  for (std::int64_t i = 0; i < count; i += lanes<float>) {
    hn::StoreInterleaved2(load_at<float, 4>(sources[0], i), splat(0.0F), float_tag,
                          reinterpret_cast<float*>(out) + 2 * i);
  }
}

/// A Cast here takes the real part.
template <MapOp op>
void complex_loop(std::byte* out, const Source* sources, std::int64_t count) {
  constexpr std::int64_t half = lanes<double>;
  const Source first = sources[0];
  const Source last = sources[row_of(op).arity - 1];
  auto* const to = reinterpret_cast<float*>(out);
  for (std::int64_t i = 0; i < count; i += 2 * half) {
    if constexpr (op == MakeComplex) {
      hn::StoreInterleaved2(load_at<float, 4>(first, i), load_at<float, 4>(last, i), float_tag,
                            to + 2 * i);
    } else if constexpr (op == Cast || op == Imag) {
      const Floats low = load_at<float>(first, i);
      const Floats high = load_at<float>(first, i + half);
      store(op == Cast ? hn::ConcatEven(float_tag, high, low) : hn::ConcatOdd(float_tag, high, low),
            to + i);
    } else {
      for (const std::int64_t at : {i, i + half}) {
        const Floats a = load_at<float>(first, at);
        const Floats b = load_at<float>(last, at);
        store(op == Add        ? hn::Add(a, b)
              : op == Negative ? hn::Neg(a)
              : op == Subtract ? hn::Sub(a, b)
                               : multiply_complex(a, b),
              to + 2 * at);
      }
    }
  }
}

template <MapLoop Loop>
[[gnu::flatten]] void for_target(std::byte* out, const Source* sources, std::int64_t count) {
  Loop(out, sources, count);
}

template <MapOp op>
constexpr bool has_wide_formula() {
  if constexpr (row_of(op).arity == 1) return !std::is_void_v<decltype(formula<op>(Doubles()))>;
  return !std::is_void_v<decltype(formula<op>(Doubles(), Doubles()))>;
}

template <MapOp op, typename T>
constexpr MapLoop loop_of() {
  constexpr bool is_wanted =
      op != Cast && op != MakeComplex && row_of(op).arity < 3 && accepts(op, dtype_of<T>());
  if constexpr (is_wanted && std::is_same_v<T, double> && has_wide_formula<op>()) {
    return &formula_loop<op>;
  } else if constexpr (is_wanted && cost_of(op) <= cost_of(Divide)) {
    return &for_target<plain_loop<op, decltype(shared_type<op, T>())>>;
  }
  return nullptr;
}

/// The cast between T and one of `Others`, in either direction.
template <typename T, typename... Others>
MapLoop cast_among(Dtype from, Dtype to) {
  MapLoop found = nullptr;
  if (from == dtype_of<T>())
    ((found = to == dtype_of<Others>() ? &for_target<cast_loop<Others, T>> : found), ...);
  if (to == dtype_of<T>())
    ((found = from == dtype_of<Others>() ? &for_target<cast_loop<T, Others>> : found), ...);
  return found;
}

}  // namespace

MapLoop wide_map_loop(MapOp op, Dtype operand, Dtype result) {
  if (op == Select) return size_of(operand) == 8 ? &select_loop : nullptr;
  if (op == MakeComplex) return &complex_loop<MakeComplex>;
  if (operand == Dtype::Complex64) {
    if (op == Cast) return result == Dtype::Float32 ? &complex_loop<Cast> : nullptr;
    return op == Imag       ? &complex_loop<Imag>
           : op == Negative ? &complex_loop<Negative>
           : op == Divide   ? &complex_divide_loop
           : op == Add      ? &complex_loop<Add>
           : op == Subtract ? &complex_loop<Subtract>
           : op == Multiply ? &complex_loop<Multiply>
                            : nullptr;
  }
  if (op == Cast && operand == Dtype::Float32 && result == Dtype::Complex64)
    return &widen_to_complex_loop;
  if (op == Cast) {
    const MapLoop loop = cast_among<double, float, std::int32_t, std::uint32_t>(operand, result);
    return loop != nullptr ? loop : cast_among<std::uint64_t, std::uint32_t>(operand, result);
  }
  return visit_op(op, [&]<MapOp each>() HWY_ATTR {
    if (operand == Dtype::Float64) return loop_of<each, double>();
    if (operand == Dtype::Int64) return loop_of<each, std::int64_t>();
    return operand == Dtype::UInt64 ? loop_of<each, std::uint64_t>() : nullptr;
  });
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_DISPATCH(wide_map_loop);
#endif
