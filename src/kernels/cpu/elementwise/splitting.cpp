#include "kernels/cpu/elementwise/splitting.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <vector>

#include "kernels/cpu/support.h"

namespace ferrule::detail::cpu {
namespace {

// Measured on Zen 5.
/// The least work, in additions, that pays for handing a task to another thread.
constexpr std::int64_t task_cost = 96 * 1024;
/// How many tasks a reduction with few results is cut into, at the most, or a scatter to a small
/// table.
constexpr std::int64_t split_tasks = 32;
constexpr std::int64_t most_private_bytes = 2 * mebibyte;
/// A thread updates single elements of a smaller table faster than it can pass over the others'.
constexpr std::int64_t least_shared_bytes = mebibyte;

/// See Note [Scatters].
class ScatterSplitter {
 public:
  ScatterSplitter(Tiling& tiling, const CompiledProgram& program, const FusedLaunch& launch)
      : tiling_(tiling),
        program_(program),
        launch_(launch),
        use_(program.operands[program.scattered]),
        table_(launch.operands[program.scattered]) {
    for (int axis = 0; axis < tiling.rank; ++axis) {
      if (table_.strides[axis] == 0) continue;
      axes_.push_back({launch.shape[axis], table_.strides[axis]});
      const std::int64_t tiles = ceil_div(launch.shape[axis], tiling.step(axis));
      if (tiles > owned_tiles_ && owned_tiles_ < split_tasks)
        owned_tiles_ = tiles, tiling.owned_axis = axis;
    }
    axes_.insert(axes_.end(), table_.indexed_axes.begin(), table_.indexed_axes.end());
    for (const IndexedAxis& axis : axes_) elements_ *= axis.size;
  }

  void run(std::int64_t tasks) {
    // Only private tables change the order of the updates, so the pool has no say in that choice.
    if (const std::int64_t tables = owned_tiles_ < 8 ? private_tables(tasks) : 1; tables > 1) {
      tiling_.split = Split::PrivateTables;
      tiling_.shares = tables;
      tiling_.table_elements = elements_;
      tiling_.scratch_bytes = product(tables - 1, round_up(elements_, line_bytes), use_.size);
      return;
    }
    const std::int64_t run =
        tiling_.indexes_by_groups ? tiling_.group_length : tiling_.tile.columns;
    const bool has_long_runs = is_in_runs() && run * use_.size >= line_bytes;
    const bool can_share =
        (has_long_runs || elements_ * use_.size >= least_shared_bytes) && !stores_in_place();
    tiling_.shares = std::min<std::int64_t>(tasks, pool_size());
    if (owned_tiles_ >= (can_share ? 2 * pool_size() : 2)) {
      tiling_.split = Split::OwnedAxis;
    } else if (can_share && tiling_.shares > 1) {
      tiling_.split = can_pick_rows() ? Split::PickedRows : Split::Shares;
    } else {
      tiling_.units_per_task = tiling_.units;
    }
  }

 private:
  [[nodiscard]] std::int64_t private_tables(std::int64_t tasks) {
    const ScatterOp op = use_.indexing.op;
    // A complex infinity times 1 has a NaN in it.
    if (op >= ScatterOp::Overwrite ||
        (op == ScatterOp::Product && use_.dtype == Dtype::Complex64) || !is_dense())
      return 1;
    // A table should take far more updates than it has elements to clear and to combine.
    const std::int64_t worth = element_count(launch_.shape) / ((is_in_runs() ? 8 : 2) * elements_);
    const std::int64_t most = std::min({tasks, split_tasks, tiling_.units, worth,
                                        1 + most_private_bytes / (elements_ * use_.size)});
    return static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(most)));
  }

  [[nodiscard]] bool is_dense() {
    std::ranges::sort(axes_, {}, &IndexedAxis::stride);
    std::int64_t next = 1;
    for (const IndexedAxis& axis : axes_) {
      if (axis.size > 1 && axis.stride != next) return false;
      next *= axis.size;
    }
    return true;
  }

