#include "plan/rewrite/narrowing.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <numeric>

#include "ferrule/ops.h"
#include "graph/file_parts.h"
#include "ops/checks.h"
#include "ops/indexing/gathers.h"
#include "ops/indexing/windows.h"
#include "plan/rewrite/expansion.h"
#include "runtime/device_scope.h"

namespace ferrule::detail {
namespace {

/// Less than this is not worth the host's time.
constexpr std::int64_t fewest_elements_spared = 1 << 14;
/// A later round of rewriting goes on from there.
constexpr std::size_t most_nodes = 256;

/// Some indices of one axis.
struct Span {
  [[nodiscard]] Window window_in(const Shape& shape) const {
    Window window = whole_window(shape);
    window.starts[axis] = start;
    window.steps[axis] = step;
    window.shape[axis] = count;
    return window;
  }
  bool operator==(const Span&) const = default;

  int axis;
  std::int64_t start;
  std::int64_t step;
  std::int64_t count;
};

/// The same elements, along an axis that a reshape has made longer or shorter.
std::optional<Span> rescaled(Span span, std::int64_t from, int axis, std::int64_t to) {
  span.axis = axis;
  if (from == to) return span;
  const std::int64_t unit = from / std::gcd(from, to);
  if (span.step != 1 || span.start % unit != 0 || span.count % unit != 0) return std::nullopt;
  const std::int64_t other_unit = to / std::gcd(from, to);
  return Span{axis, span.start / unit * other_unit, 1, span.count / unit * other_unit};
}

class Narrower {
 public:
  /// What the cone may have.
  enum class Nodes : std::uint8_t { NeededNowhereElse, Any };

  Narrower(const Tape& tape, Nodes nodes) : tape_(tape), takes_any_(nodes == Nodes::Any) {}

  /// Finds the nodes of which nothing else is needed. False unless that spares real work.
  bool find_cone(EntryId top, Span span) {
    needs_[top] = {span, 1};
    bool spares_work = false;
    for (auto& [id, need] : needs_) {
      const bool is_spared = needs_.size() <= most_nodes && need.edges == tape_[id].edges &&
                             !is_wanted_outside(tape_, id);
      if (!need.is_agreed || !(is_spared || takes_any_)) continue;
      need.axes = plain_chunk_along(tape_, id, need.span.axis);
      if (need.axes && !pass_on(id, need)) need.axes.reset();
      spares_work |= need.axes && is_dear(id);
    }
    return spares_work;
  }

  /// What stands for `base`: its part, amid zeros that no kernel stores unless the slice is itself
  /// wanted.
  std::optional<Array> padded_part_of(EntryId base) {
    const std::optional<Array> part = part_of(base);
    if (!part) return std::nullopt;
    const Node& node = tape_.node(base);
    const Array zero = make_constant(Scalar(0).cast(node.dtype), {}, node.device);
    return make_slice_update(make_broadcast(zero, node.shape), *part,
                             needs_.at(base).span.window_in(node.shape), node.device);
  }

  /// None unless it is in the cone.
  std::optional<Array> part_of(EntryId base) {
    if (!needs_.contains(base) || !needs_.at(base).axes) return std::nullopt;
    for (auto each = needs_.rbegin(); each != needs_.rend() && each->first <= base; ++each) {
      auto& [id, need] = *each;
      if (!need.axes) continue;
      SmallVector<Array, 4> inputs;
      for (const EntryId input : tape_.inputs(id)) {
        const std::optional<Span> span = span_of_input(id, need, inputs.size());
        const Array& whole = tape_[input].array;
        inputs.push_back(!span ? whole
                         : needs_.at(input).part
                             ? *needs_.at(input).part
                             : make_slice(whole, span->window_in(whole.shape())));
      }
      const Range range{need.span.start, need.span.start + need.span.count};
      need.part = apply_to_chunk(tape_, id, *need.axes, range, inputs);
    }
    return needs_.at(base).part;
  }

