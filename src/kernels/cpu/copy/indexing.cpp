// Gather and scatter.
#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdlib>

#include "base/cancellation.h"
#include "base/thread_pool.h"
#include "ferrule/small_vector.h"
#include "kernels/cpu/copy/copy.h"
#include "kernels/cpu/elementwise/loops.h"
#include "kernels/cpu/elementwise/scalar_ops.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/support.h"
#include "kernels/launches/indexed.h"

namespace ferrule::detail::cpu {
namespace {

/// How many points along the last axis have their places in the table worked out at once.
constexpr std::int64_t block_length = 512;
/// How many are moved at once, where their places need no list.
constexpr std::int64_t run_length = 16 * 1024;
/// The least that pays for handing a task to another thread, in elements.
constexpr std::int64_t task_elements = 16 * 1024;

/// Where each of a block's points is in the table, and whether all its indices are in range.
struct Places {
  std::array<std::int64_t, block_length> offsets;
  std::array<bool, block_length> inside;
  bool are_all_inside;
};

/// Takes `count` items into the table at `places`, or where that is null, `table_step` apart.
using CombineLoop = void (*)(std::byte* table, const Places* places, std::int64_t table_step,
                             const std::byte* items, std::int64_t item_step, std::int64_t count);

template <MapOp op, typename T>
void combine_loop(std::byte* table, const Places* places, std::int64_t table_step,
                  const std::byte* items, std::int64_t item_step, std::int64_t count) {
  T* const to = reinterpret_cast<T*>(table);
  const T* const from = reinterpret_cast<const T*>(items);
  const auto take = [&](T& target, std::int64_t i) {
    target = scalar::apply<op>(target, from[i * item_step]);
  };
  for (std::int64_t i = 0; places == nullptr && i < count; ++i) take(to[i * table_step], i);
  for (std::int64_t i = 0; places != nullptr && i < count; ++i) {
    if (places->inside[i]) take(to[places->offsets[i]], i);
  }
}

CombineLoop combine_loop_of(IndexedLaunch::Combination combine) {
  return visit_dtype(combine.dtype, [&]<typename T>(std::type_identity<T>) -> CombineLoop {
    if constexpr (sizeof(T) >= 4) {
      if (combine.op == ReduceOp::Sum) return combine_loop<MapOp::Add, T>;
      if (combine.op == ReduceOp::Product) return combine_loop<MapOp::Multiply, T>;
      if constexpr (!is_complex_type<T>) {
        return combine.op == ReduceOp::Max ? combine_loop<MapOp::Maximum, T>
                                           : combine_loop<MapOp::Minimum, T>;
      }
    }
    return nullptr;
  });
}

MapLoop dense_loop_of(IndexedLaunch::Combination combine) {
  return map_loop(combining_op(combine.op), combine.dtype, combine.dtype);
}

/// A launch is a list of numbers: this, an IndexAxis for each index, the shape, and the strides of
/// the table, the items and each index. The arguments are those buffers, any faults, and the list.
struct Header {
  std::int64_t is_scatter;
  std::int64_t is_distinct;
  std::int64_t has_faults;
  std::int64_t fill;
  std::int64_t element_bytes;
  std::int64_t rank;
  std::int64_t index_count;
  CombineLoop combine;  ///< Null to overwrite.
  MapLoop combine_dense;
};
struct IndexAxis {
  std::int64_t dtype;
  std::int64_t size;
  std::int64_t stride;

  /// A negative index counts from the end.
  template <typename Index>
  [[nodiscard]] std::int64_t wrapped(Index value) const {
    const std::int64_t index = value;
    return std::is_signed_v<Index> ? index + (size & index >> 63) : index;
  }
  [[nodiscard]] std::int64_t clamped(std::int64_t index) const {
    return std::min(index & ~(index >> 63), size - 1);
  }
  [[nodiscard]] bool holds(std::int64_t index) const {
    return static_cast<std::uint64_t>(index) < static_cast<std::uint64_t>(size);
  }

