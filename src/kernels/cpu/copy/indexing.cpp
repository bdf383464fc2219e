// Gathers and scatters that are no part of a fused program. Their tiles lie along the last two
// axes.
#include <algorithm>

#include "base/cancellation.h"
#include "ferrule/small_vector.h"
#include "kernels/cpu/copy/tables.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/support.h"
#include "kernels/launches/indexed.h"

namespace ferrule::detail::cpu {
namespace {

/// The size of a tile, and the least that pays for handing a task to another thread.
constexpr std::int64_t tile_elements = 16 * 1024;
static_assert(tile_elements * sizeof(std::uint64_t) <= workspace_bytes);

/// A launch is a list of numbers: this, the dtype, size and stride of each index's axis, the shape,
/// and the strides of the table, the items and each index. The arguments are those buffers, any
/// faults, and the list.
struct Header {
  std::int64_t is_distinct;
  std::int64_t has_faults;
  std::uint64_t fill;
  std::int64_t element_bytes;
  std::int64_t rank;  ///< At least 2.
  std::int64_t index_count;
  ScatterLoops loops;  ///< Null for a gather.
};
constexpr std::size_t header_numbers = sizeof(Header) / sizeof(std::int64_t);
using Numbers = SmallVector<std::int64_t, max_inline_bytes / sizeof(std::int64_t)>;

class Mover {
 public:
  Mover(const Launch& launch, const std::int64_t* numbers)
      : launch_(launch), axes_(numbers + header_numbers) {
    std::memcpy(static_cast<void*>(&header_), numbers, sizeof(header_));
    shape_ = axes_ + 3 * header_.index_count;
    row_axis_ = header_.rank - 2;
    tile_.columns = std::min(shape_[row_axis_ + 1], tile_elements);
    tile_.rows = std::min(shape_[row_axis_], tile_elements / tile_.columns);
  }

  void run() const {
    std::int64_t tiles = 1;
    for (std::int64_t axis = 0; axis < header_.rank; ++axis) tiles *= tiles_along(axis);
    const auto move_tiles = [&](std::int64_t begin, std::int64_t end, Share share = {}) {
      for (std::int64_t tile = begin; tile < end; ++tile) {
        if (tile % 1024 == 1023) cancellation_point();
        move_tile(tile, share);
      }
    };
    const std::int64_t grain = tile_elements / (tile_.count() + 64);
    if (!scatters() || header_.is_distinct != 0) return parallel_ranges(tiles, grain, move_tiles);

    // One thread makes all the writes to an element, so they come in the same order in every run.
    if (stride(0, 0) != 0) {
      const std::int64_t each = tiles / tiles_along(0);
      return parallel_ranges(
          tiles_along(0), grain / each,
          [&](std::int64_t begin, std::int64_t end) { move_tiles(begin * each, end * each); });
    }
    bool has_long_runs = strides_of(0).column == 1 && tile_.columns >= 16;
    for (std::int64_t i = 0; i < header_.index_count; ++i)
      has_long_runs &= strides_of(2 + i).column == 0;
    const auto shares = static_cast<std::uint32_t>(
        has_long_runs
            ? std::clamp<std::int64_t>(tiles * tile_.count() / tile_elements, 1, pool_size())
            : 1);
    parallel_for(shares, [&](std::int64_t share) {
      move_tiles(0, tiles, {static_cast<std::uint32_t>(share), shares});
    });
  }

 private:
  [[nodiscard]] bool scatters() const { return header_.loops.elements != nullptr; }
  [[nodiscard]] std::int64_t step(std::int64_t axis) const {
    return axis < row_axis_ ? 1 : axis == row_axis_ ? tile_.rows : tile_.columns;
  }
  [[nodiscard]] std::int64_t tiles_along(std::int64_t axis) const {
    return ceil_div(shape_[axis], step(axis));
  }
  [[nodiscard]] std::int64_t stride(std::int64_t operand, std::int64_t axis) const {
    return shape_[(operand + 1) * header_.rank + axis];
  }
  [[nodiscard]] TileStrides strides_of(std::int64_t operand) const {
    return {stride(operand, row_axis_), stride(operand, row_axis_ + 1)};
  }