 private:
  struct Need {
    Span span = {};
    std::uint32_t edges = 0;  ///< From the cone.
    bool is_agreed = true;
    std::optional<ChunkAxes> axes = {};  ///< If it is in the cone.
    std::optional<Array> part = {};
  };

  /// Fusion alone computes no more of a Map than is read.
  [[nodiscard]] bool is_dear(EntryId id) const {
    const Kind kind = tape_[id].kind;
    const auto is_large = [&](EntryId input) {
      return tape_.node(input).size >= fewest_elements_spared;
    };
    return !is_view(kind) && kind != Kind::Map && kind != Kind::Gather &&
           kind != Kind::SliceUpdate && kind != Kind::Concatenate && kind != Kind::Constant &&
           (is_large(id) || std::ranges::any_of(tape_.inputs(id), is_large));
  }

  [[nodiscard]] std::optional<Span> span_of_input(EntryId id, const Need& need,
                                                  std::size_t index) const {
    const int axis = need.axes->inputs[index].axis;
    if (axis == Cut::none) return std::nullopt;
    return rescaled(need.span, tape_.node(id).shape[need.span.axis], axis,
                    tape_.node(tape_.inputs(id)[index]).shape[axis]);
  }

  bool pass_on(EntryId id, const Need& need) {
    const std::span<const EntryId> inputs = tape_.inputs(id);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (need.axes->inputs[i] && !span_of_input(id, need, i)) return false;
    }
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const std::optional<Span> span = span_of_input(id, need, i);
      if (!span) continue;
      Need& next = needs_.try_emplace(inputs[i], Need{*span}).first->second;
      next.is_agreed &= next.span == *span;
      ++next.edges;
    }
    return true;
  }

  const Tape& tape_;
  const bool takes_any_;
  std::map<EntryId, Need, std::greater<>> needs_;  ///< Consumers come first.
};

/// Makes the Maps behind a table again, on the elements that a Gather picks.
class Picker {
 public:
  Picker(const Tape& tape, const Node& gather)
      : tape_(tape), gather_(gather), indexing_(indexing_of(gather, gather.inputs)) {
    // An op may make a number of NaN.
    if (fills()) indexing_.out_of_bounds = OutOfBounds::Ignore;
  }

  std::optional<Array> run(EntryId table) {
    const DeviceScope scope(gather_.device);
    const Array items = mapped(table, most_depth);
    if (!has_picked_) return std::nullopt;
    return fills() ? where(are_in_range(gather_.inputs[0].shape(), indexing_), items, NAN) : items;
  }

 private:
  static constexpr int most_depth = 8;

  [[nodiscard]] bool fills() const { return gather_.places().out_of_bounds == OutOfBounds::Fill; }

  Array mapped(EntryId id, int depth) {
    const Node& map = tape_.node(id);
    const std::span<const EntryId> inputs = tape_.inputs(id);
    SmallVector<Array, 3> operands;
    for (const EntryId input : inputs) {
      const std::size_t first = std::ranges::find(inputs, input) - inputs.begin();
      const Array& whole = tape_[input].array;
      if (first < operands.size()) {
        operands.push_back(operands[first]);
      } else if (whole.size() == 1) {
        operands.push_back(reshape(whole, {}));
      } else if (depth > 0 && tape_[input].kind == Kind::Map && whole.shape() == map.shape &&
                 tape_[input].edges == std::ranges::count(inputs, input) &&
                 !is_wanted_outside(tape_, input)) {
        operands.push_back(mapped(input, depth - 1));
      } else {
        operands.push_back(
            make_gather(make_broadcast(whole, map.shape), indexing_, gather_.device));
        has_picked_ = true;
      }
    }
    return make_map(map.as<MapAttributes>().op, map.dtype, gather_.shape, operands, map.device);
  }

  const Tape& tape_;
  const Node& gather_;
  Indexing indexing_;
  bool has_picked_ = false;
};

}  // namespace

