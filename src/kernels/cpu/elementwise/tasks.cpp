#include "kernels/cpu/elementwise/tasks.h"

#include <algorithm>
#include <array>

#include "base/cancellation.h"
#include "kernels/cpu/elementwise/interpreter.h"
#include "kernels/cpu/elementwise/splitting.h"
#include "kernels/cpu/support.h"

namespace ferrule::detail::cpu {
namespace {

/// Partial results lie in the caches of other threads, from which one alone would read them slowly.
constexpr std::int64_t slice_bytes = 16 * kibibyte;

// See Note [Scatters].

void scatter_along_owned_axis(const FusedJob& job) {
  const int axis = job.tiling.owned_axis;
  const std::int64_t step = job.tiling.step(axis);
  const std::int64_t tiles = job.tiles_along(axis);
  const std::int64_t grain = job.tiling.units_per_task / (job.tiling.units / tiles);
  parallel_ranges(tiles, grain, [&](std::int64_t begin, std::int64_t end) {
    FusedJob own = job;
    own.narrow(axis, begin * step, std::min(end * step, job.shape[axis]) - begin * step);
    run_units(own, 0, own.units());
  });
}

void scatter_to_private_tables(const FusedJob& job) {
  const Tiling& tiling = job.tiling;
  const int slot = job.program->scattered;
  const OperandUse& use = job.program->operands[slot];
  const ScatterLoops& loops = use.indexing.loops;
  const std::int64_t spacing = round_up(tiling.table_elements, line_bytes);
  parallel_for(tiling.shares, [&](std::int64_t share) {
    FusedJob own = job;
    if (share > 0) {
      own.operands[slot].data = job.scratch + (share - 1) * spacing * use.size;
      copy_tile(own.operands[slot].data, {0, 1},
                reinterpret_cast<const std::byte*>(&loops.identity), {}, {1, tiling.table_elements},
                use.size);
    }
    run_units(own, tiling.units * share / tiling.shares,
              tiling.units * (share + 1) / tiling.shares);
  });
  const std::int64_t grain = 4 * slice_bytes / (use.size * tiling.shares);
  parallel_ranges(tiling.table_elements, grain, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t share = 1; share < tiling.shares; ++share) {
      const std::byte* const own = job.scratch + ((share - 1) * spacing + begin) * use.size;
      loops.runs({job.operands[slot].data, &begin, own, 0, nullptr, 1}, end - begin);
    }
  });
}

/// Runs a job on the rows of its first axis that its Scatter takes to one share of the table. It
/// copies what those rows load side by side, a batch at a time.
class RowPicker {
 public:
  RowPicker(const FusedJob& job, Share share) : job_(job), batch_(job), share_(share) {
    std::int64_t row_bytes = 0;
    for_each_load([&](int slot, std::int64_t size) { row_bytes += width_of(slot) * size; });
    capacity_ = std::min(block_points, picked_bytes / row_bytes);
    std::byte* next = copies_.data();
    for_each_load([&](int slot, std::int64_t size) {
      std::copy_n(job.operands[slot].strides, job.tiling.rank, strides_[slot].begin());
      strides_[slot][0] = width_of(slot);
      batch_.operands[slot] = {next, strides_[slot].data(), 0, nullptr};
      next += round_up(capacity_ * width_of(slot) * size, line_bytes);
    });
  }

  void run() {
    const int slot = job_.program->scattered;
    const BoundOperand& operand = job_.operands[slot];
    const std::vector<Indexing::Index>& indexing = job_.program->operands[slot].indexing.indices;
    std::array<IndexTile, max_program_indices> indices;
    for (std::size_t i = 0; i < indexing.size(); ++i) {
      const BoundOperand& values = job_.operands[indexing[i].slot];
      indices[i] = {
          values.data, {values.strides[0], 0}, indexing[i].dtype, job_.indexed_axis(slot, i)};
    }
    const TableTile table{operand.data, 0, {0, 1}, 0, std::span(indices).first(indexing.size())};
    std::array<std::int64_t, 2 * block_points> picked;
    std::int64_t count = 0;
    for (std::int64_t first = 0, rows = job_.shape[0]; first < rows; first += block_points) {
      cancellation_point();
      count +=
          pick_rows(&picked[count], table, first, std::min(block_points, rows - first), share_);
      const std::int64_t ready = first + block_points < rows ? round_down(count, capacity_) : count;
      for (std::int64_t i = 0; i < ready; i += capacity_)
        run_batch(&picked[i], std::min(capacity_, ready - i));
      if (ready > 0) std::copy(picked.begin() + ready, picked.begin() + count, picked.begin());
      count -= ready;
    }
  }

