#include "ops/attention/score_formulas.h"

#include <cmath>

#include "ferrule/ops.h"
#include "graph/nodes.h"
#include "ops/checks.h"
#include "ops/remaking.h"

namespace ferrule::detail {
namespace {

constexpr int query_axis = 2;
constexpr int key_axis = 3;
constexpr int no_axis = 4;
/// Smaller arrays take less time to compute than their formulas do to rewrite.
constexpr std::int64_t fewest_pairs = 64 * 64;
/// Whole numbers stay exact in float32 through a few sums of this.
constexpr std::int64_t largest_exact = 1 << 20;

/// An array in a formula, and which axis of the scores each of its own lies along.
struct Placed {
  Array array;
  Axes axes;

  [[nodiscard]] bool has(int axis) const { return contains(axes, axis); }

  /// An input that broadcasts to the array.
  [[nodiscard]] Placed input(std::size_t index) const {
    const Array& own = input_of(array, index);
    Axes found(axes.end() - own.ndim(), axes.end());
    for (int i = 0; i < own.ndim(); ++i) found[i] = own.shape(i) == 1 ? no_axis : found[i];
    return {own, found};
  }

  [[nodiscard]] Array with_score_axes() const {
    Shape shape(4, 1);
    Axes order;
    for (int axis = 0; axis <= no_axis; ++axis) {
      for (int i = 0; i < array.ndim(); ++i) {
        if (axes[i] == axis) order.push_back(i);
        if (axes[i] == axis && axis != no_axis) shape[axis] = array.shape(i);
      }
    }
    return reshape(make_transpose(array, order), shape);
  }
};

/// A formula at query 0, for each key from 1 - queries on. Down a diagonal it rises by `drift`.
struct Diagonals {
  Array values;
  int drift = 0;
};

class Shrinker {
 public:
  Shrinker(const GraphReader& reader, std::int64_t queries, std::int64_t keys)
      : reader_(reader), queries_(queries), keys_(keys) {}

  /// Arrays whose steps, one after the other, do what that of `whole` does.
  void add_parts(const Placed& whole, Arrays& parts) {
    const Placed own = under_views(whole);
    const std::optional<MapOp> op = reader_.map_op_of(own.array);
    if (!op || !own.has(query_axis) || !own.has(key_axis))
      return parts.push_back(own.with_score_axes());
    if (const std::optional<Diagonals> found = diagonals_of(own);
        found && found->drift == 0 && !reader_.may_need_gradient(own.array))
      return parts.push_back(spread(found->values));
    const bool joins = own.array.dtype() == Dtype::Bool
                           ? op == MapOp::BitwiseAnd || op == MapOp::Multiply
                           : op == MapOp::Add;
    if (!joins || --budget_ <= 0) return parts.push_back(own.with_score_axes());
    for (const std::size_t i : {0, 1}) add_parts(own.input(i), parts);
  }

 private:
  [[nodiscard]] Placed under_views(Placed at) const {
    for (;;) {
      const Kind kind = reader_.kind_of(at.array);
      if (kind == Kind::Broadcast) {
        at = at.input(0);
        continue;
      }
      if (kind != Kind::Transpose && kind != Kind::Reshape) return at;
      const Array& input = input_of(at.array);
      Axes axes(input.ndim(), no_axis);
      for (int i = 0, next = 0; i < at.array.ndim(); ++i) {
        if (at.axes[i] == no_axis) continue;
        if (kind == Kind::Transpose) next = at.array.node()->as<TransposeAttributes>().order[i];
        while (input.shape(next) == 1) ++next;
        if (input.shape(next) != at.array.shape(i)) return at;
        axes[next++] = at.axes[i];
      }
      at = {input, axes};
    }
  }

  /// The view of them over queries and keys.
  [[nodiscard]] Array spread(const Array& diagonals) const {
    if (diagonals.shape(key_axis) == 1) return diagonals;
    const Strides& strides = diagonals.strides();
    return make_alias(diagonals, diagonals.dtype(),
                      {diagonals.shape(0), diagonals.shape(1), queries_, keys_},
                      {strides[0], strides[1], -1, 1}, (queries_ - 1) * diagonals.itemsize());
  }

