// Vectors that record the instructions which a formula asks of them.
//
// Note [Traced formulas]
// An op's vector formula is written once, as a template in ops-inl.h or math-inl.h. It calls
// Highway's functions by their bare names, and makes constants with `like`. On Highway's vectors it
// is a loop's body. On a Traced one, argument-dependent lookup finds the functions here instead,
// and each appends a term for the assembler. So both give the same bits.
#pragma once

#include <bit>

#include "kernels/cpu/elementwise/assembly/formula.h"

namespace ferrule::detail::cpu::tracing {

struct Trace {
  std::vector<Term> terms;
  bool can_scale;
};

/// A lane of bool is a mask.
template <typename T>
struct Traced {
  Trace* trace;
  int term;

  template <typename Other>
  [[nodiscard]] Traced<Other> as() const {
    return {trace, term};
  }
  /// The result of an operation on this and up to two more.
  template <typename Result = T>
  Traced<Result> then(Operation operation, int b = -1, int c = -1,
                      std::uint32_t immediate = 0) const {
    trace->terms.push_back({operation, {term, b, c}, immediate});
    return {trace, static_cast<int>(trace->terms.size()) - 1};
  }
};
using Mask = Traced<bool>;
using Reals = Traced<float>;

template <typename Other, typename T>
Traced<T> like(Traced<Other> other, T value) {
  return Traced<T>{other.trace, -1}.then(Operation::Constant, -1, -1,
                                         std::bit_cast<std::uint32_t>(value));
}
inline Reals as_floats(Traced<std::uint32_t> a) { return a.as<float>(); }
inline Traced<std::uint32_t> as_words(Reals a) { return a.as<std::uint32_t>(); }

// NOLINTBEGIN(readability-identifier-naming, bugprone-branch-clone): Highway's names, by rows.
#define FERRULE_TRACE(name, on_floats, on_words)                                                  \
  template <typename T>                                                                           \
  Traced<T> name(Traced<T> a, Traced<T> b) {                                                      \
    return a.then(std::is_same_v<T, float> ? Operation::on_floats : Operation::on_words, b.term); \
  }
FERRULE_TRACE(operator+, Add, AddWords)
FERRULE_TRACE(operator-, Subtract, SubtractWords)
FERRULE_TRACE(operator*, Multiply, MultiplyWords)
FERRULE_TRACE(Min, Min, MinWords)
FERRULE_TRACE(Max, Max, MaxWords)
FERRULE_TRACE(And, And, And)
FERRULE_TRACE(Or, Or, Or)
FERRULE_TRACE(Xor, Xor, Xor)
#undef FERRULE_TRACE

inline Reals operator/(Reals a, Reals b) { return a.then(Operation::Divide, b.term); }
inline Reals Sqrt(Reals a) { return a.then(Operation::Sqrt); }
inline Reals MulAdd(Reals a, Reals b, Reals c) { return a.then(Operation::MulAdd, b.term, c.term); }
inline Reals NegMulAdd(Reals a, Reals b, Reals c) {
  return a.then(Operation::NegMulAdd, b.term, c.term);
}
inline Reals rounded(Rounding how, Reals a) {
  return a.then(Operation::Round, -1, -1, static_cast<std::uint32_t>(how));
}
inline Reals Round(Reals a) { return rounded(Rounding::Nearest, a); }
inline Reals Floor(Reals a) { return rounded(Rounding::Down, a); }
inline Reals Ceil(Reals a) { return rounded(Rounding::Up, a); }
inline Reals Neg(Reals a) { return Xor(a, like(a, -0.0F)); }
inline Reals Abs(Reals a) { return like(a, -0.0F).then(Operation::AndNot, a.term); }
inline Reals CopySignToAbs(Reals size, Reals a) { return Or(size, And(a, like(a, -0.0F))); }
inline Traced<int> Neg(Traced<int> a) { return like(a, 0) - a; }
inline Traced<int> Abs(Traced<int> a) { return Max(a, Neg(a)); }

template <int Bits>
Traced<std::uint32_t> ShiftLeft(Traced<std::uint32_t> a) {
  return a.then(Operation::ShiftLeft, -1, -1, Bits);
}
template <int Bits>
Traced<std::uint32_t> ShiftRight(Traced<std::uint32_t> a) {
  return a.then(Operation::ShiftRight, -1, -1, Bits);
}

inline Mask compare(Relation relation, Reals a, Reals b) {
  return a.then<bool>(Operation::Compare, b.term, -1, static_cast<std::uint32_t>(relation));
}
inline Mask Eq(Reals a, Reals b) { return compare(Relation::Equal, a, b); }
inline Mask Le(Reals a, Reals b) { return compare(Relation::LessEqual, a, b); }
inline Mask Gt(Reals a, Reals b) { return compare(Relation::Less, b, a); }
inline Mask IsNaN(Reals a) { return compare(Relation::Unordered, a, a); }
inline Mask Eq(Traced<int> a, Traced<int> b) { return a.then<bool>(Operation::EqualWords, b.term); }
inline Mask Gt(Traced<int> a, Traced<int> b) {
  return a.then<bool>(Operation::GreaterWords, b.term);
}
template <typename T>
Mask Lt(Traced<T> a, Traced<T> b) {
  return Gt(b, a);
}
inline Mask Not(Mask a) { return a.then(Operation::Xor, like(a, ~0U).term); }
inline Reals IfThenElse(Mask mask, Reals a, Reals b) {
  return mask.then<float>(Operation::Choose, a.term, b.term);
}
inline Reals IfThenZeroElse(Mask mask, Reals a) {
  return mask.then<float>(Operation::AndNot, a.term);
}
// NOLINTEND(readability-identifier-naming, bugprone-branch-clone)

}  // namespace ferrule::detail::cpu::tracing
