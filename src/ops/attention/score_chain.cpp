#include "ops/attention/score_chain.h"

#include <algorithm>

#include "ferrule/ops/reductions.h"
#include "graph/nodes.h"

namespace ferrule::detail {
namespace {

/// Whether it is a Matmul, or a product by a stack of quantized matrices.
bool is_product(const GraphReader& reader, const Array& a) {
  const Kind kind = reader.kind_of(a);
  return kind == Kind::Matmul ||
         (kind == Kind::Composite && !reader.is_for_gradients() &&
          a.node()->composite<StackedQuantizedMatmulParameters>() != nullptr);
}

class ChainFinder {
 public:
  ChainFinder(const GraphReader& reader, const Array& end) : reader_(reader), end_(end) {}

  std::optional<ScoreChain> find(const Array& product, std::size_t side) && {
    const bool divides_last = &product != &end_;
    const Array* at = &input_of(product, side);
    for (; is_view_or_copy(*at) && --budget_ > 0; at = &input_of(*at)) chain_.links.push_back({at});
    const std::size_t softmax = chain_.links.size();
    chain_.links.push_back({at});
    const auto is_copy = [&](const ScoreChain::Link& link) {
      return reader_.is_float_copy(*link.array);
    };
    if (divides_last && !std::ranges::all_of(std::span(chain_.links).first(softmax), is_copy))
      return {};
    const Array* scores =
        divides_last ? before_powers(*at, input_of(end_, 1)) : before_softmax(*at);
    if (scores == nullptr || !reaches_product(*scores)) return {};
    for (const ScoreChain::Link& link : chain_.links) note(*link.array);
    note(*chain_.scores);
    if (divides_last) note(product);
    if (!is_private()) return {};
    for (int axis = 0; axis < at->ndim(); ++axis)
      chain_.links[softmax].softmax_axes |= AxisMask{has_axis(axes_, axis)}
                                            << (at->ndim() - 1 - axis);
    std::ranges::reverse(chain_.links);
    chain_.product = &product;
    chain_.side = side;
    return std::move(chain_);
  }

 private:
  [[nodiscard]] bool is_view_or_copy(const Array& a) const {
    const Kind kind = reader_.kind_of(a);
    return kind == Kind::Transpose || kind == Kind::Reshape || reader_.is_float_copy(a);
  }

  void note(const Array& a) {
    if (std::ranges::find(inner_, a.node()) == inner_.end()) inner_.push_back(a.node());
  }

  /// What `a` is a copy of.
  const Array& original(const Array& a) {
    const Array* at = &a;
    for (; reader_.is_float_copy(*at); at = &input_of(*at)) note(*at);
    note(*at);
    return *at;
  }

  /// The same for a value of each row, which may also have lost its axes of size 1 and got them
  /// back. With `is_shift` it has no bearing on the weights, and so its gradient may be stopped.
  const Array& original_of_rows(const Array& a, bool is_shift) {
    for (const Array* at = &original(a);; at = &original(input_of(*at))) {
      const Kind kind = reader_.kind_of(*at);
      if (kind != Kind::Reshape && (kind != Kind::Mark || !is_shift)) return *at;
    }
  }

  /// Whether `rows` is that reduction of `x`, over the softmax's axes.
  bool reduces(ReduceOp op, const Array& rows, const Array& x) {
    const bool is_shift = op == ReduceOp::Max;
    const Array& reduce = original_of_rows(rows, is_shift);
    if (reader_.kind_of(reduce) != Kind::Reduce || reduce.shape() != rows.shape()) return false;
    const auto [own_op, axes] = reduce.node()->as<ReduceAttributes>();
    if (own_op != op || (axes_ != 0 && axes != axes_)) return false;
    axes_ = axes;
    const Array* operand = &original(input_of(reduce));
    while (is_shift && reader_.kind_of(*operand) == Kind::Mark)
      operand = &original(input_of(*operand));
    return operand->node() == original(x).node();
  }

  /// `x`, if `a` is `x - max(x)`.
  const Array* before_shift(const Array& a) {
    const std::size_t noted = inner_.size();
    const Array& shifted = original(a);
    if (reader_.map_op_of(shifted) == MapOp::Subtract &&
        reduces(ReduceOp::Max, input_of(shifted, 1), input_of(shifted)))
      return &original(input_of(shifted));
    inner_.resize(noted);
    return nullptr;
  }

  /// Whether two values of each row are made alike from `x`.
  bool are_alike(const Array& a, const Array& b, const Array& x, int depth) {
    if (const std::optional<Scalar> value = constant_value(b))
      return reader_.number_of(a) == value->as<double>();
    const Array& own = original_of_rows(a, false);
    const Array* other = &b;
    while (other->node() != x.node() && GraphReader().is_float_copy(*other))
      other = &input_of(*other);
    if (own.node() == x.node() || other->node() == x.node()) return own.node() == other->node();
    const Node& node = *own.node();
    const Node& model = *other->node();
    if (depth == 0 || reader_.kind_of(own) != model.kind || node.shape != model.shape ||
        op_name(node) != op_name(model))
      return false;
    return std::ranges::equal(node.inputs, model.inputs, [&](const Array& p, const Array& q) {
      return are_alike(p, q, x, depth - 1);
    });
  }