  /// Calls `visit(std::type_identity<Index>{})`.
  template <typename Visitor>
  void visit_type(const Visitor& visit) const {
    switch (static_cast<Dtype>(dtype)) {
      case Dtype::Int32: return visit(std::type_identity<std::int32_t>{});
      case Dtype::UInt32: return visit(std::type_identity<std::uint32_t>{});
      default: return visit(std::type_identity<std::int64_t>{});
    }
  }
};
using Numbers = SmallVector<std::int64_t, max_inline_bytes / sizeof(std::int64_t)>;

class Mover {
 public:
  Mover(const Launch& launch, const std::int64_t* numbers) : launch_(launch) {
    std::memcpy(&header_, numbers, sizeof(header_));
    numbers += sizeof(Header) / sizeof(*numbers);
    std::memcpy(axes_.data(), numbers, header_.index_count * sizeof(IndexAxis));
    shape_ = numbers + header_.index_count * sizeof(IndexAxis) / sizeof(*numbers);
    for (std::int64_t i = 0; i < header_.index_count; ++i) in_runs_ &= last_stride(2 + i) == 0;
  }

  void run() const {
    const std::int64_t length = shape_[header_.rank - 1];
    const std::int64_t step = std::min(length, in_runs_ || picks() ? run_length : block_length);
    const std::int64_t per_row = ceil_div(length, step);
    std::int64_t blocks = per_row;
    for (std::int64_t axis = 0; axis + 1 < header_.rank; ++axis) blocks *= shape_[axis];
    const auto move_blocks = [&](std::int64_t begin, std::int64_t end, std::int64_t share = 0,
                                 std::int64_t shares = 1) {
      for (std::int64_t block = begin; block < end; ++block) {
        if (block % 1024 == 1023) cancellation_point();
        const std::int64_t first = block % per_row * step;
        move_block(offsets_at(block / per_row, first), std::min(step, length - first), share,
                   shares);
      }
    };
    const std::int64_t grain = task_elements / (step + 16);
    if (header_.is_scatter == 0 || header_.is_distinct != 0)
      return parallel_ranges(blocks, grain, move_blocks);

    // One thread makes all the writes to an element, so they come in the same order in every run.
    if (header_.rank > 1 && stride(0, 0) != 0) {
      const std::int64_t each = blocks / shape_[0];
      return parallel_ranges(shape_[0], grain / each, [&](std::int64_t begin, std::int64_t end) {
        move_blocks(begin * each, end * each);
      });
    }
    const std::int64_t shares =
        in_runs_ && step >= 64
            ? std::clamp<std::int64_t>(blocks * step / task_elements, 1, pool_size())
            : 1;
    parallel_for(shares, [&](std::int64_t share) { move_blocks(0, blocks, share, shares); });
  }

 private:
  using Offsets = std::array<std::int64_t, 2 + max_index_operands>;

  [[nodiscard]] std::int64_t stride(std::int64_t operand, std::int64_t axis) const {
    return shape_[(operand + 1) * header_.rank + axis];
  }
  [[nodiscard]] std::int64_t last_stride(std::int64_t operand) const {
    return stride(operand, header_.rank - 1);
  }

  /// Whether it gathers single elements by one index.
  [[nodiscard]] bool picks() const {
    return header_.is_scatter == 0 && header_.index_count == 1 && !in_runs_;
  }

  [[nodiscard]] Offsets offsets_at(std::int64_t row, std::int64_t first) const {
    Offsets offsets;
    const std::int64_t operands = 2 + header_.index_count;
    for (std::int64_t i = 0; i < operands; ++i) offsets[i] = first * last_stride(i);
    for (std::int64_t axis = header_.rank - 2; row != 0; row /= shape_[axis--]) {
      for (std::int64_t i = 0; i < operands; ++i)
        offsets[i] += row % shape_[axis] * stride(i, axis);
    }
    return offsets;
  }

  void report(std::int64_t which, std::int64_t index) const {
    if (header_.has_faults == 0) return;
    std::int64_t& fault = launch_.pointer<std::int64_t>(2 + header_.index_count)[which];
    std::atomic_ref(fault).store(index, std::memory_order_relaxed);
  }