Array chunk_by_itself(const Array& a, int axis, Range range) {
  const Window window = range.window_in(a.shape(), axis);
  if (a.is_evaluated())
    return can_be_read_in_parts(*a.node()) ? load_window(a, window) : make_slice(a, window);
  Tape tape({&a, 1}, Fusion::On);
  expand(tape);
  Narrower narrower(tape, Narrower::Nodes::Any);
  narrower.find_cone(a.node()->entry, {axis, range.start, 1, range.length()});
  if (std::optional<Array> part = narrower.part_of(a.node()->entry)) return std::move(*part);
  // Fitting can compute a copy of a slice without the rest.
  const Array part = make_slice(a, window);
  return make_map(MapOp::Cast, a.dtype(), part.shape(), {&part, 1}, a.device());
}

std::optional<Array> map_only_picks(const Match& match) {
  constexpr std::int64_t least_ratio = 4;
  const Array& table = match['t'];
  if (table.size() < fewest_elements_spared || match.root().size > table.size() / least_ratio)
    return {};
  return Picker(match.tape, match.root()).run(match.entry('t'));
}

std::optional<Array> compute_only_slice(const Match& match) {
  const Node& slice = match.root();
  const EntryId input = match.tape.inputs(match.id).front();
  for (int axis = 0; axis < std::ssize(slice.shape); ++axis) {
    const std::int64_t most = match.tape.node(input).shape[axis] / 2;
    if (slice.shape[axis] > most) continue;
    const auto [start, step] = slice.as<SliceAttributes>().axes[axis];
    // Only a part with no gaps is read where it lies.
    const std::int64_t reach = step * (slice.shape[axis] - 1);
    const Span span = std::abs(reach) < most
                          ? Span{axis, std::min(start, start + reach), 1, std::abs(reach) + 1}
                          : Span{axis, start, step, slice.shape[axis]};
    Narrower narrower(match.tape, Narrower::Nodes::NeededNowhereElse);
    if (!narrower.find_cone(input, span)) continue;
    if (std::optional<Array> narrow = narrower.padded_part_of(match.tape.base_of(input)))
      return narrow;
  }
  return {};
}

std::optional<Array> multiply_only_picks(const Match& match) {
  const Tape& tape = match.tape;
  const Node& gather = match.root();
  const Node& product = tape.node(match.entry('p'));
  // A GEMM does its arithmetic that much faster.
  const std::int64_t least_ratio = gather.device == cpu ? 32 : 128;
  if (gather.size > product.size / least_ratio || product.size < fewest_elements_spared ||
      product.shape.size() == max_rank || gather.shape.size() == max_rank)
    return {};
  const int rank = static_cast<int>(product.shape.size());
  Axes order(rank + 1);
  std::iota(order.begin(), order.end(), 0);
  for (EntryId id = tape.inputs(match.id).front();; id = tape.inputs(id).front()) {
    if (!has_one_reader(tape, id)) return {};
    if (id == match.entry('p')) break;
    if (tape[id].kind != Kind::Transpose) return {};
    for (int axis = 0; axis < rank; ++axis)
      order[axis] = tape.node(id).as<TransposeAttributes>().order[order[axis]];
  }

  // Each operand as a table of the product's shape, whose elements are vectors.
  const DeviceScope scope(gather.device);
  const std::int64_t depth = product.inputs[0].shape(-1);
  Shape table = product.shape;
  table.push_back(depth);
  Indexing indexing = indexing_of(gather, gather.inputs);
  Arrays indices;
  for (const Array& index : indexing.indices) indices.push_back(expand_dims(index, -1));
  indexing.indices = indices;
  indexing.shape.push_back(depth);
  indexing.walked_axes.push_back(rank);
  const auto picked = [&](const Array& vectors) {
    const Array items =
        make_gather(make_transpose(make_broadcast(vectors, table), order), indexing, gather.device);
    return astype(items, working_dtype(gather.dtype));
  };
  const Array terms = picked(expand_dims(product.inputs[0], -2)) *
                      picked(expand_dims(matrix_transpose(product.inputs[1]), -3));
  return astype(sum(terms, -1), gather.dtype);
}

}  // namespace ferrule::detail
