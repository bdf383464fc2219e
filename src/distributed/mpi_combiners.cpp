#include "distributed/mpi_combiners.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace ferrule::detail {
namespace {

template <typename T, ReduceOp Op>
void combine(void* in, void* in_out, int* count, void* /*type*/) {
  const auto one = [](T a, T b) {
    if constexpr (Op == ReduceOp::Sum) return static_cast<T>(a + b);
    return Op == ReduceOp::Max ? std::max(a, b) : std::min(a, b);
  };
  const auto* from = static_cast<const T*>(in);
  auto* to = static_cast<T*>(in_out);
  // The compiler makes vector code of a loop of fixed length over arrays that cannot overlap.
  constexpr int lanes = 32;
  int left = *count;
  for (; left >= lanes; left -= lanes, from += lanes, to += lanes) {
    std::array<T, lanes> results;
    for (int i = 0; i < lanes; ++i) results[i] = one(from[i], to[i]);
    std::memcpy(to, results.data(), sizeof(results));
  }
  for (int i = 0; i < left; ++i) to[i] = one(from[i], to[i]);
}

}  // namespace

MpiApi::Combine* combiner_for(Dtype dtype, ReduceOp op) {
  return visit_dtype(dtype, [&](auto type) -> MpiApi::Combine* {
    using T = typename decltype(type)::type;
    if constexpr (std::is_integral_v<T>) {
      if (op == ReduceOp::Max) return combine<T, ReduceOp::Max>;
      if (op == ReduceOp::Min) return combine<T, ReduceOp::Min>;
    }
    if constexpr (sizeof(T) <= 2) return combine<T, ReduceOp::Sum>;
    return nullptr;
  });
}

}  // namespace ferrule::detail
