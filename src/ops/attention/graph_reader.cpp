#include "ops/attention/graph_reader.h"

#include <cmath>

#include "graph/nodes.h"

namespace ferrule::detail {

std::optional<double> GraphReader::number_of(const Array& a, int depth) const {
  if (a.dtype() == Dtype::Complex64) return {};
  if (const std::optional<Scalar> value = constant_value(a)) return value->as<double>();
  const Kind kind = kind_of(a);
  if (depth == 0 || (kind != Kind::Map && kind != Kind::Broadcast && kind != Kind::Reshape))
    return {};
  const std::optional<double> x = number_of(input_of(a), depth - 1);
  if (!x || kind != Kind::Map) return x;
  const std::optional<double> y =
      a.node()->inputs.size() == 2 ? number_of(input_of(a, 1), depth - 1) : x;
  if (!y || !is_floating(a.dtype())) return {};
  const auto rounded = [&](double exact) { return Scalar(exact).cast(a.dtype()).as<double>(); };
  switch (a.node()->as<MapAttributes>().op) {
    case MapOp::Cast: return rounded(*x);
    case MapOp::Negative: return -*x;
    case MapOp::Sqrt: return rounded(std::sqrt(*x));
    case MapOp::Rsqrt: return rounded(1 / std::sqrt(*x));
    case MapOp::Multiply: return rounded(*x * *y);
    case MapOp::Divide: return rounded(*x / *y);
    default: return {};
  }
}

}  // namespace ferrule::detail