  /// `x`, if `a` is `x - logsumexp(x)`.
  const Array* before_log_softmax(const Array& a) {
    const Array& difference = original(a);
    if (reader_.map_op_of(difference) != MapOp::Subtract) return nullptr;
    const Array& x = original(input_of(difference));
    const Array& rows = input_of(difference, 1);
    if (rows.ndim() != x.ndim() || x.shape() != a.shape() ||
        reader_.map_op_of(original_of_rows(rows, false)) != MapOp::Add)
      return nullptr;
    Axes axes;
    for (int axis = 0; axis < x.ndim(); ++axis) {
      if (rows.shape(axis) == x.shape(axis)) continue;
      axes.push_back(axis);
      axes_ |= AxisMask{1} << axis;
    }
    return !axes.empty() && are_alike(rows, logsumexp(x, axes, true, rows.device()), x, 12)
               ? &x
               : nullptr;
  }

  /// Null unless their quotient is a softmax. One that does not subtract the largest score would
  /// have overflows of its own.
  const Array* before_powers(const Array& powers, const Array& total) {
    if (reader_.map_op_of(powers) != MapOp::Exp || !reduces(ReduceOp::Sum, total, powers))
      return nullptr;
    const Array* scores = before_shift(input_of(powers));
    // People subtract the largest score before `softmax` does.
    const Array* earlier = scores != nullptr ? before_shift(*scores) : nullptr;
    return earlier != nullptr ? earlier : scores;
  }

  /// Null unless `weights` is a softmax.
  const Array* before_softmax(const Array& weights) {
    const std::optional<MapOp> op = reader_.map_op_of(weights);
    if (op == MapOp::Exp) return before_log_softmax(input_of(weights));
    if (op != MapOp::Divide && op != MapOp::Multiply) return nullptr;
    const std::size_t full = op == MapOp::Multiply && input_of(weights).size() != weights.size();
    const Array& powers = original(input_of(weights, full));
    if (reader_.map_op_of(powers) != MapOp::Exp || powers.shape() != weights.shape())
      return nullptr;
    const Array* total = &input_of(weights, 1 - full);
    if (op == MapOp::Multiply) {
      const Array& inverse = original(*total);
      if (reader_.map_op_of(inverse) != MapOp::Divide || reader_.number_of(input_of(inverse)) != 1)
        return nullptr;
      total = &input_of(inverse, 1);
    }
    return before_powers(powers, *total);
  }

  /// The inputs that may have the scores, as the first and the end.
  [[nodiscard]] std::pair<std::size_t, std::size_t> ways_on(const Array& a) const {
    if (is_view_or_copy(a)) return {0, 1};
    if (!is_floating(a.dtype())) return {0, 0};
    switch (reader_.map_op_of(a).value_or(MapOp::Cast)) {
      case MapOp::Negative:
      case MapOp::Tanh:
      case MapOp::Divide: return {0, 1};
      case MapOp::Add:
      case MapOp::Subtract:
      case MapOp::Multiply: return {0, 2};
      case MapOp::Select: return {1, 3};
      default: return {0, 0};
    }
  }

  bool reaches_product(const Array& a) {
    chain_.scores = &a;
    if (is_product(reader_, a)) return true;
    for (auto [input, end] = ways_on(a); input < end && --budget_ > 0; ++input) {
      if (input_of(a, input).size() != a.size()) continue;
      chain_.links.push_back({&a, input});
      if (reaches_product(input_of(a, input))) return true;
      chain_.links.pop_back();
    }
    return false;
  }

  [[nodiscard]] bool is_private() const {
    return std::ranges::all_of(inner_, [&](const Node* node) {
      const auto uses_in = [&](const Node* user) {
        return std::ranges::count(user->inputs, node, &Array::node);
      };
      std::int64_t uses = 1 + uses_in(end_.node());
      for (const Node* user : inner_) uses += uses_in(user);
      return node->references.load(std::memory_order_acquire) == uses;
    });
  }

  const GraphReader& reader_;
  const Array& end_;
  ScoreChain chain_;
  SmallVector<const Node*, 24> inner_;  ///< What one kernel would take the place of.
  AxisMask axes_ = 0;
  int budget_ = 48;
};

}  // namespace

std::optional<ScoreChain> find_score_chain(const GraphReader& reader, const Array& end) {
  if (reader.map_op_of(end) == MapOp::Divide) {
    const Array& product = input_of(end);
    if (!is_product(reader, product) || product.shape() != end.shape()) return {};
    return ChainFinder(reader, end).find(product, 0);
  }
  if (!is_product(reader, end)) return {};
  std::optional<ScoreChain> chain = ChainFinder(reader, end).find(end, 0);
  return chain || end.node()->kind != Kind::Matmul ? chain : ChainFinder(reader, end).find(end, 1);
}

}  // namespace ferrule::detail
