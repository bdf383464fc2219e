#include "transforms/stencil_sums.h"

#include <cmath>
#include <set>

#include "ferrule/ops.h"
#include "graph/node.h"
#include "graph/pieces.h"

namespace ferrule::detail {
namespace {

constexpr std::size_t most_terms = 9;
constexpr std::int64_t fewest_elements = 1 << 16;

bool is_stencil(std::span<const std::pair<Array, Window>> terms, const Shape& shape) {
  const std::int64_t size = element_count(shape);
  if (terms.size() < 2 || terms.size() > most_terms || size < fewest_elements) return false;
  std::size_t cells = 1;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    std::set<std::int64_t> cuts{0, shape[axis]};
    for (const auto& [term, window] : terms) {
      if (window.steps[axis] != 1 || 4 * term.size() < 3 * size || term.shape() != window.shape)
        return false;
      cuts.insert({window.starts[axis], window.starts[axis] + window.shape[axis]});
    }
    cells *= cuts.size() - 1;
  }
  return cells <= most_cells;
}

bool is_finite_constant(const Array& a) {
  const std::optional<Scalar> value = constant_value(a);
  return value && is_floating(a.dtype()) && std::isfinite(value->as<double>());
}

/// A weight goes outside the padding, as a piece must be in memory, and so one array serves for
/// all.
Array padded(const Array& term, const std::vector<PadWidth>& widths) {
  const Node& node = *term.node();
  if (term.is_evaluated()) return pad(term, widths);
  if (node.is_map(MapOp::Negative)) return -padded(node.inputs[0], widths);
  for (int i = 0; i < 2 && node.is_map(MapOp::Multiply); ++i) {
    const Array& weight = node.inputs[i];
    if (weight.size() == 1 && is_finite_constant(weight) &&
        node.inputs[1 - i].shape() == term.shape())
      return pad(node.inputs[1 - i], widths) * weight;
  }
  return pad(term, widths);
}

}  // namespace

std::optional<Array> sum_of_stencil(std::span<const std::pair<Array, Window>> terms,
                                    const Shape& shape) {
  if (!is_stencil(terms, shape)) return std::nullopt;
  std::optional<Array> sum;
  for (const auto& [term, window] : terms) {
    std::vector<PadWidth> widths;
    widths.reserve(shape.size());
    for (std::size_t axis = 0; axis < shape.size(); ++axis)
      widths.emplace_back(window.starts[axis],
                          shape[axis] - window.starts[axis] - window.shape[axis]);
    const Array whole = padded(term, widths);
    sum = sum ? *sum + whole : whole;
  }
  return sum;
}

}  // namespace ferrule::detail