 private:
  /// Those that differ from row to row.
  template <typename Visit>
  void for_each_load(const Visit& visit) const {
    for (int slot = 0; slot < std::ssize(job_.program->operands); ++slot) {
      if (job_.operands[slot].strides[0] != 0) visit(slot, job_.program->operands[slot].size);
    }
  }
  [[nodiscard]] std::int64_t width_of(int slot) const {
    return row_width(std::span(job_.shape).first(job_.tiling.rank), job_.operands[slot].strides);
  }

  void run_batch(const std::int64_t* picked, std::int64_t count) {
    for_each_load([&](int slot, std::int64_t size) {
      const BoundOperand& operand = job_.operands[slot];
      const IndexTile rows{reinterpret_cast<const std::byte*>(picked),
                           {1, 0},
                           Dtype::Int64,
                           {job_.shape[0], operand.strides[0]}};
      gather_tile(batch_.operands[slot].data, width_of(slot),
                  {operand.data, 0, {0, 1}, size, {&rows, 1}}, {count, width_of(slot)}, 0);
    });
    batch_.shape[0] = count;
    run_units(batch_, 0, batch_.units());
  }

  const FusedJob& job_;
  FusedJob batch_;
  Share share_;
  std::int64_t capacity_;  ///< In rows.
  std::array<std::array<std::int64_t, max_domain_rank>, max_program_operands> strides_;
  alignas(
      line_bytes) std::array<std::byte, picked_bytes + max_program_operands * line_bytes> copies_;
};

void scatter_to_shares(const FusedJob& job) {
  parallel_for(job.tiling.shares, [&](std::int64_t index) {
    const Share share{static_cast<std::uint32_t>(index),
                      static_cast<std::uint32_t>(job.tiling.shares)};
    if (job.tiling.split == Split::PickedRows) return RowPicker(job, share).run();
    FusedJob own = job;
    own.share = share;
    run_units(own, 0, job.tiling.units);
  });
}

}  // namespace

void run_job(const FusedJob& job) {
  const Tiling& tiling = job.tiling;
  switch (tiling.split) {
    case Split::Units:
      return parallel_ranges(
          tiling.units, tiling.units_per_task,
          [&](std::int64_t begin, std::int64_t end) { run_units(job, begin, end); });
    case Split::Parts:
      parallel_for(tiling.units * tiling.parts, [&](std::int64_t task) {
        const std::int64_t unit = task % tiling.units;
        const std::int64_t part = task / tiling.units;
        const std::int64_t tiles = tiling.tiles_per_unit;
        run_part(job, {unit, unit + 1},
                 {tiles * part / tiling.parts, tiles * (part + 1) / tiling.parts}, part);
      });
      return finish_job(job);
    case Split::OwnedAxis: return scatter_along_owned_axis(job);
    case Split::PrivateTables: return scatter_to_private_tables(job);
    case Split::Shares:
    case Split::PickedRows: return scatter_to_shares(job);
  }
}

void finish_job(const FusedJob& job) {
  const Tiling& tiling = job.tiling;
  const auto unit_bytes = static_cast<std::int64_t>(tiling.scratch_bytes) / tiling.units;
  const std::int64_t slices = ceil_div(unit_bytes, slice_bytes);
  parallel_items(tiling.units * slices, slice_bytes / unit_bytes, [&](std::int64_t task) {
    merge_parts(job, task / slices, task % slices, slices);
  });
  const std::int64_t read_bytes =
      job.program->has_online_sums ? unit_bytes : unit_bytes / tiling.parts;
  parallel_ranges(tiling.units, slice_bytes / read_bytes,
                  [&](std::int64_t begin, std::int64_t end) { finish_parts(job, begin, end); });
}

}  // namespace ferrule::detail::cpu