  void move_tile(std::int64_t tile, Share share) const {
    std::array<std::int64_t, 2 + max_index_operands> offsets{};
    TileSize size = tile_;
    for (std::int64_t axis = header_.rank - 1; tile != 0; tile /= tiles_along(axis--)) {
      const std::int64_t position = tile % tiles_along(axis) * step(axis);
      for (std::int64_t i = 0; i < 2 + header_.index_count; ++i)
        offsets[i] += position * stride(i, axis);
      if (axis >= row_axis_)
        (axis == row_axis_ ? size.rows : size.columns) =
            std::min(step(axis), shape_[axis] - position);
    }
    SmallVector<IndexTile, max_index_operands> indices;
    for (std::int64_t i = 0; i < header_.index_count; ++i) {
      const auto dtype = static_cast<Dtype>(axes_[3 * i]);
      indices.push_back({launch_.pointer<std::byte>(2 + i) +
                             offsets[2 + i] * static_cast<std::int64_t>(size_of(dtype)),
                         strides_of(2 + i),
                         dtype,
                         {axes_[3 * i + 1], axes_[3 * i + 2]}});
    }
    const std::int64_t bytes = header_.element_bytes;
    const TableTile table{
        launch_.pointer<std::byte>(0),
        offsets[0],
        strides_of(0),
        bytes,
        indices,
        header_.has_faults != 0 ? launch_.pointer<std::int64_t>(2 + header_.index_count) : nullptr};
    std::byte* const items = launch_.pointer<std::byte>(1) + offsets[1] * bytes;
    const TileStrides strides = strides_of(1);
    if (!scatters()) {
      if (strides.column == 1) return gather_tile(items, strides.row, table, size, header_.fill);
      gather_tile(thread_workspace(), size.columns, table, size, header_.fill);
      return copy_tile(items, strides, thread_workspace(), size.dense(), size, bytes);
    }
    if (strides.column == 1 || !table.is_in_runs())
      return scatter_tile(table, items, strides, size, header_.loops, share);
    copy_tile(thread_workspace(), size.dense(), items, strides, size, bytes);
    scatter_tile(table, thread_workspace(), size.dense(), size, header_.loops, share);
  }

  const Launch& launch_;
  Header header_;
  const std::int64_t* axes_;
  const std::int64_t* shape_;
  std::int64_t row_axis_;
  TileSize tile_;
};

void run_inline(const Launch& launch) {
  Mover(launch, launch.pointer<const std::int64_t>(launch.args.size() - 1)).run();
}

void encode(Encoder& encoder, const IndexedLaunch& launch, const Pipeline& pipeline,
            const ScatterLoops& loops) {
  const bool scatters = loops.elements != nullptr;
  const Header header{launch.is_distinct,
                      launch.faults.buffer != nullptr,
                      launch.fill,
                      static_cast<std::int64_t>(launch.element_bytes),
                      std::max<std::int64_t>(std::ssize(launch.shape), 2),
                      std::ssize(launch.indices),
                      loops};
  Numbers numbers(header_numbers);
  std::memcpy(numbers.data(), &header, sizeof(header));
  SmallVector<Arg, max_arguments> args{
      scatters ? launch.table.data.write() : launch.table.data.read(),
      scatters ? launch.items.data.read() : launch.items.data.write()};
  Work work{product(2, element_count(launch.shape), launch.element_bytes)};
  for (const IndexOperand& index : launch.indices) {
    for (const auto number :
         {static_cast<std::int64_t>(index.dtype), index.axis_size, index.axis_stride}) {
      numbers.push_back(number);
    }
    args.push_back(index.values.data.read());
    work.bytes += distinct_elements(launch.shape, index.values.strides) * size_of(index.dtype);
  }
  if (launch.faults.buffer != nullptr) args.push_back(launch.faults.write());
  const auto append = [&](const Strides& list, std::int64_t added = 0) {
    if (list.size() == 1) numbers.push_back(added);
    numbers.append(list.begin(), list.end());
  };
  append(launch.shape, 1);
  append(launch.table.strides);
  append(launch.items.strides);
  for (const IndexOperand& index : launch.indices) append(index.values.strides);

  const std::size_t bytes = numbers.size() * sizeof(std::int64_t);
  if (bytes > max_inline_bytes) {
    const Pipeline holding = host_pipeline(
        pipeline.name(), [numbers](const Launch& bound) { Mover(bound, numbers.data()).run(); });
    return encoder.commands().dispatch(holding, {}, {}, {args.data(), args.size()}, work);
  }
  args.push_back(Arg::bytes(numbers.data(), bytes));
  encoder.commands().dispatch(pipeline, {}, {}, {args.data(), args.size()}, work);
}

}  // namespace

void CpuKernels::gather(Encoder& encoder, const IndexedLaunch& launch) const {
  static const auto& pipeline = *new Pipeline(host_pipeline("gather", run_inline));
  encode(encoder, launch, pipeline, {});
}

void CpuKernels::scatter(Encoder& encoder, const IndexedLaunch& launch) const {
  static const auto& pipeline = *new Pipeline(host_pipeline("scatter", run_inline));
  const Dtype of_size = visit_width(
      launch.element_bytes, []<typename T>(std::type_identity<T>) { return dtype_of<T>(); });
  encode(encoder, launch, pipeline,
         launch.combine
             ? scatter_loops(static_cast<ScatterOp>(launch.combine->op), launch.combine->dtype)
             : scatter_loops(ScatterOp::Overwrite, of_size));
}

}  // namespace ferrule::detail::cpu
