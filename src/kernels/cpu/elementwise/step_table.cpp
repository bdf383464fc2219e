#include "kernels/cpu/elementwise/step_table.h"

namespace ferrule::detail::cpu {

StepTable::StepTable(const FusedJob& job, const TileCursor& cursor, Registers& registers,
                     const Step& step)
    : job_(job), cursor_(cursor), step_(step) {
  const Tiling& tiling = job.tiling;
  const std::vector<Indexing::Index>& indices = job.program->operands[step.slot].indexing.indices;
  std::int64_t later_rows =
      step.level == Level::Element && tiling.row_axis >= 0
          ? job.shape[tiling.row_axis] - cursor.position(tiling.row_axis) - cursor.size().rows
          : 0;
  const std::int16_t* arg = &step.args[step.action == Action::Scatter ? 1 : 0];
  for (std::size_t i = 0; i < indices.size(); ++i) {
    const Indexing::Index& index = indices[i];
    IndexTile& tile = indices_[i];
    tile = {nullptr, {}, index.dtype, job.indexed_axis(step.slot, i)};
    if (index.slot >= 0) {
      tile.data = cursor.address_of(index.slot, job.program->operands[index.slot].size);
      tile.strides = cursor.strides_of(index.slot, step.level);
      if (job.overlaps(index.slot, job.program->outputs)) later_rows = 0;
      continue;
    }
    later_rows = 0;
    const auto [data, stride] = registers[*arg].source;
    tile.data = data;
    if (step.level == Level::Row) {
      tile.strides = {0, stride};
    } else if (!registers.is_element(*arg)) {
      tile.strides = cursor.spread_strides(stride);
    } else {
      const bool varies = (index.sources & tiling.vary_by_column) != 0 ||
                          (index.uses_rows && !tiling.reduces_columns());
      tile.strides = {cursor.size().columns * stride, varies ? stride : 0};
    }
    ++arg;
  }
  const BoundOperand& operand = job.operands[step.slot];
  table_ = {operand.data,
            cursor.offset_of(step.slot),
            cursor.strides_of(step.slot, step.level),
            step.size,
            std::span(indices_).first(indices.size()),
            operand.faults,
            later_rows};
}

void StepTable::turn_to_groups() {
  const std::vector<Indexing::Index>& indices = job_.program->operands[step_.slot].indexing.indices;
  for (std::size_t i = 0; i < indices.size(); ++i) {
    std::int64_t& stride = indices_[i].strides.row;
    row_bytes_[i] = stride * static_cast<std::int64_t>(size_of(indices[i].dtype));
    stride = indices[i].slot >= 0 ? cursor_.group_strides_of(indices[i].slot).group
             : stride != 0        ? job_.tiling.group_length
                                  : 0;
  }
  table_.strides.row = cursor_.group_strides_of(step_.slot).group;
  table_.later_rows = 0;
}

void StepTable::go_to_next_row() {
  table_.offset += cursor_.group_strides_of(step_.slot).row;
  for (std::size_t i = 0; i < table_.indices.size(); ++i) indices_[i].data += row_bytes_[i];
}

}  // namespace ferrule::detail::cpu
