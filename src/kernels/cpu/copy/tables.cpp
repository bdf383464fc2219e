#include "kernels/cpu/copy/tables.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>

#include "kernels/cpu/support.h"

namespace ferrule::detail::cpu {
namespace {

/// A part of a tile, of at most `block_points`.
struct Block {
  std::int64_t row;
  std::int64_t column;
  TileSize size;

  [[nodiscard]] std::int64_t offset_in(TileStrides strides) const {
    return row * strides.row + column * strides.column;
  }
};

template <typename Visit>
void for_each_block(TileSize size, const Visit& visit) {
  const std::int64_t columns = std::min(size.columns, block_points);
  const std::int64_t rows = size.count() <= block_points ? size.rows : block_points / columns;
  for (std::int64_t row = 0; row < size.rows; row += rows) {
    for (std::int64_t column = 0; column < size.columns; column += columns) {
      visit(Block{row,
                  column,
                  {std::min(rows, size.rows - row), std::min(columns, size.columns - column)}});
    }
  }
}

/// Where each of a block's points is in the table, with its indices clamped.
class Places {
 public:
  Places(const TableTile& table, const Block& block) {
    if (table.indices.empty()) {
      static constexpr std::int32_t zero = 0;
      add<std::int32_t, true>(
          table, {reinterpret_cast<const std::byte*>(&zero), {}, Dtype::Int32, {1, 0}}, block);
    }
    for (const IndexTile& index : table.indices) {
      visit_index(index.dtype, [&]<typename Index>(std::type_identity<Index>) {
        &index == table.indices.data() ? add<Index, true>(table, index, block)
                                       : add<Index, false>(table, index, block);
      });
    }
  }

  [[nodiscard]] bool is_inside(std::int64_t point) const {
    return are_all_inside || inside_[point];
  }

  /// As `keep_owned`, and only those that are inside.
  std::int64_t keep(std::int64_t* numbers, std::int64_t count, Share share) {
    if (are_all_inside) return keep_owned(offsets.data(), numbers, 0, count, share);
    std::int64_t kept = 0;
    for (std::int64_t point = 0; point < count; ++point) {
      const std::int64_t offset = offsets[kept] = offsets[point];
      numbers[kept] = point;
      kept += static_cast<int>(inside_[point]) & static_cast<int>(share.owns(offset));
    }
    return kept;
  }

  std::array<std::int64_t, block_points + runs_ahead> offsets;
  bool are_all_inside = true;

 private:
  template <typename Index, bool IsFirst>
  void add(const TableTile& table, const IndexTile& index, const Block& block) {
    TileSize size = block.size;
    TileStrides walk = table.strides;
    TileStrides steps = index.strides;
    if (size.columns == 1) {
      size = {1, size.rows}, walk = {0, walk.row}, steps = {0, steps.row};
    } else if (walk.row == size.columns * walk.column && steps.row == size.columns * steps.column) {
      size = {1, size.count()};
    }
    const IndexedAxis axis = index.axis;
    const Index* values =
        reinterpret_cast<const Index*>(index.data) + block.offset_in(index.strides);
    std::int64_t start = table.offset + block.offset_in(table.strides);
    for (std::int64_t row = 0; row < size.rows; ++row, values += steps.row, start += walk.row) {
      std::int64_t point = row * size.columns;
      const std::int64_t end = point + size.columns;
      std::int64_t walked = start;
      const Index* next = values;
      // Mostly, all are in range as they stand.
      if (steps.column > 0 && steps.column <= 4 && size.columns >= 16) {
        std::array<Index, block_points + runs_ahead> dense;
        const auto* line = reinterpret_cast<const std::byte*>(next);
        if (steps.column > 1) {
          copy_tile(reinterpret_cast<std::byte*>(dense.data()), {0, 1}, line, {0, steps.column},
                    {1, size.columns}, sizeof(Index));
          line = reinterpret_cast<const std::byte*>(dense.data());
        }
        const std::int64_t taken = locate_in_range(&offsets[point], {line, {}, index.dtype, axis},
                                                   walked, walk.column, !IsFirst, size.columns);
        point += taken, next += taken * steps.column, walked += taken * walk.column;
      }
      for (; point < end; ++point, next += steps.column, walked += walk.column) {
        const std::int64_t value = *next;
        if (static_cast<std::uint64_t>(value) >= static_cast<std::uint64_t>(axis.size)) break;
        offsets[point] = (IsFirst ? walked : offsets[point]) + value * axis.stride;
      }
      if (point == end) continue;
      if (std::exchange(are_all_inside, false)) inside_.fill(true);
      // It has no branches, as a mask's scatter has indices out of range at random.
      std::int64_t outside = 0;  // Which is always in range.
      for (; point < end; ++point, next += steps.column, walked += walk.column) {
        const std::int64_t value = *next;
        const std::int64_t wrapped = value + (axis.size & value >> 63);
        const std::int64_t clamped = std::min(wrapped & ~(wrapped >> 63), axis.size - 1);
        outside = clamped == wrapped ? outside : value;
        offsets[point] = (IsFirst ? walked : offsets[point]) + clamped * axis.stride;
        inside_[point] &= clamped == wrapped;
      }
      if (outside != 0 && table.faults != nullptr) {
        std::atomic_ref(table.faults[&index - table.indices.data()])
            .store(outside, std::memory_order_relaxed);
      }
    }
  }

