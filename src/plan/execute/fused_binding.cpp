#include "plan/execute/fused_binding.h"

#include <bit>
#include <map>
#include <mutex>

#include "base/counters.h"
#include "graph/nodes.h"
#include "kernels/kernel_set.h"
#include "kernels/launches/indexed.h"
#include "kernels/launches/reduce.h"
#include "plan/fusion/lowering.h"
#include "plan/index_checks.h"

namespace ferrule::detail {
namespace {

/// With the squeezed axes of the operand's own level.
Layout layout_of(const Tape& tape, const ProgramOperand& access) {
  const Node& node = tape.node(access.entry);
  if (access.opcode != Opcode::Store || node.kind != Kind::SliceUpdate) {
    return *follow(tape, node, access.path);
  }
  const Layout window = *apply_view(node, node.shape, node.layout);
  const Node& update = tape.node(tape.inputs(access.entry).back());
  return {squeeze(window.strides, update.unit_axes), window.offset};
}

/// The same, into empty strides, with no copies for an operand that is not seen through views.
/// Gives the offset.
std::int64_t lay_out(const Tape& tape, const ProgramOperand& access, Strides& strides) {
  const Node& node = tape.node(access.entry);
  if (!access.path.empty() || node.kind == Kind::SliceUpdate) {
    Layout layout = layout_of(tape, access);
    strides = std::move(layout.strides);
    return layout.offset;
  }
  for (std::size_t axis = 0; axis < node.shape.size(); ++axis) {
    if (!has_axis(node.unit_axes, axis)) strides.push_back(node.layout.strides[axis]);
  }
  return node.layout.offset;
}

void move_to_end(Shape& values, AxisMask axes) {
  Shape moved = squeeze(values, axes);
  for (std::size_t axis = 0; axis < values.size(); ++axis) {
    if (has_axis(axes, axis)) moved.push_back(values[axis]);
  }
  values = std::move(moved);
}

const FusedKernel& copy_kernel(DeviceId device, Dtype dtype) {
  using Key = std::tuple<DeviceType, int, Dtype>;
  static std::mutex mutex;
  static auto* const kernels = new std::map<Key, std::shared_ptr<const FusedKernel>>;
  const std::lock_guard lock(mutex);
  std::shared_ptr<const FusedKernel>& kernel = (*kernels)[{device.type, device.index, dtype}];
  if (!kernel) {
    const Instruction load{.opcode = Opcode::Load, .dtype = dtype, .slot = 0};
    const Instruction store{.opcode = Opcode::Store, .dtype = dtype, .slot = 1, .args = {0}};
    kernel = shared_kernel(device, {{load, store}, 2, 0});
  }
  return *kernel;
}

/// Where a box of an entry's elements starts, counted from its first.
struct Corner {
  EntryId entry;
  std::int64_t offset;
};

void encode_copy(const Binding& binding, const Shape& shape, Corner source, Corner destination) {
  const Node& from = binding.tape.node(source.entry);
  const Node& to = binding.tape.node(destination.entry);
  FusedOperand operands[] = {
      {binding.locate(source.entry, from.layout.offset + source.offset), from.layout.strides},
      {binding.locate(destination.entry, destination.offset), to.layout.strides}};
  FusedLaunch launch{shape, 0, operands, {}};
  Strides* const strides[] = {&operands[0].strides, &operands[1].strides};
  merge_axes(launch.shape, strides, launch.shape.size());
  copy_kernel(to.device, to.dtype).encode(binding.encoder, launch);
}

void encode_copy_around(const Binding& binding, const Window& window, Corner from, Corner to) {
  const Strides& from_strides = binding.tape.node(from.entry).layout.strides;
  const Node& result = binding.tape.node(to.entry);
  Shape box = result.shape;
  for (std::size_t axis = 0; axis < box.size(); ++axis) {
    const auto moved = [&](std::int64_t by) {
      return std::pair(Corner{from.entry, from.offset + by * from_strides[axis]},
                       Corner{to.entry, to.offset + by * result.layout.strides[axis]});
    };
    const std::int64_t end = window.starts[axis] + window.shape[axis];
    for (const auto& [start, length] :
         {std::array<std::int64_t, 2>{0, window.starts[axis]}, {end, box[axis] - end}}) {
      if (length == 0) continue;
      box[axis] = length;
      const auto [source, destination] = moved(start);
      encode_copy(binding, box, source, destination);
    }
    box[axis] = window.shape[axis];
    std::tie(from, to) = moved(window.starts[axis]);
  }
}

}  // namespace

BoundLaunch::BoundLaunch(const Binding& binding, const FusedStep& fused) {
  const Tape& tape = binding.tape;
  const Node& domain = tape.node(fused.domain);
  shape = squeeze(domain.shape, domain.unit_axes);
  if (fused.reduced != 0) move_to_end(shape, fused.reduced);

  SmallVector<Strides*, max_program_operands> strides;
  for (const ProgramOperand& access : fused.operands) {
    FusedOperand& operand = operands_.emplace_back();
    const std::int64_t offset = lay_out(tape, access, operand.strides);
    if (access.level == Level::Row) {
      operand.strides.resize(shape.size(), 0);
    } else if (fused.reduced != 0) {
      move_to_end(operand.strides, fused.reduced);
    }
    if (access.opcode == Opcode::Index) {
      operand.first_index = offset;
    } else {
      operand.data = binding.locate(access.entry, offset);
    }
    strides.push_back(&operand.strides);
  }
  for (const EntryId scalar : fused.scalars)
    scalars_.push_back(tape.node(scalar).as<ConstantAttributes>().bits);

  const std::size_t kept = merge_axes(shape, strides, shape.size() - std::popcount(fused.reduced));
  reduced_rank = static_cast<int>(shape.size() - kept);
  operands = operands_;
  scalars = scalars_;
}

void encode_fused(const Binding& binding, const FusedStep& fused) {
  fused.kernel->encode(binding.encoder, BoundLaunch(binding, fused));
}

void encode_base_of_update(const Binding& binding, EntryId update) {
  const EntryId base = binding.tape.inputs(update).front();
  const Location from = binding.locate(base);
  const Location to = binding.locate(update);
  if (from.buffer == to.buffer && from.offset == to.offset) return;
  const Tape& tape = binding.tape;
  if (!binding.encoder.is_dry_run() && tape[tape.base_of(base)].kind != Kind::Constant)
    update_copies.add();
  const Node& node = tape.node(update);
  if (node.kind == Kind::SliceUpdate) {
    const Window window = window_of(node, tape.node(tape.inputs(update).back()).shape);
    if (is_large_box(window, node.dtype))
      return encode_copy_around(binding, window, {base, 0}, {update, 0});
  }
  encode_copy(binding, node.shape, {base, 0}, {update, 0});
}

void encode_concatenate(const Binding& binding, EntryId id) {
  const Node& node = binding.tape.node(id);
  const int axis = node.as<ConcatenateAttributes>().axis;
  std::int64_t start = 0;
  for (const EntryId part : binding.tape.inputs(id)) {
    const Shape& shape = binding.tape.node(part).shape;
    encode_copy(binding, shape, {part, 0}, {id, start * node.layout.strides[axis]});
    start += shape[axis];
  }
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
  if (out_of_bounds == OutOfBounds::Raise && binding.index_checks != nullptr)
    launch.faults = binding.index_checks->slot_for(id, binding.encoder.device());
  if (is_gather) return binding.kernels.gather(binding.encoder, launch);
  const ScatterOp op = node.as<ScatterAttributes>().op;
  if (op < ScatterOp::Overwrite) launch.combine = {static_cast<ReduceOp>(op), node.dtype};
  launch.is_distinct = op == ScatterOp::OverwriteDistinct;
  binding.kernels.scatter(binding.encoder, launch);
}

void encode_arg_reduce(const Binding& binding, EntryId id) {
  const Node& node = binding.tape.node(id);
  const EntryId input = binding.tape.inputs(id).front();
  const Node& source = binding.tape.node(input);
  const auto [op, axis] = node.as<ArgReduceAttributes>();
  ArgReduceLaunch launch{op,
                         source.dtype,
                         node.shape,
                         binding.operand(input),
                         source.shape[axis],
                         source.layout.strides[axis],
                         binding.locate(id)};
  Strides* const strides[] = {&launch.input.strides};
  merge_axes(launch.shape, strides, launch.shape.size());
  binding.kernels.arg_reduce(binding.encoder, launch);
}

void encode_scan(const Binding& binding, EntryId id) {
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
  binding.kernels.scan(binding.encoder, {shape, binding.locate(binding.tape.inputs(id).front()),
                                         binding.locate(id)});
}

}  // namespace ferrule::detail
