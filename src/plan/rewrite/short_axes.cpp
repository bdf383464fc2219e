#include "plan/rewrite/short_axes.h"

#include <algorithm>
#include <map>

#include "ferrule/ops.h"
#include "graph/nodes.h"
#include "ops/checks.h"
#include "ops/indexing/windows.h"
#include "runtime/device_scope.h"

namespace ferrule::detail {
namespace {

constexpr std::int64_t fewest_elements = 1 << 16;
constexpr std::int64_t longest_reduced_axis = 8;
constexpr std::int64_t longest_kept_axis = 4;
/// An operand is small if it is repeated so often.
constexpr std::int64_t fewest_repeats = 16;
// For all indices together, so that they fit in one kernel.
constexpr std::int64_t most_maps = 64;
constexpr std::int64_t most_operands = 18;

/// The Maps behind a reduction that vary along one of its axes, and their operands.
class Cone {
 public:
  Cone(const Tape& tape, EntryId top, int axis)
      : tape_(tape), top_(top), domain_(tape.node(top).shape), axis_(axis) {}

  /// False unless the operands that vary along the axis are few and small.
  bool find() { return visit(top_); }

  /// Whether a large computed operand is the same all along the axis. Unrolling spares storing it.
  [[nodiscard]] bool repeats_work() const { return repeats_work_; }

  /// With the axis of size 1.
  [[nodiscard]] Array at(std::int64_t index) const {
    std::map<EntryId, Array> parts;
    Shape shape = domain_;
    shape[axis_] = 1;
    for (const auto& [id, columns] : members_) {
      const Node& node = tape_.node(id);
      if (columns) {
        parts.emplace(id, slice_axis(*columns, axis_in(node), {index, index + 1}));
        continue;
      }
      SmallVector<Array, 3> inputs;
      for (const EntryId input : tape_.inputs(id)) {
        const EntryId own = unbroadcast(input);
        inputs.push_back(parts.contains(own) ? parts.at(own) : tape_[own].array);
      }
      parts.emplace(id,
                    make_map(node.as<MapAttributes>().op, node.dtype, shape, inputs, node.device));
    }
    return parts.at(top_);
  }

 private:
  [[nodiscard]] EntryId unbroadcast(EntryId id) const {
    while (tape_[id].kind == Kind::Broadcast) id = tape_.inputs(id).front();
    return id;
  }

  /// Negative if it lacks the axis.
  [[nodiscard]] int axis_in(const Node& node) const {
    return axis_ - static_cast<int>(domain_.size() - node.shape.size());
  }

  bool visit(EntryId id) {
    if (members_.contains(id)) return true;
    const Node& node = tape_.node(id);
    const int axis = axis_in(node);
    const bool is_small = node.size * fewest_repeats <= tape_.node(top_).size;
    if (axis < 0 || node.shape[axis] == 1) {
      const EntryId base = tape_.base_of(id);
      repeats_work_ |=
          !is_small && tape_[base].kind == Kind::Map && !is_wanted_outside(tape_, base);
      return true;
    }
    if (is_small) {
      // So that the elements of one index are adjacent.
      const Array apart = make_contiguous(moveaxis(tape_[id].array, axis, 0), default_device());
      members_.emplace(id, moveaxis(apart, 0, axis));
      return ++operands_ * domain_[axis_] <= most_operands;
    }
    if (tape_[id].kind != Kind::Map || node.shape != domain_ ||
        ++maps_ * domain_[axis_] > most_maps)
      return false;
    members_.emplace(id, std::nullopt);
    return std::ranges::all_of(tape_.inputs(id),
                               [&](EntryId input) { return visit(unbroadcast(input)); });
  }

  const Tape& tape_;
  const EntryId top_;
  const Shape& domain_;
  const int axis_;
  std::map<EntryId, std::optional<Array>> members_;  ///< With the array, for an operand.
  std::int64_t maps_ = 0;
  std::int64_t operands_ = 0;
  bool repeats_work_ = false;
};

Array combine(ReduceOp op, const Array& a, const Array& b) {
  switch (op) {
    case ReduceOp::Sum: return a + b;
    case ReduceOp::Product: return a * b;
    case ReduceOp::Max: return maximum(a, b);
    case ReduceOp::Min: break;
  }
  return minimum(a, b);
}

}  // namespace

std::optional<Array> unroll_short_axis(const Match& match) {
  const Node& reduce = match.root();
  const EntryId top = match.tape.inputs(match.id).front();
  const Node& input = match.tape.node(top);
  if (input.size < fewest_elements || reduce.dtype == Dtype::Complex64) return {};
  const auto [op, axes] = reduce.as<ReduceAttributes>();
  const DeviceScope scope(reduce.device);
  for (int axis = static_cast<int>(input.shape.size()); axis-- > 0;) {
    const std::int64_t length = input.shape[axis];
    const bool is_reduced = has_axis(axes, axis);
    if (length == 1 || length > (is_reduced ? longest_reduced_axis : longest_kept_axis)) continue;
    Cone cone(match.tape, top, axis);
    if (!cone.find() || !(is_reduced || cone.repeats_work())) continue;
    if (!is_reduced) {
      Arrays parts;
      for (std::int64_t i = 0; i < length; ++i)
        parts.push_back(make_reduce(op, cone.at(i), reduced_axes(reduce), reduce.device));
      return make_concatenate(parts, axis, reduce.device);
    }
    const Dtype working = working_dtype(reduce.dtype);
    Array total = astype(cone.at(0), working);
    for (std::int64_t i = 1; i < length; ++i)
      total = combine(op, total, astype(cone.at(i), working));
    return astype(make_reduce(op, total, reduced_axes(reduce), reduce.device), reduce.dtype);
  }
  return {};
}

}  // namespace ferrule::detail
