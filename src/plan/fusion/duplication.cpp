#include "plan/fusion/duplication.h"

#include <algorithm>

namespace ferrule::detail {
namespace {

// In additions. On Zen 5, storing a value and loading it again costs about 8 of them from L2, and
// 40 from memory. A GPU has more to spare.
constexpr int highest_cost = 12;
constexpr int highest_cost_without_loads = 24;
constexpr int cost_of_all_copies = 36;
constexpr int most_copies = 9;

int cost_of(const Node& node) {
  if (node.kind == Kind::Gather) return 4;
  using enum MapOp;
  const MapOp op = node.as<MapAttributes>().op;
  const auto is_among = [&](std::initializer_list<MapOp> ops) {
    return std::ranges::find(ops, op) != ops.end();
  };
  if (is_costly(op)) return cost_of_all_copies;
  if (is_among({Divide, Sqrt, Rsqrt})) return 3;
  if (is_among({Exp, Log, Tanh, Sigmoid})) return node.dtype == Dtype::Float64 ? 18 : 6;
  const bool is_function = op >= Exp && op <= Sigmoid;
  return is_function || is_among({FloorDivide, Remainder, Power, Arctan2}) ? 14 : 1;
}

/// The Maps and Gathers behind a value, back to what is in memory.
struct Cone {
  struct Load {
    EntryId entry;
    std::size_t bytes;
  };

  void add(Load load) {
    if (std::ranges::find(loads, load.entry, &Load::entry) != loads.end()) return;
    bytes += load.bytes;
    // Beyond the widest dtype it is not duplicated anyway.
    if (bytes <= 8) loads.push_back(load);
  }

  int cost = 0;
  std::size_t bytes = 0;  ///< For each element.
  SmallVector<Load, 2> loads;
  bool reads_updated_array = false;
};

class ConeFinder {
 public:
  ConeFinder(const Tape& tape, const Values& values)
      : tape_(tape), values_(values), cones_(tape.size()), copies_(tape.size(), 1) {}

  std::vector<int> run() && {
    for (EntryId id = 0; id < tape_.size(); ++id) {
      if (!values_.is_value(id) || values_.is_free(id) || !has_cone(id)) continue;
      Cone& cone = cones_[id];
      const Node& node = tape_.node(id);
      cone.cost = cost_of(node);
      if (node.kind == Kind::Gather) {
        cone.add({id, size_of(node.dtype)});
        // Its index check belongs to one kernel.
        if (node.places().out_of_bounds == OutOfBounds::Raise) cone.cost = cost_of_all_copies;
      }
      for (const EntryId input : fused_inputs(tape_, id)) add_input(id, input);
      cone.cost = std::min(cone.cost, cost_of_all_copies);
      if (cone.bytes <= size_of(node.dtype) && !cone.reads_updated_array &&
          cone.cost <= (cone.bytes == 0 ? highest_cost_without_loads : highest_cost))
        copies_[id] = std::min(1 + cost_of_all_copies / cone.cost, most_copies);
    }
    return std::move(copies_);
  }

 private:
  [[nodiscard]] bool has_cone(EntryId id) const {
    return is_fusible(tape_, id) && !is_reduction(tape_[id].kind);
  }

  void add_input(EntryId id, EntryId input) {
    Cone& cone = cones_[id];
    const EntryId value = values_[input].value;
    cone.reads_updated_array |= values_[value].is_updated;
    Path path;
    values_.extend_by_broadcast(path, input, id);
    values_.extend_to_value(path, input);
    if (values_.is_free(value) || has_step(path, PathStep::Type::Broadcast)) return;

    const std::size_t bytes = size_of(tape_.node(input).dtype);
    const bool is_stored = !has_cone(value) || values_.is_in_memory(value) ||
                           (values_[value].uses > 1 && copies_[value] == 1);
    if (is_stored || bytes < size_of(tape_.node(id).dtype)) {
      // As an epilogue, the value would be stored in the place of the product.
      const bool is_anchor = tape_[value].kind == Kind::Matmul && values_[value].uses == 1;
      return cone.add({path.empty() ? value : input, is_anchor ? 2 * bytes : bytes});
    }
    const Cone& behind = cones_[value];
    cone.cost += behind.cost;
    cone.reads_updated_array |= behind.reads_updated_array;
    if (!path.empty() || behind.bytes > 8) return cone.add({input, behind.bytes});
    for (const Cone::Load load : behind.loads) cone.add(load);
  }

  const Tape& tape_;
  const Values& values_;
  std::vector<Cone> cones_;
  std::vector<int> copies_;
};

}  // namespace

std::vector<int> count_allowed_copies(const Tape& tape, const Values& values) {
  return ConeFinder(tape, values).run();
}

}  // namespace ferrule::detail