  std::array<bool, block_points + runs_ahead> inside_;  ///< Unless `are_all_inside`.
};

/// A block of the first points of a tile's rows, and some of those that follow it.
Block with_later_rows(Block block, const TableTile& table, std::int64_t rows) {
  block.size.rows = std::min(block.size.rows + runs_ahead, rows + table.later_rows - block.row);
  return block;
}

template <std::int64_t Size>
void gather_block(std::byte* to, std::int64_t to_stride, const TableTile& table, const Block& block,
                  std::uint64_t fill) {
  const Places places(table, block);
  const TileSize size =
      to_stride == block.size.columns ? TileSize{1, block.size.count()} : block.size;
  const std::byte* const data = table.data;
  for (std::int64_t row = 0; row < size.rows; ++row, to += to_stride * Size) {
    const std::int64_t first = row * size.columns;
    for (std::int64_t i = 0; i < size.columns; ++i)
      std::memcpy(to + i * Size, data + places.offsets[first + i] * Size, Size);
    for (std::int64_t i = 0; fill != 0 && !places.are_all_inside && i < size.columns; ++i) {
      if (!places.is_inside(first + i)) std::memcpy(to + i * Size, &fill, Size);
    }
  }
}

void gather_elements(std::byte* to, std::int64_t to_stride, const TableTile& table,
                     const Block& block, std::uint64_t fill) {
  visit_width(table.element_bytes, [&]<typename T>(std::type_identity<T>) {
    gather_block<sizeof(T)>(to, to_stride, table, block, fill);
  });
}

/// The block has the first point of each row.
void gather_rows(std::byte* to, std::int64_t to_stride, const TableTile& table, const Block& block,
                 TileSize tile, std::uint64_t fill) {
  const std::int64_t length = tile.columns;
  const std::int64_t size = table.element_bytes;
  const std::int64_t rows = block.size.rows;
  if (table.strides.column == 0) {
    std::array<std::byte, block_points * sizeof(std::uint64_t)> column;
    gather_elements(column.data(), 1, table, block, fill);
    return copy_tile(to, {to_stride, 1}, column.data(), {1, 0}, {rows, length}, size);
  }
  const Block known = with_later_rows(block, table, tile.rows);
  const Places places(table, known);
  const auto copy_row = [&](std::int64_t row, const void* from, std::int64_t stride) {
    copy_tile(to + row * to_stride * size, {0, 1}, static_cast<const std::byte*>(from), {0, stride},
              {1, length}, size);
  };
  if (table.strides.column == 1) {
    gather_runs(to, to_stride * size, table.data, std::span(places.offsets).first(known.size.rows),
                {rows, length}, size);
  } else {
    for (std::int64_t row = 0; row < rows; ++row)
      copy_row(row, table.data + places.offsets[row] * size, table.strides.column);
  }
  for (std::int64_t row = 0; fill != 0 && !places.are_all_inside && row < rows; ++row) {
    if (!places.is_inside(row)) copy_row(row, &fill, 0);
  }
}

/// Gathers long rows by one index in a single loop. False at an index that needs more care.
bool gather_plainly(std::byte* to, std::int64_t to_stride, const TableTile& table,
                    const Block& block) {
  if (table.indices.size() != 1) return false;
  IndexTile index = table.indices[0];
  TableTile line = table;
  line.indices = {&index, 1};
  TileSize size = block.size;
  if (to_stride == size.columns && table.strides.row == size.columns * table.strides.column &&
      index.strides.row == size.columns * index.strides.column)
    size = {1, size.count()};
  if (size.columns < 16) return false;
  const auto index_bytes = static_cast<std::int64_t>(size_of(index.dtype));
  index.data += block.offset_in(index.strides) * index_bytes;
  line.offset += block.offset_in(table.strides);
  // The result may lie over the indices, which are needed again if one is out of range.
  const bool is_in_place = index.data == to;
  for (std::int64_t row = 0; row < size.rows; ++row, to += to_stride * table.element_bytes) {
    if (is_in_place || gather_in_range(to, line, size.columns) != size.columns) return false;
    index.data += index.strides.row * index_bytes;
    line.offset += table.strides.row;
  }
  return true;
}

}  // namespace

bool TableTile::is_indexed_by_rows() const {
  return std::ranges::all_of(indices,
                             [](const IndexTile& index) { return index.strides.column == 0; });
}

void gather_tile(std::byte* to, std::int64_t to_stride, const TableTile& table, TileSize size,
                 std::uint64_t fill) {
  const bool by_rows =
      table.is_indexed_by_rows() && size.columns > 1 &&
      (table.strides.column == 0 || table.strides.column == 1 || size.columns >= 16);
  for_each_block({size.rows, by_rows ? 1 : size.columns}, [&](const Block& block) {
    std::byte* const corner = to + block.offset_in({to_stride, 1}) * table.element_bytes;
    if (by_rows) return gather_rows(corner, to_stride, table, block, size, fill);
    if (!gather_plainly(corner, to_stride, table, block))
      gather_elements(corner, to_stride, table, block, fill);
  });
}

const std::byte* find_first(const TableTile& table) {
  const Places places(table, {0, 0, {1, 1}});
  return places.is_inside(0) ? table.data + places.offsets[0] * table.element_bytes : nullptr;
}

void scatter_tile(const TableTile& table, const std::byte* items, TileStrides item_strides,
                  TileSize size, const ScatterLoops& loops, Share share) {
  const bool in_runs = table.is_in_runs();
  const TileSize points{size.rows, in_runs ? 1 : size.columns};
  const std::int64_t item_stride = points.columns == 1 ? item_strides.row : item_strides.column;
  const auto scatter_block = [&](const Block& block) {
    const Block known = in_runs ? with_later_rows(block, table, size.rows) : block;
    Places places(table, known);
    Updates updates{table.data,
                    places.offsets.data(),
                    items + block.offset_in(item_strides) * table.element_bytes,
                    item_stride,
                    nullptr,
                    block.size.count(),
                    known.size.count()};
    std::array<std::int64_t, block_points + runs_ahead> picked;
    if (!places.are_all_inside || share.count > 1) {
      updates.picked = picked.data();
      updates.known = places.keep(picked.data(), updates.known, share);
      updates.count =
          std::lower_bound(picked.data(), picked.data() + updates.known, updates.count) -
          picked.data();
    }
    in_runs ? loops.runs(updates, size.columns) : loops.elements(updates);
  };
  if (points.columns == 1 || item_strides.row == points.columns * item_strides.column)
    return for_each_block(points, scatter_block);
  for (std::int64_t row = 0; row < size.rows; ++row) {
    for_each_block({1, size.columns}, [&](const Block& block) {
      scatter_block({row, block.column, block.size});
    });
  }
}

std::int64_t pick_rows(std::int64_t* picked, const TableTile& table, std::int64_t first,
                       std::int64_t count, Share share) {
  Places places(table, {first, 0, {count, 1}});
  return keep_owned(places.offsets.data(), picked, first, count, share);
}

}  // namespace ferrule::detail::cpu
