#include "plan/loops/rows.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "ops/control/bodies.h"
#include "ops/remaking.h"

namespace ferrule::detail {
namespace {

using Instruction = TracedGraph::Instruction;

/// The axes of all values, as disjoint sets.
class AxisSets {
 public:
  explicit AxisSets(const TracedGraph& graph) : specs_(specs_of(graph)) {
    for (const ArraySpec& spec : specs_) {
      first_.push_back(static_cast<int>(parent_.size()));
      parent_.resize(parent_.size() + spec.shape.size());
    }
    std::iota(parent_.begin(), parent_.end(), 0);
    is_mixed_.resize(parent_.size());
  }

  [[nodiscard]] const Shape& shape(ValueId id) const { return specs_[id].shape; }
  [[nodiscard]] int rank(ValueId id) const { return static_cast<int>(shape(id).size()); }

  int set_of(ValueId id, int axis) {
    int at = first_[id] + axis;
    while (parent_[at] != at) at = parent_[at] = parent_[parent_[at]];
    return at;
  }
  [[nodiscard]] bool is_mixed(int set) const { return is_mixed_[set]; }
  void mix(ValueId id, int axis) { is_mixed_[set_of(id, axis)] = true; }

  /// An axis of size 1 broadcasts, and so is tied to nothing.
  void tie(ValueId a, int axis_of_a, ValueId b, int axis_of_b) {
    const auto [few, many] = std::minmax(shape(a)[axis_of_a], shape(b)[axis_of_b]);
    if (few == 1) return;
    const int root = set_of(a, axis_of_a);
    const int other = set_of(b, axis_of_b);
    is_mixed_[root] = is_mixed_[root] || is_mixed_[other] || few != many;
    parent_[other] = root;
  }

  /// As broadcasting lines them up, but for the last `spared`.
  void tie_all(ValueId input, ValueId result, int spared = 0) {
    for (int axis = 0; axis < rank(input) - spared; ++axis)
      tie(input, axis, result, axis + rank(result) - rank(input));
  }

  void follow(const Instruction& instruction) {
    const auto& [op, inputs, result, result_count] = instruction;
    switch (op.kind) {
      case Kind::Constant:
      case Kind::Map:
      case Kind::Broadcast:
      case Kind::Mark:
      case Kind::Replaced: return tie_but(instruction, 0);
      case Kind::Reduce: return tie_but(instruction, op.as<ReduceAttributes>().axes);
      case Kind::ArgReduce: return tie_but(instruction, bit(op.as<ArgReduceAttributes>().axis));
      case Kind::Scan: return tie_but(instruction, bit(op.as<ScanAttributes>().axis));
      case Kind::Concatenate: return tie_but(instruction, bit(op.as<ConcatenateAttributes>().axis));
      case Kind::ArgSort: return tie_but(instruction, bit(rank(result) - 1));
      case Kind::Slice: return tie_but(instruction, cut_axes(op, inputs[0], result));
      case Kind::SliceUpdate: return tie_but(instruction, cut_axes(op, inputs[0], inputs[1]));
      case Kind::Transpose:
        for (int axis = 0; axis < rank(result); ++axis)
          tie(inputs[0], op.as<TransposeAttributes>().order[axis], result, axis);
        return;
      case Kind::Reshape: return follow_reshape(inputs[0], result);
      case Kind::Matmul: return follow_matmul(inputs[0], inputs[1], result);
      case Kind::Gather:
      case Kind::Scatter: return follow_indexing(instruction);
      default:
        for (const ValueId id : inputs) mix_all(id);
        for (ValueId id = result; id < result + result_count; ++id) mix_all(id);
    }
  }

 private:
  static AxisMask bit(int axis) { return AxisMask{1} << axis; }

  void mix_all(ValueId id) {
    for (int axis = 0; axis < rank(id); ++axis) mix(id, axis);
  }

  void tie_but(const Instruction& instruction, AxisMask mixed) {
    for (const ValueId input : instruction.inputs) tie_all(input, instruction.result);
    for (int axis = 0; axis < rank(instruction.result); ++axis) {
      if (!has_axis(mixed, axis)) continue;
      mix(instruction.result, axis);
      for (const ValueId input : instruction.inputs) mix(input, axis);
    }
  }

  [[nodiscard]] AxisMask cut_axes(const Op& op, ValueId whole, ValueId part) const {
    AxisMask axes = 0;
    for (int axis = 0; axis < rank(whole); ++axis) {
      if (shape(whole)[axis] != shape(part)[axis] || op.as<SliceAttributes>().axes[axis].step != 1)
        axes |= bit(axis);
    }
    return axes;
  }

  /// An axis stays whole if as many elements lie behind it as before.
  void follow_reshape(ValueId input, ValueId result) {
    const auto behind = [&](ValueId id, int axis) {
      return element_count({shape(id).begin() + axis + 1, shape(id).end()});
    };
    for (const auto& [one, other] : {std::pair(input, result), std::pair(result, input)}) {
      for (int axis = 0; axis < rank(one); ++axis) {
        int twin = 0;
        while (twin < rank(other) &&
               (shape(other)[twin] != shape(one)[axis] || behind(other, twin) != behind(one, axis)))
          ++twin;
        twin < rank(other) ? tie(one, axis, other, twin) : mix(one, axis);
      }
    }
  }

  void follow_matmul(ValueId a, ValueId b, ValueId result) {
    tie_all(a, result, 1);
    tie_all(b, result, 2);
    tie(b, rank(b) - 1, result, rank(result) - 1);
    mix(a, rank(a) - 1);
    mix(b, rank(b) - 2);
  }

