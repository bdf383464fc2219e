// The Scalar and Map instructions of a program, on vectors. map_source.h writes the calls.
#pragma once

#include "ferrule/gpu/ops.h"
#include "ferrule/gpu/vector.h"

namespace ferrule::shader {

template <typename T, int Lanes>
FERRULE_FUNCTION Vector<T, Lanes> scalar(uint64 bits) {
  if constexpr (is_half<T>) {
    return repeat<Lanes>(T{uint16(bits)});
  } else if constexpr (is_integer<T> || is_bool<T>) {
    return repeat<Lanes>(T(bits));
  } else {
    return repeat<Lanes>(bit_cast<T>(Word<T>(bits)));
  }
}

template <typename Op, typename T, int Lanes>
FERRULE_FUNCTION Vector<T, Lanes> map_pairs(Vector<T, Lanes> a, Vector<T, Lanes> b) {
#pragma unroll
  for (int i = 0; i < (Lanes + 1) / 2; ++i) {
    const uint32 right = is_same<Op, op::Subtract> ? b.pairs[i] ^ 0x80008000 : b.pairs[i];
    a.pairs[i] = is_same<Op, op::Multiply> ? Pair<T>::multiply(a.pairs[i], right)
                                           : Pair<T>::add(a.pairs[i], right);
  }
  return a;
}

template <typename T, int Lanes>
FERRULE_FUNCTION Vector<T, Lanes> select_pairs(Vector<bool, Lanes> condition, Vector<T, Lanes> a,
                                               Vector<T, Lanes> b) {
#pragma unroll
  for (int i = 0; i < Lanes; i += 2) {
    const uint32 low = condition.lanes[i] ? a.pairs[i / 2] : b.pairs[i / 2];
    const uint32 high = condition.lanes[(i + 1) % Lanes] ? a.pairs[i / 2] : b.pairs[i / 2];
    a.pairs[i / 2] = (low & 0xffff) | (high & 0xffff0000);
  }
  return a;
}

template <typename Op, typename Result, int Lanes, typename... Operands>
FERRULE_FUNCTION Vector<Result, Lanes> map(Operands... operands) {
  if constexpr (is_half<Result> &&
                (is_same<Op, op::Add> || is_same<Op, op::Subtract> || is_same<Op, op::Multiply>)) {
    return map_pairs<Op>(operands...);
  } else if constexpr (is_half<Result> && is_same<Op, op::Select>) {
    return select_pairs(operands...);
  } else {
    Vector<Wide<Result>, Lanes> result;
#pragma unroll
    for (int i = 0; i < Lanes; ++i) result.lanes[i] = Op::apply(operands.wide(i)...);
    return narrow<Result>(result);
  }
}

}  // namespace ferrule::shader
