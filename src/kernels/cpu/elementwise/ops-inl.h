// Each element-wise op on vectors.
#if defined(FERRULE_CPU_VECTOR_OPS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_VECTOR_OPS_INL_H
#undef FERRULE_CPU_VECTOR_OPS_INL_H
#else
#define FERRULE_CPU_VECTOR_OPS_INL_H
#endif

#include "base/map_ops.h"
#include "kernels/cpu/simd/wide_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {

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

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
