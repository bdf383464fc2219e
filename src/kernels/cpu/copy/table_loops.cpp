// The inner loops of gathers and scatters.
#include "kernels/cpu/copy/tables.h"
#include "kernels/cpu/simd/targets.h"
#include "kernels/cpu/support.h"

#define HWY_TARGET_INCLUDE "kernels/cpu/copy/table_loops.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/elementwise/ops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

/// Stands for the op of a scatter that overwrites.
constexpr MapOp overwrite = MapOp::Select;

/// Calls `take(i, run)` for each run of a table, and prefetches those that follow it.
template <typename Take>
HWY_INLINE void for_each_run(const std::byte* table, std::span<const std::int64_t> offsets,
                             std::int64_t element_bytes, std::int64_t length, const Take& take) {
  // The processor follows a longer run by itself.
  const std::int64_t prefetched = std::min<std::int64_t>(length * element_bytes, 8 * line_bytes);
  const std::size_t ahead = prefetched <= 2 * line_bytes ? 16 : 8;
  for (std::size_t i = 0; i < offsets.size(); ++i) {
    if (i + ahead < offsets.size()) {
      const std::byte* const later = table + offsets[i + ahead] * element_bytes;
      for (std::int64_t at = 0; at < prefetched; at += line_bytes) prefetch(later, at);
    }
    take(static_cast<std::int64_t>(i), offsets[i] * element_bytes);
  }
}

HWY_INLINE void copy_bytes(std::byte* to_bytes, const std::byte* from_bytes, std::int64_t count) {
  constexpr std::int64_t width = lanes<std::uint8_t>;
  auto* const to = reinterpret_cast<std::uint8_t*>(to_bytes);
  const auto* const from = reinterpret_cast<const std::uint8_t*>(from_bytes);
  if (count < width && HWY_TARGET <= HWY_AVX3)
    return store_up_to(load_up_to(from, count), to, count);
  if (count < width || count > 32 * width) {
    std::memcpy(to, from, count);
    return;
  }
  for (std::int64_t at = 0; at + width < count; at += width) store(load(from + at), to + at);
  store(load(from + count - width), to + count - width);
}

template <MapOp op, typename T>
HWY_INLINE void update(std::byte* target, const std::byte* item) {
  if constexpr (op == overwrite) {
    std::memcpy(target, item, sizeof(T));
  } else {
    T& value = *reinterpret_cast<T*>(target);
    value = scalar::apply<op>(value, *reinterpret_cast<const T*>(item));
  }
}

template <MapOp op, typename T>
void scatter_elements(const Updates& updates) {
  constexpr std::int64_t size = sizeof(T);
  const auto [table, offsets, items, stride, picked, count] = updates;
  for (std::int64_t i = 0; picked == nullptr && i < count; ++i)
    update<op, T>(table + offsets[i] * size, items + i * stride * size);
  for (std::int64_t i = 0; picked != nullptr && i < count; ++i)
    update<op, T>(table + offsets[i] * size, items + picked[i] * stride * size);
}

template <MapOp op, typename T>
HWY_INLINE void update_run(std::byte* run, const std::byte* items, std::int64_t length) {
  if constexpr (op == overwrite) {
    copy_bytes(run, items, length * sizeof(T));
  } else {
    std::int64_t i = 0;
    if constexpr (sizeof(T) == 4 || (op == MapOp::Add && std::is_arithmetic_v<T>)) {
      T* const to = reinterpret_cast<T*>(run);
      const T* const from = reinterpret_cast<const T*>(items);
      const auto combine = [](Vector<T> a, Vector<T> b) HWY_ATTR FERRULE_INLINE_LAMBDA {
        if constexpr (op == MapOp::Add) {
          return hn::Add(a, b);
        } else {
          return on_vectors<op>(a, b);
        }
      };
      for (; i + lanes<T> <= length; i += lanes<T>)
        store(combine(load(to + i), load(from + i)), to + i);
      // A load that overlaps a masked store waits for it, so a short tail goes by elements.
      if (const std::int64_t rest = length - i; HWY_TARGET <= HWY_AVX3 && rest > 4) {
        return store_up_to(combine(load_up_to(to + i, rest), load_up_to(from + i, rest)), to + i,
                           rest);
      }
    }
    for (; i < length; ++i) update<op, T>(run + i * sizeof(T), items + i * sizeof(T));
  }
}

template <MapOp op, typename T>
void scatter_runs(const Updates& updates, std::int64_t length) {
  constexpr std::int64_t size = sizeof(T);
  const Updates own = updates;
  for_each_run(own.table, {own.offsets, static_cast<std::size_t>(own.count)}, size, length,
               [&](std::int64_t i, std::int64_t at) HWY_ATTR FERRULE_INLINE_LAMBDA {
                 const std::int64_t row = own.picked != nullptr ? own.picked[i] : i;
                 update_run<op, T>(own.table + at, own.items + row * own.item_stride * size,
                                   length);
               });
}