  /// The general loop has no branches, as a mask's scatter has indices out of range at random.
  template <typename Index, bool IsFirst>
  void add_index(std::int64_t which, const Offsets& offsets, std::int64_t count,
                 Places& places) const {
    const Index* values = launch_.pointer<const Index>(2 + which) + offsets[2 + which];
    const std::int64_t step = last_stride(2 + which);
    const std::int64_t table_step = last_stride(0);
    const IndexAxis axis = axes_[which];
    if constexpr (IsFirst) {
      // Mostly, all are in range as they stand.
      std::int64_t i = 0;
      for (std::int64_t walked = offsets[0]; i < count; ++i, walked += table_step) {
        const std::int64_t index = values[i * step];
        if (!axis.holds(index)) break;
        places.offsets[i] = walked + index * axis.stride;
      }
      if (i == count) return places.inside.fill(true);
    }
    std::int64_t outside = 0;  // Which is always in range.
    for (std::int64_t i = 0, walked = offsets[0]; i < count; ++i, walked += table_step) {
      const std::int64_t index = axis.wrapped(values[i * step]);
      const std::int64_t clamped = axis.clamped(index);
      outside = clamped == index ? outside : values[i * step];
      places.offsets[i] = (IsFirst ? walked : places.offsets[i]) + clamped * axis.stride;
      places.inside[i] = (IsFirst || places.inside[i]) & (clamped == index);
    }
    if (outside == 0) return;
    places.are_all_inside = false;
    report(which, outside);
  }

  template <bool IsFirst>
  void add_any_index(std::int64_t which, const Offsets& offsets, std::int64_t count,
                     Places& places) const {
    axes_[which].visit_type([&]<typename Index>(std::type_identity<Index>) {
      add_index<Index, IsFirst>(which, offsets, count, places);
    });
  }

  void locate(const Offsets& offsets, std::int64_t count, Places& places) const {
    // With no index there are only runs, which have one place.
    places.offsets[0] = offsets[0];
    places.inside[0] = places.are_all_inside = true;
    if (header_.index_count > 0) add_any_index<true>(0, offsets, count, places);
    for (std::int64_t i = 1; i < header_.index_count; ++i)
      add_any_index<false>(i, offsets, count, places);
  }

  [[nodiscard]] const std::byte* fill() const {
    return reinterpret_cast<const std::byte*>(&header_.fill);
  }

  template <typename Index, std::int64_t Size>
  void pick(const Offsets& offsets, std::int64_t count) const {
    const std::byte* table = launch_.pointer<const std::byte>(0) + offsets[0] * Size;
    std::byte* items = launch_.pointer<std::byte>(1) + offsets[1] * Size;
    const Index* values = launch_.pointer<const Index>(2) + offsets[2];
    const std::int64_t table_step = last_stride(0) * Size;
    const std::int64_t item_step = last_stride(1) * Size;
    const std::int64_t step = last_stride(2);
    const IndexAxis axis = axes_[0];
    const auto at = [&](std::int64_t index) { return table + index * axis.stride * Size; };
    const auto take = [&](const void* element) {
      std::memcpy(items, element, Size);
      table += table_step, items += item_step, values += step;
    };
    for (; count > 0 && axis.holds(*values); --count) take(at(*values));
    for (; count > 0; --count) {
      const std::int64_t index = axis.wrapped(*values);
      if (!axis.holds(index)) report(0, *values);
      take(axis.holds(index) || header_.fill == 0 ? at(axis.clamped(index)) : fill());
    }
  }

