// One launch of a fused program, with its addresses, and a cursor over its tiles.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "kernels/cpu/elementwise/schedule.h"
#include "kernels/cpu/elementwise/tiling.h"

namespace ferrule::detail::cpu {

/// With one that is added for a kept axis, and one that is split for blocks.
inline constexpr int max_domain_rank = max_rank + 2;

struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 1;

  [[nodiscard]] std::int64_t size() const { return end - begin; }
};

struct BoundOperand {
  std::byte* data;              ///< Null for an Index operand.
  const std::int64_t* strides;  ///< A table's indexed axes follow them.
  std::int64_t first;           ///< The offset of the element at (0, ..., 0).
  std::int64_t* faults;
};

struct FusedJob {
  FusedJob() = default;
  /// It leaves out what is not in use, as each line of it may come from another core.
  FusedJob(const FusedJob& other)
      : program(other.program),
        tiling(other.tiling),
        scalars(other.scalars),
        scratch(other.scratch),
        share(other.share),
        first_index(other.first_index) {
    std::copy_n(other.shape.begin(), tiling.rank, shape.begin());
    std::copy_n(other.operands.begin(), program->operands.size(), operands.begin());
  }
  FusedJob& operator=(const FusedJob&) = delete;
  ~FusedJob() = default;

  const CompiledProgram* program;
  Tiling tiling;
  std::array<std::int64_t, max_domain_rank> shape;
  const std::int64_t* scalars;
  std::byte* scratch;            ///< `Tiling::scratch_bytes` of it.
  Share share = {};              ///< Of a Scatter's table. Only the first runs the Stores.
  std::int64_t first_index = 0;  ///< What an ArgReduce gives for the first element of a row.
  std::array<BoundOperand, max_program_operands> operands;

  [[nodiscard]] const Schedule& schedule() const {
    return tiling.multipass ? program->multipass : program->whole;
  }
  [[nodiscard]] std::int64_t tiles_along(int axis) const {
    return ceil_div(shape[axis], tiling.step(axis));
  }
  [[nodiscard]] std::int64_t units() const {
    std::int64_t count = 1;
    for (int axis = 0; axis < tiling.kept_rank; ++axis) count *= tiles_along(axis);
    return count;
  }
  [[nodiscard]] IndexedAxis indexed_axis(int slot, std::size_t index) const {
    const std::int64_t* numbers = operands[slot].strides + tiling.rank + 2 * index;
    return {numbers[0], numbers[1]};
  }

  /// Whether an operand shares its memory with one of a set of others.
  [[nodiscard]] bool overlaps(int slot, std::uint32_t others) const {
    for (; others != 0; others &= others - 1) {
      if (operands[std::countr_zero(others)].data == operands[slot].data) return true;
    }
    return false;
  }
  /// Leaves so many positions of an axis, from `first` on.
  void narrow(int axis, std::int64_t first, std::int64_t count) {
    shape[axis] = count;
    for (std::size_t i = 0; i < program->operands.size(); ++i)
      operands[i].first += first * operands[i].strides[axis];
  }
};

class TileCursor {
 public:
  explicit TileCursor(const FusedJob& job) : job_(job), tiling_(job.tiling) {
    std::fill_n(position_.begin(), tiling_.rank, 0);
  }

  /// Goes to the tile that comes `index`-th along these axes.
  void seek(int begin, int end, std::int64_t index) {
    for (int axis = end - 1; axis >= begin; --axis) {
      position_[axis] = 0;
      if (index == 0) continue;
      const std::int64_t tiles = job_.tiles_along(axis);
      position_[axis] = index % tiles * tiling_.step(axis);
      index /= tiles;
    }
    measure();
  }

  void advance(int begin, int end) {
    for (int axis = end - 1; axis >= begin; --axis) {
      position_[axis] += tiling_.step(axis);
      if (position_[axis] < job_.shape[axis]) break;
      position_[axis] = 0;
    }
    measure();
  }

  /// Of the tile's first element.
  [[nodiscard]] std::int64_t position(int axis) const { return position_[axis]; }
  [[nodiscard]] TileSize size() const { return size_; }
  /// The tile as strided values see it: the groups of its only row count as rows.
  [[nodiscard]] TileSize plane() const { return plane_; }
  [[nodiscard]] bool has_plane_of_groups() const { return tiling_.grouped != 0 && size_.rows == 1; }
  [[nodiscard]] std::int64_t row_values() const {
    return tiling_.reduces_columns() ? size_.rows : size_.columns;
  }
  /// How many elements of each row of the domain it holds.
  [[nodiscard]] std::int64_t terms() const {
    if (tiling_.reduces_columns()) return size_.columns;
    return tiling_.reduces_groups() ? size_.rows * tiling_.group_length : size_.rows;
  }
  [[nodiscard]] TileSize size_at(Level level) const {
    return level == Level::Element ? size_ : TileSize{1, row_values()};
  }

  [[nodiscard]] std::int64_t offset_of(int slot) const {
    const BoundOperand& operand = job_.operands[slot];
    std::int64_t offset = operand.first;
    for (int axis = 0; axis < tiling_.rank; ++axis)
      offset += position_[axis] * operand.strides[axis];
    return offset;
  }
  [[nodiscard]] std::byte* address_of(int slot, std::int64_t size) const {
    return job_.operands[slot].data + offset_of(slot) * size;
  }
  /// Of an operand that `is_grouped`, the step from column to column holds only within a group.
  [[nodiscard]] TileStrides strides_of(int slot, Level level) const {
    const std::int64_t* strides = job_.operands[slot].strides;
    const std::int64_t row = tiling_.row_axis < 0 ? 0 : strides[tiling_.row_axis];
    const std::int64_t column = strides[tiling_.inner_axis];
    if (level == Level::Element) return {row, column};
    return {0, tiling_.reduces_columns() ? row : column};
  }
  [[nodiscard]] bool is_grouped(int slot) const { return (tiling_.grouped >> slot & 1) != 0; }
  [[nodiscard]] GroupStrides group_strides_of(int slot) const {
    const std::int64_t* strides = job_.operands[slot].strides;
    return {strides[tiling_.row_axis], strides[tiling_.column_axis], strides[tiling_.inner_axis]};
  }
  /// How a Row value with this stride lies over the tile.
  [[nodiscard]] TileStrides spread_strides(std::int64_t stride) const {
    return tiling_.reduces_columns() ? TileStrides{stride, 0} : TileStrides{0, stride};
  }

 private:
  void measure() {
    const auto left = [&](int axis) { return job_.shape[axis] - position_[axis]; };
    const std::int64_t groups = std::min(tiling_.groups, left(tiling_.column_axis));
    size_.columns = groups * tiling_.group_length;
    if (tiling_.row_axis >= 0) size_.rows = std::min(tiling_.tile.rows, left(tiling_.row_axis));
    plane_ = has_plane_of_groups() ? TileSize{groups, tiling_.group_length} : size_;
  }

  const FusedJob& job_;
  const Tiling& tiling_;
  std::array<std::int64_t, max_domain_rank> position_;
  TileSize size_;
  TileSize plane_;
};

}  // namespace ferrule::detail::cpu
