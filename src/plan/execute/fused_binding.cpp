#include "plan/execute/fused_binding.h"

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>
#include <numeric>

#include "base/counters.h"
#include "base/sizes.h"
#include "graph/nodes.h"
#include "kernels/kernel_set.h"
#include "kernels/launches/indexed.h"
#include "kernels/launches/reduce.h"
#include "plan/fusion/lowering.h"
#include "plan/index_checks.h"

namespace ferrule::detail {
namespace {

/// It stores a Load or a Scalar.
const FusedKernel& copy_kernel(DeviceId device, Dtype dtype, Opcode source) {
  using Key = std::tuple<DeviceType, int, Dtype, Opcode>;
  static std::mutex mutex;
  static auto* const kernels = new std::map<Key, std::shared_ptr<const FusedKernel>>;
  const std::lock_guard lock(mutex);
  std::shared_ptr<const FusedKernel>& kernel =
      (*kernels)[{device.type, device.index, dtype, source}];
  if (!kernel) {
    const std::int16_t loads = source == Opcode::Load ? 1 : 0;
    const Instruction fetch{.opcode = source, .dtype = dtype, .slot = 0};
    const Instruction store{.opcode = Opcode::Store, .dtype = dtype, .slot = loads, .args = {0}};
    kernel = shared_kernel(device, {{fetch, store}, loads + 1, 1 - loads});
  }
  return *kernel;
}

std::int64_t offset_at(const Layout& layout, const Shape& point) {
  return std::inner_product(point.begin(), point.end(), layout.strides.begin(), layout.offset);
}

/// Writes boxes of one result, which do not overlap.
class BoxWriter {
 public:
  BoxWriter(const Binding& binding, EntryId result) : binding_(binding), result_(result) {}

  /// The box lies at `from` in the source, and at `to` in the result.
  void copy(const Shape& shape, EntryId source, const Shape& from, const Shape& to) {
    add(shape, {operand_at(source, from), operand_at(result_, to)});
  }
  void fill(const Shape& shape, const Shape& to) { add(shape, {operand_at(result_, to)}); }

  /// With the bits that it fills them with, if it does.
  void encode(std::span<const std::uint64_t> constant = {}) {
    std::vector<FusedLaunch> launches;
    launches.reserve(boxes_.size());
    for (const Box& box : boxes_) launches.push_back({box.shape, 0, box.operands, constant});
    const Node& node = binding_.tape.node(result_);
    copy_kernel(node.device, node.dtype, constant.empty() ? Opcode::Load : Opcode::Scalar)
        .encode_all(binding_.encoder, launches);
  }

 private:
  struct Box {
    Shape shape;
    SmallVector<FusedOperand, 2> operands;
  };

  [[nodiscard]] FusedOperand operand_at(EntryId entry, const Shape& corner) const {
    const Layout& layout = binding_.tape.node(entry).layout;
    return {binding_.locate(entry, offset_at(layout, corner)), layout.strides};
  }

  void add(const Shape& shape, SmallVector<FusedOperand, 2> operands) {
    Box& box = boxes_.emplace_back(Box{shape, std::move(operands)});
    SmallVector<Strides*, 2> strides;
    for (FusedOperand& operand : box.operands) strides.push_back(&operand.strides);
    merge_axes(box.shape, strides, box.shape.size());
  }