  std::optional<Diagonals> diagonals_of(const Placed& given) {
    const Placed at = under_views(given);
    const Dtype dtype = at.array.dtype();
    const std::int64_t count = queries_ + keys_ - 1;
    if (!at.has(query_axis) && !at.has(key_axis)) return Diagonals{at.with_score_axes()};
    if (const std::optional<Scalar> value = constant_value(at.array))
      return Diagonals{make_constant(*value, {1, 1, 1, 1}, default_device())};
    if (reader_.kind_of(at.array) == Kind::Iota) {
      return Diagonals{at.has(query_axis)
                           ? zeros({1, 1, 1, 1}, dtype)
                           : reshape(arange(1 - queries_, keys_, 1, dtype), {1, 1, 1, count}),
                       1};
    }
    if (reader_.kind_of(at.array) == Kind::Map && --budget_ > 0) return diagonals_of_map(at);
    // It may be such a view already, as `tri` is on the CPU.
    const Array whole = at.with_score_axes();
    const Strides& strides = whole.strides();
    if (!at.has(query_axis) || !at.has(key_axis) || strides[query_axis] != -strides[key_axis])
      return {};
    return Diagonals{make_alias(
        whole, dtype, {whole.shape(0), whole.shape(1), 1, count}, strides,
        (queries_ - 1) * strides[query_axis] * static_cast<std::int64_t>(whole.itemsize()))};
  }

  std::optional<Diagonals> diagonals_of_map(const Placed& at) {
    const Node& node = *at.array.node();
    Operands inputs;
    std::array<int, 3> drifts{};
    Shape shape;
    bool is_exact = true;
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const std::optional<Diagonals> own = diagonals_of(at.input(i));
      if (!own) return {};
      drifts[i] = own->drift;
      inputs.push_back(own->values);
      shape = common_shape("attention", shape, own->values.shape());
      const double number = reader_.number_of(node.inputs[i]).value_or(0.5);
      is_exact &= own->drift != 0 || is_integer(own->values.dtype()) ||
                  (number == std::trunc(number) && std::abs(number) <= largest_exact);
    }
    const MapOp op = node.as<MapAttributes>().op;
    const std::optional<int> drift = drift_after(op, node.dtype, drifts, is_exact);
    if (!drift) return {};
    return Diagonals{make_map(op, node.dtype, shape, inputs, node.device), *drift};
  }

  /// None unless the result rises evenly down each diagonal. `is_exact` if its operands are whole.
  static std::optional<int> drift_after(MapOp op, Dtype dtype, std::array<int, 3> drifts,
                                        bool is_exact) {
    if (drifts == std::array{0, 0, 0}) return 0;
    if (!is_exact) return {};
    if (row_of(op).dtype_rule == DtypeRule::Compare && drifts[0] == drifts[1]) return 0;
    if (size_of(dtype) < 4 || (kind_of(dtype) != DtypeKind::Signed && !is_floating(dtype)))
      return {};
    switch (op) {
      case MapOp::Cast: return drifts[0];
      case MapOp::Negative: return -drifts[0];
      case MapOp::Add: return drifts[0] + drifts[1];
      case MapOp::Subtract: return drifts[0] - drifts[1];
      default: return {};
    }
  }

  const GraphReader& reader_;
  std::int64_t queries_;
  std::int64_t keys_;
  int budget_ = 128;
};

/// How many elements it has in memory.
std::int64_t stored_size(const Array& a) {
  const auto [first, last] = extent_of(a.shape(), a.node()->layout);
  return std::min(last - first + 1, a.size());
}

}  // namespace

bool shrink_score_arrays(const GraphReader& reader, Arrays& inputs,
                         AttentionParameters& parameters) {
  const std::int64_t queries = inputs[0].shape(2);
  const std::int64_t keys = inputs[1].shape(2);
  if (queries <= 16 || queries * keys < fewest_pairs || queries + keys > largest_exact)
    return false;
  bool has_shrunk = false;
  for (int step = parameters.steps.count; step-- > 0;) {
    ScoreSteps& steps = parameters.steps;
    if (steps[step].op != ScoreOp::Array) continue;
    const auto place = inputs.begin() + 3 + steps.arrays_before(step);
    Placed whole{*place, {}};
    for (int axis = 0; axis < 4; ++axis)
      whole.axes.push_back(place->shape(axis) == 1 ? no_axis : axis);
    Arrays parts;
    Shrinker(reader, queries, keys).add_parts(whole, parts);
    const auto added = static_cast<int>(parts.size()) - 1;
    std::int64_t size = 0;
    for (const Array& part : parts) size += stored_size(part);
    if (4 * size > 3 * stored_size(*place) || steps.count + added > most_score_steps ||
        steps.array_count() + added > most_score_arrays)
      continue;
    inputs.insert(inputs.erase(place), parts.begin(), parts.end());
    std::shift_right(steps.all.begin() + step, steps.all.end(), added);
    std::fill_n(steps.all.begin() + step, added, steps[step + added]);
    steps.count += added;
    has_shrunk = true;
  }
  return has_shrunk;
}

}  // namespace ferrule::detail