  /// Of runs, it moves only those that fall to `share` of `shares`.
  void move_block(const Offsets& offsets, std::int64_t count, std::int64_t share,
                  std::int64_t shares) const {
    const std::int64_t size = header_.element_bytes;
    if (picks()) {
      return axes_[0].visit_type([&]<typename Index>(std::type_identity<Index>) {
        visit_width(size, [&]<typename T>(std::type_identity<T>) {
          pick<Index, sizeof(T)>(offsets, count);
        });
      });
    }
    Places places;
    locate(offsets, in_runs_ ? 1 : count, places);
    std::byte* table = launch_.pointer<std::byte>(0);
    std::byte* items = launch_.pointer<std::byte>(1) + offsets[1] * size;
    if (!in_runs_ && header_.combine != nullptr)
      return header_.combine(table, &places, 0, items, last_stride(1), count);
    if (!in_runs_) {
      return visit_width(size, [&]<typename T>(std::type_identity<T>) {
        move_elements<sizeof(T)>(table, items, places, count);
      });
    }
    if (shares > 1 && std::abs(places.offsets[0]) / shape_[header_.rank - 1] % shares != share)
      return;
    table += places.offsets[0] * size;
    if (header_.fill != 0 && !places.inside[0]) {
      copy_tile(items, {0, last_stride(1)}, fill(), {0, 0}, {1, count}, size);
    } else if (header_.is_scatter == 0) {
      copy_tile(items, {0, last_stride(1)}, table, {0, last_stride(0)}, {1, count}, size);
    } else if (places.inside[0] && header_.combine != nullptr) {
      const std::int64_t dense =
          last_stride(0) == 1 && last_stride(1) == 1 ? round_down(count, granule) : 0;
      const Source sources[] = {{table, 1}, {items, 1}};
      header_.combine_dense(table, sources, dense);
      header_.combine(table + dense * size, nullptr, last_stride(0), items + dense * size,
                      last_stride(1), count - dense);
    } else if (places.inside[0]) {
      copy_tile(table, {0, last_stride(0)}, items, {0, last_stride(1)}, {1, count}, size);
    }
  }

  template <std::int64_t Size>
  void move_elements(std::byte* table, std::byte* items, const Places& places,
                     std::int64_t count) const {
    const std::int64_t step = last_stride(1) * Size;
    if (header_.is_scatter == 0) {
      for (std::int64_t i = 0; i < count; ++i)
        std::memcpy(items + i * step, table + places.offsets[i] * Size, Size);
      for (std::int64_t i = 0; header_.fill != 0 && !places.are_all_inside && i < count; ++i) {
        if (!places.inside[i]) std::memcpy(items + i * step, fill(), Size);
      }
      return;
    }
    std::byte dropped[Size];
    for (std::int64_t i = 0; i < count; ++i) {
      std::byte* const choices[] = {dropped, table + places.offsets[i] * Size};
      std::memcpy(choices[places.inside[i]], items + i * step, Size);
    }
  }

  const Launch& launch_;
  Header header_;
  std::array<IndexAxis, max_index_operands> axes_;
  const std::int64_t* shape_;
  bool in_runs_ = true;  ///< No index changes along the last axis.
};

void run_inline(const Launch& launch) {
  Mover(launch, launch.pointer<const std::int64_t>(launch.args.size() - 1)).run();
}

void encode(Encoder& encoder, const IndexedLaunch& launch, const Pipeline& pipeline,
            bool scatters) {
  Numbers numbers{
      scatters,
      launch.is_distinct,
      launch.faults.buffer != nullptr,
      static_cast<std::int64_t>(launch.fill),
      static_cast<std::int64_t>(launch.element_bytes),
      static_cast<std::int64_t>(launch.shape.size()),
      static_cast<std::int64_t>(launch.indices.size()),
      std::bit_cast<std::int64_t>(launch.combine ? combine_loop_of(*launch.combine) : nullptr),
      std::bit_cast<std::int64_t>(launch.combine ? dense_loop_of(*launch.combine) : nullptr)};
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
  const auto append = [&](const Strides& list) { numbers.append(list.begin(), list.end()); };
  append(launch.shape);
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
  encode(encoder, launch, pipeline, false);
}

void CpuKernels::scatter(Encoder& encoder, const IndexedLaunch& launch) const {
  static const auto& pipeline = *new Pipeline(host_pipeline("scatter", run_inline));
  encode(encoder, launch, pipeline, true);
}

}  // namespace ferrule::detail::cpu