  const Binding& binding_;
  const EntryId result_;
  std::vector<Box> boxes_;
};

/// Calls `visit(corner, shape)` for the boxes of an array that an update leaves as they are, or, if
/// those are not worth a launch each, for all of it.
template <typename Visit>
void for_each_kept_box(const Tape& tape, EntryId update, const Visit& visit) {
  const Node& node = tape.node(update);
  Shape corner(node.shape.size(), 0);
  Shape box = node.shape;
  const std::size_t fewest_bytes = node.device == cpu ? 64 * kibibyte : 4 * mebibyte;
  if (node.kind != Kind::SliceUpdate ||
      tape.node(tape.inputs(update).back()).size_bytes() < fewest_bytes)
    return visit(corner, box);
  const Window window = window_of_part(tape, update, 1);
  if (window.steps != Shape(box.size(), 1)) return visit(corner, box);
  for (std::size_t axis = 0; axis < box.size(); ++axis) {
    const std::int64_t end = window.starts[axis] + window.shape[axis];
    for (const auto& [start, length] :
         {std::array<std::int64_t, 2>{0, window.starts[axis]}, {end, box[axis] - end}}) {
      corner[axis] = start;
      box[axis] = length;
      if (length != 0) visit(corner, box);
    }
    corner[axis] = window.starts[axis];
    box[axis] = window.shape[axis];
  }
}

Location faults_of(const Binding& binding, EntryId id) {
  const bool raises = binding.tape.node(id).places().out_of_bounds == OutOfBounds::Raise;
  return raises && binding.index_checks != nullptr
             ? binding.index_checks->slot_for(id, binding.encoder.device())
             : Location{};
}

}  // namespace

BoundLaunch::BoundLaunch(const Binding& binding, const FusedStep& fused) {
  const StepLayout layout = *lay_out(binding.tape, fused);
  shape = layout.shape;
  bind(binding, fused, layout, {});
}

BoundLaunch::BoundLaunch(const Binding& binding, const FusedStep& fused, const StepLayout& layout,
                         const Shape& corner, const Shape& cell) {
  shape = cell;
  bind(binding, fused, layout, corner);
}

void BoundLaunch::bind(const Binding& binding, const FusedStep& fused, const StepLayout& layout,
                       const Shape& corner) {
  const Tape& tape = binding.tape;
  SmallVector<Strides*, max_program_operands> strides;
  for (const StepLayout::Place& place : layout.places) {
    if (place.slot != operands_.size() || !place.holds_at(corner)) continue;
    const ProgramOperand& access = fused.operands[place.slot];
    FusedOperand& operand = operands_.emplace_back();
    operand.strides = place.layout.strides;
    strides.push_back(&operand.strides);
    if (access.opcode == Opcode::Index) {
      operand.first_index = offset_at(place.layout, corner);
      continue;
    }
    operand.data = binding.locate(place.array, offset_at(place.layout, corner));
    if (access.opcode != Opcode::Gather && access.opcode != Opcode::Scatter) continue;
    const Node& table = tape.node(place.array);
    const IndexedAxis* const first = indexed_axes_.end();
    for (const int axis : tape.node(access.entry).places().indexed_axes)
      indexed_axes_.push_back({table.shape[axis], table.layout.strides[axis]});
    operand.indexed_axes = {first, indexed_axes_.end()};
    operand.faults = faults_of(binding, access.entry);
  }
  for (const EntryId scalar : fused.scalars)
    scalars_.push_back(tape.node(scalar).as<ConstantAttributes>().bits);

  const std::size_t kept = merge_axes(shape, strides, layout.kept_rank);
  reduced_rank = static_cast<int>(shape.size() - kept);
  operands = operands_;
  scalars = scalars_;
}

void encode_fused(const Binding& binding, const FusedStep& fused) {
  if (!fused.is_piecewise)
    return fused.kernel->encode(binding.encoder, BoundLaunch(binding, fused));
  const StepLayout layout = *lay_out(binding.tape, fused);
  std::deque<BoundLaunch> cells;
  for (std::size_t number = 0;; ++number) {
    Shape corner;
    Shape cell;
    std::size_t left = number;
    for (const Shape& cuts : layout.cuts) {
      const std::size_t index = left % (cuts.size() - 1);
      left /= cuts.size() - 1;
      corner.push_back(cuts[index]);
      cell.push_back(cuts[index + 1] - cuts[index]);
    }
    if (left != 0) break;
    cells.emplace_back(binding, fused, layout, corner, cell);
  }
  fused.kernel->encode_all(binding.encoder, std::vector<FusedLaunch>(cells.begin(), cells.end()));
}

void encode_base_of_update(const Binding& binding, const Step& update) {
  const Tape& tape = binding.tape;
  const EntryId base = tape.inputs(update.root).front();
  BoxWriter writer(binding, update.root);
  if (update.fills_base) {
    for_each_kept_box(tape, update.root,
                      [&](const Shape& corner, const Shape& box) { writer.fill(box, corner); });
    return writer.encode(
        {&tape.node(binding.plan.value_of[base]).as<ConstantAttributes>().bits, 1});
  }
  const Location from = binding.locate(base);
  const Location to = binding.locate(update.root);
  if (from.buffer == to.buffer && from.offset == to.offset) return;
  if (!binding.encoder.is_dry_run()) update_copies.add();
  for_each_kept_box(tape, update.root, [&](const Shape& corner, const Shape& box) {
    writer.copy(box, base, corner, corner);
  });
  writer.encode();
}

void encode_concatenate(const Binding& binding, const Step& step) {
  for (const FusedStep& part : step.parts) encode_fused(binding, part);
  if (!step.parts.empty()) return;
  const int axis = binding.tape.node(step.root).as<ConcatenateAttributes>().axis;
  BoxWriter writer(binding, step.root);
  Shape corner(binding.tape.node(step.root).shape.size(), 0);
  for (const EntryId part : binding.tape.inputs(step.root)) {
    const Shape& shape = binding.tape.node(part).shape;
    writer.copy(shape, part, {}, corner);
    corner[axis] += shape[axis];
  }
  writer.encode();
}

void encode_indexed(const Binding& binding, EntryId id) {
  const Tape& tape = binding.tape;
  const Node& node = tape.node(id);
  const std::span<const EntryId> inputs = tape.inputs(id);
  const bool is_gather = node.kind == Kind::Gather;
  const EntryId table_entry = is_gather ? inputs[0] : id;
  const EntryId items = is_gather ? id : inputs[1];
  const Node& table = tape.node(table_entry);

  IndexedLaunch launch{size_of(node.dtype),
                       tape.node(items).shape,
                       {binding.locate(table_entry), {}},
                       binding.operand(items),
                       {}};
  SmallVector<IndexOperand, 4> indices;
  const int* axis = node.places().indexed_axes.begin();
  for (const EntryId entry : inputs.subspan(is_gather ? 1 : 2)) {
    const Node& index = tape.node(entry);
    indices.push_back({{binding.locate(entry),
                        broadcast_strides(index.shape, index.layout.strides, launch.shape.size())},
                       index.dtype,
                       table.shape[*axis],
                       table.layout.strides[*axis]});
    ++axis;
  }
  for (const int walked : node.places().walked_axes) {
    const bool moves = walked >= 0 && table.shape[walked] != 1;
    launch.table.strides.push_back(moves ? table.layout.strides[walked] : 0);
  }

  SmallVector<Strides*, 6> strides{&launch.table.strides, &launch.items.strides};
  for (IndexOperand& index : indices) strides.push_back(&index.values.strides);
  merge_axes(launch.shape, strides, launch.shape.size());
  launch.indices = indices;
  const OutOfBounds out_of_bounds = node.places().out_of_bounds;
  if (is_gather && out_of_bounds == OutOfBounds::Fill) launch.fill = repeated_nan(node.dtype);
  launch.faults = faults_of(binding, id);
  if (is_gather) return binding.kernels.gather(binding.encoder, launch);
  const ScatterOp op = node.as<ScatterAttributes>().op;
  if (op < ScatterOp::Overwrite) launch.combine = {static_cast<ReduceOp>(op), node.dtype};
  launch.is_distinct = op == ScatterOp::OverwriteDistinct;
  binding.kernels.scatter(binding.encoder, launch);
}

void encode_scan(const Binding& binding, const Step& step) {
  const EntryId id = step.root;
  const Node& node = binding.tape.node(id);
  const auto& scan = node.as<ScanAttributes>();
  const std::int64_t* axis = node.shape.begin() + scan.axis;
  const ScanShape shape{scan.op,
                        node.dtype,
                        scan.reverse,
                        scan.inclusive,
                        element_count(Shape(node.shape.begin(), axis)),
                        *axis,
                        element_count(Shape(axis + 1, node.shape.end()))};
  const EntryId input = step.fused ? id : binding.tape.inputs(id).front();
  const ScanLaunch launch{shape, binding.locate(input), binding.locate(id)};
  if (const FusedStep* fused = step.fused ? &*step.fused : nullptr) {
    const int slot = static_cast<int>(fused->operands.size()) - 1;
    if (!fused->is_piecewise && step.writes.size() == 1 &&
        binding.kernels.scan_with_prologue(binding.encoder, launch,
                                           {*fused->kernel, BoundLaunch(binding, *fused), slot}))
      return;
    encode_fused(binding, *fused);
  }
  binding.kernels.scan(binding.encoder, launch);
}

}  // namespace ferrule::detail