template <MapOp op, typename T>
ScatterLoops loops_of(T identity = {}) {
  ScatterLoops loops{&scatter_elements<op, T>, &scatter_runs<op, T>};
  std::memcpy(&loops.identity, &identity, sizeof(T));
  return loops;
}

template <typename T>
ScatterLoops combining_loops(ScatterOp op) {
  // Signed integers share the loops of unsigned ones where the bits come out the same.
  using Shared = decltype(scalar::wrapping(T{}));
  if (op == ScatterOp::Sum) return loops_of<MapOp::Add>(-Shared{});
  if (op == ScatterOp::Product) return loops_of<MapOp::Multiply>(Shared(1));
  if constexpr (is_complex_type<T>) {
    return {};
  } else {
    constexpr double limit = std::numeric_limits<double>::infinity();
    return op == ScatterOp::Max ? loops_of<MapOp::Maximum>(convert<T>(-limit))
                                : loops_of<MapOp::Minimum>(convert<T>(limit));
  }
}

/// Vectors of words by 32-bit indices, where all offsets from the first fit in those.
std::int64_t gather_vectors(std::uint32_t* to, const TableTile& table, std::int64_t count) {
  const IndexTile& index = table.indices[0];
  const std::int64_t reach =
      index.axis.size * std::abs(index.axis.stride) + count * std::abs(table.strides.column);
  if (HWY_TARGET > HWY_AVX2 || index.strides.column != 1 ||
      std::max(reach, index.axis.size) > std::numeric_limits<std::int32_t>::max())
    return 0;
  const auto* const from = reinterpret_cast<const std::uint32_t*>(table.data) + table.offset;
  const auto* const values = reinterpret_cast<const std::uint32_t*>(index.data);
  const Words size = splat(static_cast<std::uint32_t>(index.axis.size));
  const Words stride = splat(static_cast<std::uint32_t>(index.axis.stride));
  const auto step = static_cast<std::uint32_t>(table.strides.column);
  Words walked = hn::Mul(hn::Iota(word_tag, 0), splat(step));
  std::int64_t i = 0;
  for (; i + lanes<float> <= count; i += lanes<float>) {
    const Words value = load(values + i);
    if (!hn::AllTrue(word_tag, hn::Lt(value, size))) break;
    const Ints offsets = hn::BitCast(int_tag, hn::Add(hn::Mul(value, stride), walked));
    store(hn::GatherIndex(word_tag, from, offsets), to + i);
    walked = hn::Add(walked, splat(static_cast<std::uint32_t>(step * lanes<float>)));
  }
  return i;
}

template <typename Index, std::int64_t Size>
std::int64_t gather_by(std::byte* to, const TableTile& table, std::int64_t count) {
  std::int64_t i = 0;
  if constexpr (sizeof(Index) == 4 && Size == 4)
    i = gather_vectors(reinterpret_cast<std::uint32_t*>(to), table, count);
  const auto [data, strides, dtype, axis] = table.indices[0];
  const std::int64_t step = table.strides.column * Size;
  const std::byte* from = table.data + table.offset * Size + i * step;
  const Index* next = reinterpret_cast<const Index*>(data) + i * strides.column;
  for (; i < count; ++i, from += step, next += strides.column) {
    const std::int64_t value = *next;
    if (static_cast<std::uint64_t>(value) >= static_cast<std::uint64_t>(axis.size)) break;
    std::memcpy(to + i * Size, from + value * axis.stride * Size, Size);
  }
  return i;
}

}  // namespace

ScatterLoops scatter_loops(ScatterOp op, Dtype dtype) {
  if (op >= ScatterOp::Overwrite) {
    return visit_width(size_of(dtype),
                       []<typename T>(std::type_identity<T>) { return loops_of<overwrite, T>(); });
  }
  return visit_dtype(dtype, [&]<typename T>(std::type_identity<T>) -> ScatterLoops {
    if constexpr (sizeof(T) >= 4) return combining_loops<T>(op);
    return {};
  });
}

void gather_runs(std::byte* to, std::int64_t to_stride_bytes, const std::byte* table,
                 std::span<const std::int64_t> offsets, std::int64_t element_bytes,
                 std::int64_t length) {
  for_each_run(table, offsets, element_bytes, length,
               [=](std::int64_t i, std::int64_t at) HWY_ATTR FERRULE_INLINE_LAMBDA {
                 copy_bytes(to + i * to_stride_bytes, table + at, length * element_bytes);
               });
}

std::int64_t gather_in_range(std::byte* to, const TableTile& table, std::int64_t count) {
  return visit_index(table.indices[0].dtype, [&]<typename Index>(std::type_identity<Index>) {
    return visit_width(table.element_bytes, [&]<typename T>(std::type_identity<T>) {
      return gather_by<Index, sizeof(T)>(to, table, count);
    });
  });
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_DISPATCH(scatter_loops);
FERRULE_DISPATCH(gather_runs);
FERRULE_DISPATCH(gather_in_range);
#endif