  void follow_indexing(const Instruction& instruction) {
    const auto& [op, inputs, result, result_count] = instruction;
    const bool scatters = op.kind == Kind::Scatter;
    const ValueId table = inputs[0];
    const ValueId domain = scatters ? inputs[1] : result;
    if (scatters) tie_all(table, result);
    for (const int axis : op.places().indexed_axes) mix(table, axis);
    for (const ValueId index : std::span(inputs).subspan(scatters ? 2 : 1)) tie_all(index, domain);
    for (int axis = 0; axis < rank(domain); ++axis) {
      const int walked = op.places().walked_axes[axis];
      const std::int64_t size = walked >= 0 ? shape(table)[walked] : 1;
      if (size != 1) tie(table, walked, domain, axis);
      if (size != 1 && size != shape(domain)[axis]) mix(table, walked);
      if (size == 1 && scatters) mix(domain, axis);
    }
  }

  std::vector<ArraySpec> specs_;
  std::vector<int> first_;  ///< For each value, the number of its first axis.
  std::vector<int> parent_;
  std::vector<bool> is_mixed_;
};

bool is_flattened(const Op& op) {
  constexpr double most_unrolled_instructions = 1024;
  const Subgraph* inner = op.subgraph();
  if (inner == nullptr) return op.kind == Kind::Call;
  switch (inner->form) {
    case Subgraph::Form::Call: return true;
    case Subgraph::Form::Cond: return is_small_branch(*inner);
    default: return inner->instruction_count <= most_unrolled_instructions;
  }
}

std::optional<Arrays> flatten(const Instruction& instruction, const Operands& operands) {
  if (!is_flattened(instruction.op)) return std::nullopt;
  const Subgraph* inner = instruction.op.subgraph();
  if (inner == nullptr) return Arrays(operands.end() - instruction.result_count, operands.end());
  switch (inner->form) {
    case Subgraph::Form::Call: return run(inner->body(), {operands.begin(), operands.end()}, {});
    case Subgraph::Form::Cond: return select_branch(*inner, operands);
    default: return unroll(*inner, operands);
  }
}

}  // namespace

std::vector<RowAxis> find_row_axes(const TracedGraph& body, std::size_t state_count) {
  AxisSets sets(body);
  for (const Instruction& instruction : body.code) sets.follow(instruction);
  for (std::size_t i = 0; i < state_count; ++i)
    sets.tie_all(static_cast<ValueId>(i), body.outputs[i]);

  std::map<int, RowAxis> found;
  for (const ValueId id : body.outputs) {
    for (int axis = 0; axis < sets.rank(id); ++axis) {
      if (sets.shape(id)[axis] <= 1 || sets.is_mixed(sets.set_of(id, axis))) continue;
      found.try_emplace(
          sets.set_of(id, axis),
          RowAxis{sets.shape(id)[axis], std::vector(body.value_count, RowAxis::none)});
    }
  }
  for (ValueId id = 0; id < body.value_count; ++id) {
    for (int axis = 0; axis < sets.rank(id); ++axis) {
      const auto row = found.find(sets.set_of(id, axis));
      // A value that has it twice pairs every row with every other.
      if (row != found.end() && std::exchange(row->second.of_value[id], axis) != RowAxis::none)
        found.erase(row);
    }
  }
  std::vector<RowAxis> axes;
  axes.reserve(found.size());
  for (auto& [set, axis] : found) axes.push_back(std::move(axis));
  return axes;
}

TracedGraph with_rows(TracedGraph body, const RowAxis& axis, std::int64_t count) {
  const auto resize = [&](std::size_t id, Shape& shape) {
    if (axis.of_value[id] != RowAxis::none) shape[axis.of_value[id]] = count;
  };
  for (std::size_t i = 0; i < body.inputs.size(); ++i) resize(i, body.inputs[i].shape);
  for (Instruction& instruction : body.code) resize(instruction.result, instruction.op.shape);
  return body;
}

double work_of(const TracedGraph& graph) {
  constexpr double multiply_adds_in_an_op = 4;
  const std::vector<ArraySpec> specs = specs_of(graph);
  double total = 0;
  for (const auto& [op, inputs, result, result_count] : graph.code) {
    if (is_view(op.kind) || inputs.empty()) continue;
    const Shape& first = specs[inputs[0]].shape;
    const auto size = static_cast<double>(element_count(op.shape));
    total += op.kind == Kind::Matmul   ? size * first.back() / multiply_adds_in_an_op
             : op.kind == Kind::Gather ? size
                                       : std::max<double>(size, element_count(first));
  }
  return total;
}

bool is_small_branch(const Subgraph& cond) {
  // On a GPU choosing takes as long as several launches, and on the CPU less than one.
  const double most_work = cond.device == cpu ? 0x1p8 : 0x1p21;
  const std::size_t most_instructions = cond.device == cpu ? 32 : 128;
  const auto is_plain = [](const Instruction& instruction) {
    return instruction.op.kind != Kind::Custom && instruction.op.kind != Kind::Composite;
  };
  return std::ranges::all_of(cond.graphs, [&](const TracedGraph& graph) {
    return graph.code.size() <= most_instructions && std::ranges::all_of(graph.code, is_plain) &&
           work_of(graph) <= most_work;
  });
}

TracedGraph flattened(TracedGraph graph, DeviceId device) {
  while (std::ranges::any_of(graph.code, is_flattened, &Instruction::op)) {
    const Trace trace;
    Arrays inputs;
    for (const ArraySpec& input : graph.inputs) inputs.push_back(trace.placeholder(input, device));
    graph = closed_graph(trace, inputs, outputs_among(graph, values_of(graph, inputs, flatten)),
                         Coverage::AllMade);
  }
  return graph;
}

}  // namespace ferrule::detail
