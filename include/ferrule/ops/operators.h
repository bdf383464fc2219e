// C++ operators on arrays. One side may be a number, which is weak: see ArrayOrScalar.
#pragma once

#include <concepts>

#include "ferrule/ops/elementwise.h"

namespace ferrule {

template <typename A, typename B>
concept ArrayOperands = (std::same_as<A, Array> && std::convertible_to<B, ArrayOrScalar>) ||
                        (std::same_as<B, Array> && std::convertible_to<A, ArrayOrScalar>);

inline Array operator-(const Array& a) { return negative(a); }
inline Array operator~(const Array& a) { return bitwise_invert(a); }
inline Array operator!(const Array& a) { return logical_not(a); }

template <typename A, ArrayOperands<A> B>
Array operator+(const A& a, const B& b) {
  return add(a, b);
}
template <typename A, ArrayOperands<A> B>
Array operator-(const A& a, const B& b) {
  return subtract(a, b);
}
template <typename A, ArrayOperands<A> B>
Array operator*(const A& a, const B& b) {
  return multiply(a, b);
}
template <typename A, ArrayOperands<A> B>
Array operator/(const A& a, const B& b) {
  return divide(a, b);
}
template <typename A, ArrayOperands<A> B>
Array operator%(const A& a, const B& b) {
  return remainder(a, b);
}
template <typename A, ArrayOperands<A> B>
Array operator==(const A& a, const B& b) {
  return equal(a, b);
}
template <typename A, ArrayOperands<A> B>
Array operator!=(const A& a, const B& b) {
  return not_equal(a, b);
}
template <typename A, ArrayOperands<A> B>
Array operator<(const A& a, const B& b) {
  return less(a, b);
}
template <typename A, ArrayOperands<A> B>
Array operator<=(const A& a, const B& b) {
  return less_equal(a, b);
}
template <typename A, ArrayOperands<A> B>
Array operator>(const A& a, const B& b) {
  return greater(a, b);
}
template <typename A, ArrayOperands<A> B>
Array operator>=(const A& a, const B& b) {
  return greater_equal(a, b);
}
template <typename A, ArrayOperands<A> B>
Array operator&&(const A& a, const B& b) {
  return logical_and(a, b);
}
template <typename A, ArrayOperands<A> B>
Array operator||(const A& a, const B& b) {
  return logical_or(a, b);
}
template <typename A, ArrayOperands<A> B>
Array operator&(const A& a, const B& b) {
  return bitwise_and(a, b);
}
template <typename A, ArrayOperands<A> B>
Array operator|(const A& a, const B& b) {
  return bitwise_or(a, b);
}
template <typename A, ArrayOperands<A> B>
Array operator^(const A& a, const B& b) {
  return bitwise_xor(a, b);
}
template <typename A, ArrayOperands<A> B>
Array operator<<(const A& a, const B& b) {
  return left_shift(a, b);
}
template <typename A, ArrayOperands<A> B>
Array operator>>(const A& a, const B& b) {
  return right_shift(a, b);
}

// These point the handle at a new value, whose shape and dtype may differ.
inline Array& operator+=(Array& a, ArrayOrScalar b) { return a = add(a, b); }
inline Array& operator-=(Array& a, ArrayOrScalar b) { return a = subtract(a, b); }
inline Array& operator*=(Array& a, ArrayOrScalar b) { return a = multiply(a, b); }
inline Array& operator/=(Array& a, ArrayOrScalar b) { return a = divide(a, b); }

}  // namespace ferrule
