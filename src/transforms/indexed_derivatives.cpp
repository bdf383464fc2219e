// The derivatives of Gather and Scatter. An index that is out of range gets no gradient, and one
// that raises does so in the derivatives too.
#include <algorithm>

#include "ferrule/ops.h"
#include "ops/checks.h"
#include "ops/indexing/gathers.h"
#include "transforms/derivatives.h"

namespace ferrule::detail {
namespace {

/// The places of a Gather or Scatter, for use on other arrays.
class Places {
 public:
  explicit Places(const Site& site)
      : table_(site.inputs[0].shape()), indexing_(indexing_of(site.op, site.inputs)) {}

  /// The transpose of writing: zeros where a write is skipped.
  [[nodiscard]] Array read_written(const Array& table) const {
    Array items = make_gather(table, indexing_, default_device());
    if (indexing_.out_of_bounds == OutOfBounds::Raise) return items;
    return where(are_in_range(table_, indexing_), items, false);
  }

  [[nodiscard]] Array combine(const Array& table, ReduceOp op, const Array& updates) const {
    return make_scatter(table, updates, indexing_, default_device(), op);
  }

  [[nodiscard]] Array cleared(const Array& table) const {
    return make_scatter(table, zeros({}, table.dtype()), indexing_, default_device());
  }

  /// Whether each item is the one that stays where several are written to one place.
  [[nodiscard]] Array survivors() const {
    const auto is_single = [](const Array& index) { return index.size() == 1; };
    if (std::all_of(indexing_.indices.begin(), indexing_.indices.end(), is_single))
      return Array(true);
    const std::int64_t count = element_count(indexing_.shape);
    const Array numbers = reshape(arange(count, index_dtype(count)), indexing_.shape);
    return numbers == read_written(make_scatter(zeros(table_, numbers.dtype()), numbers, indexing_,
                                                default_device()));
  }

  /// The transpose of reading.
  [[nodiscard]] Array sum_of_reads(const Array& items) const {
    const OutOfBounds mode = indexing_.out_of_bounds;
    const bool is_one_hot = mode != OutOfBounds::Raise && reads_one_of_each_row();
    Arrays indices;
    for (const Array& given : indexing_.indices) {
      const std::int64_t size = table_[indexing_.indexed_axes[indices.size()]];
      const Array index =
          astype(given, given.dtype() == Dtype::Int32 ? index_dtype(size) : Dtype::Int64);
      const auto wrapped = [&] { return where(index < 0, index + size, index); };
      indices.push_back(mode == OutOfBounds::Ignore ? clip(wrapped(), 0, size - 1)
                        : is_one_hot                ? wrapped()
                                                    : given);
    }
    if (is_one_hot) {
      // This fuses with what it is added to, as in the gradient of a cross entropy.
      const int axis = indexing_.indexed_axes[0];
      Shape along(table_.size() - axis, 1);
      along[0] = table_[axis];
      return where(reshape(arange(along[0], indices[0].dtype()), along) == indices[0], items, 0);
    }
    Indexing indexing = indexing_;
    indexing.indices = indices;
    if (mode == OutOfBounds::Fill) indexing.out_of_bounds = OutOfBounds::Ignore;
    const Dtype working = working_dtype(items.dtype());
    return astype(make_scatter(zeros(table_, working), astype(items, working), indexing,
                               default_device(), ReduceOp::Sum),
                  items.dtype());
  }

 private:
  [[nodiscard]] bool reads_one_of_each_row() const {
    if (indexing_.indices.size() != 1 || indexing_.shape.size() != table_.size()) return false;
    for (int axis = 0; axis < static_cast<int>(table_.size()); ++axis) {
      const bool is_indexed = axis == indexing_.indexed_axes[0];
      if (indexing_.shape[axis] != (is_indexed ? 1 : table_[axis]) ||
          indexing_.walked_axes[axis] != (is_indexed ? -1 : axis))
        return false;
    }
    return true;
  }

  const Shape& table_;
  Indexing indexing_;
};

/// Ties share equally.
Array jvp_extreme(const Site& site, const Places& places, const Array& t, const Array& u) {
  const Array stays = site.inputs[0] == site.output;
  const Array wins = site.inputs[1] == places.read_written(site.output);
  const Array count =
      places.combine(astype(stays, t.dtype()), ReduceOp::Sum, astype(wins, t.dtype()));
  return places.combine(where(stays, t, 0), ReduceOp::Sum, where(wins, u, 0)) / maximum(count, 1);
}

/// With one zero among the factors only that one has a slope, and with more, none has. The terms
/// that are 0 here give the second derivatives.
Array jvp_product(const Site& site, const Places& places, const Array& t, const Array& u) {
  const Array& x = site.inputs[0];
  const Array& y = site.inputs[1];
  const Array safe_x = where(x == 0, 1, x);
  const Array safe_y = where(y == 0, 1, y);
  const Array zero_count =
      places.combine(astype(x == 0, Dtype::Int32), ReduceOp::Sum, astype(y == 0, Dtype::Int32));
  const Array rates =
      places.combine(where(x == 0, 0, t) / safe_x, ReduceOp::Sum, where(y == 0, 0, u) / safe_y);
  const auto sum_at_zeros = [&](const Array& of_x, const Array& of_y) {
    return places.combine(where(x == 0, of_x, 0), ReduceOp::Sum, where(y == 0, of_y, 0));
  };
  const Array at_zero = sum_at_zeros(t, u);
  const Array zeros = sum_at_zeros(x, y);
  const Array at_two = at_zero * zeros - sum_at_zeros(t * x, u * y);
  return places.combine(safe_x, ReduceOp::Product, safe_y) *
         where(zero_count == 0, rates,
               where(zero_count == 1, at_zero + zeros * rates, where(zero_count == 2, at_two, 0)));
}

bool is_linear(const Op& op) {
  const ScatterOp code = op.as<ScatterAttributes>().op;
  return code == ScatterOp::Sum || code >= ScatterOp::Overwrite;
}

}  // namespace

Tangent jvp_indexed(const Site& site, const Tangents& tangents) {
  if (site.op.kind == Kind::Gather) return jvp_linear(site, tangents, 1);
  if (is_linear(site.op)) return jvp_linear(site, tangents, 2);
  const auto rule =
      site.op.as<ScatterAttributes>().op == ScatterOp::Product ? jvp_product : jvp_extreme;
  return rule(site, Places(site), tangents[0].value_or(zeros_like(site.inputs[0])),
              tangents[1].value_or(zeros_like(site.inputs[1])));
}

Tangents vjp_indexed(const Site& site, const Wanted& wanted, const Array& cotangent) {
  const Places places(site);
  Tangents results(wanted.size());
  if (site.op.kind == Kind::Gather) {
    results[0] = places.sum_of_reads(cotangent);
    return results;
  }
  if (!is_linear(site.op)) return vjp_by_transposing(site, wanted, cotangent);
  const bool adds = site.op.as<ScatterAttributes>().op == ScatterOp::Sum;
  if (wanted[0]) results[0] = adds ? cotangent : places.cleared(cotangent);
  if (wanted[1]) results[1] = places.read_written(cotangent);
  if (wanted[1] && !adds) results[1] = where(places.survivors(), *results[1], 0);
  return results;
}

}  // namespace ferrule::detail