  [[nodiscard]] bool is_in_runs() const {
    return table_.strides[tiling_.inner_axis] == 1 &&
           std::ranges::all_of(use_.indexing.indices, [&](const Indexing::Index& index) {
             return (index.sources & tiling_.vary_by_column) == 0;
           });
  }

  /// Whether one thread would overwrite what others have yet to read.
  [[nodiscard]] bool stores_in_place() const {
    for (std::uint32_t rest = program_.outputs; rest != 0; rest &= rest - 1) {
      if (shares_its_memory(launch_, std::countr_zero(rest))) return true;
    }
    return false;
  }

  /// It pays only if there is something to compute. The indices must vary along the first axis
  /// alone, and nothing but Loads may.
  [[nodiscard]] bool can_pick_rows() const {
    const auto width_of = [&](std::size_t slot) {
      return row_width(launch_.shape, launch_.operands[slot].strides.data());
    };
    const auto suits = [&](const Indexing::Index& index) {
      return index.slot >= 0 && width_of(index.slot) == 1;
    };
    if (tiling_.row_axis != 0 || !std::ranges::all_of(use_.indexing.indices, suits)) return false;
    std::int64_t row_bytes = 0;
    bool computes = program_.ops_per_element > 0;
    for (std::size_t i = 0; i < launch_.operands.size(); ++i) {
      const OperandUse& use = program_.operands[i];
      const Strides& strides = launch_.operands[i].strides;
      computes |= use.opcode == Opcode::Gather;
      if (strides[0] == 0) continue;
      if (use.opcode != Opcode::Load || *std::ranges::min_element(strides) < 0 ||
          width_of(i) > element_count(launch_.shape) / launch_.shape[0])
        return false;
      row_bytes += width_of(i) * use.size;
    }
    return computes && program_.outputs == 0 && row_bytes > 0 && row_bytes <= picked_bytes;
  }

  Tiling& tiling_;
  const CompiledProgram& program_;
  const FusedLaunch& launch_;
  const OperandUse& use_;
  const FusedOperand& table_;
  std::vector<IndexedAxis> axes_;  ///< Those of the table that the launch moves along.
  std::int64_t elements_ = 1;
  std::int64_t owned_tiles_ = 1;
};

}  // namespace

std::int64_t row_width(std::span<const std::int64_t> shape, const std::int64_t* strides) {
  std::int64_t width = 1;
  for (std::size_t axis = 1; axis < shape.size(); ++axis)
    width += (shape[axis] - 1) * std::abs(strides[axis]);
  return width;
}

void split_into_parts(Tiling& tiling, const CompiledProgram& program, std::int64_t parts) {
  if (parts <= 1) return;
  tiling.split = Split::Parts;
  tiling.parts = parts;
  tiling.scratch_bytes =
      product(tiling.units, program.multipass.partial_registers, parts, tiling.partial_bytes);
}

void split_into_tasks(Tiling& tiling, const CompiledProgram& program, const FusedLaunch& launch) {
  const std::int64_t tasks = element_count(launch.shape) / (task_cost / program.cost_per_element);
  tiling.units_per_task =
      tasks > 1 ? std::max<std::int64_t>(1, tiling.units / tasks) : tiling.units;
  if (tiling.transposes_in_tiles) tiling.units_per_task = 1;  // They wait for memory.
  if (tasks <= 1) return;
  if (program.scattered >= 0 &&
      program.operands[program.scattered].indexing.op != ScatterOp::OverwriteDistinct)
    return ScatterSplitter(tiling, program, launch).run(tasks);
  if (!tiling.multipass || program.passes > 1 || program.reduce_count == 0) return;
  std::int64_t length = 1;
  for (int axis = tiling.kept_rank; axis < tiling.rank; ++axis) length *= launch.shape[axis];
  // A part should read far more than the partial results that it writes.
  const std::int64_t most =
      std::min({std::min(tasks, split_tasks) / tiling.units, tiling.tiles_per_unit,
                length / (48 * program.multipass.partial_registers)});
  split_into_parts(tiling, program,
                   static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(most))));
}

}  // namespace ferrule::detail::cpu
