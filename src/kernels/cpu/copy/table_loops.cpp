// The inner loops of gathers and scatters.
#include <bit>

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

/// Calls `take(i, offset_bytes)` for the first runs of a table, and prefetches those that follow.
template <typename Take>
HWY_INLINE void for_each_run(const std::byte* table, std::span<const std::int64_t> offsets,
                             TileSize size, std::int64_t element_bytes, const Take& take) {
  // The processor follows a longer run by itself.
  const std::int64_t bytes = std::min<std::int64_t>(size.columns * element_bytes, 8 * line_bytes);
  const std::int64_t ahead = bytes > 4 * line_bytes ? runs_ahead / 2 : runs_ahead;
  // Short runs take so little time each that all must be asked for at once.
  const bool is_short = bytes <= line_bytes / 2;
  for (std::int64_t i = 0; is_short && i < size.rows; ++i)
    prefetch(table, offsets[i] * element_bytes);
  const std::int64_t prefetching = is_short ? 0 : std::min(size.rows, std::ssize(offsets) - ahead);
  std::int64_t i = 0;
  for (; i < prefetching; ++i) {
    const std::byte* const later = table + offsets[i + ahead] * element_bytes;
    for (std::int64_t at = 0; at < bytes; at += line_bytes) prefetch(later, at);
    take(i, offsets[i] * element_bytes);
  }
  for (; i < size.rows; ++i) take(i, offsets[i] * element_bytes);
}

/// Calls `visit(copy)`, where `copy(to, from)` copies so many bytes. A short run is two pieces that
/// may overlap, as a masked vector would touch the next cache line too.
template <std::int64_t Piece = 1, typename Visit>
HWY_INLINE void visit_copy(std::int64_t bytes, const Visit& visit) {
  if constexpr (Piece < lanes<std::uint8_t>) {
    if (bytes > 2 * Piece) return visit_copy<2 * Piece>(bytes, visit);
    visit([=](std::byte* to, const std::byte* from) HWY_ATTR FERRULE_INLINE_LAMBDA {
      std::memcpy(to, from, Piece);
      std::memcpy(to + bytes - Piece, from + bytes - Piece, Piece);
    });
  } else if (bytes > 32 * Piece) {
    visit([=](std::byte* to, const std::byte* from) { std::memcpy(to, from, bytes); });
  } else {
    visit([=](std::byte* to_bytes, const std::byte* from_bytes) HWY_ATTR FERRULE_INLINE_LAMBDA {
      auto* const to = reinterpret_cast<std::uint8_t*>(to_bytes);
      const auto* const from = reinterpret_cast<const std::uint8_t*>(from_bytes);
      for (std::int64_t at = 0; at + Piece < bytes; at += Piece) store(load(from + at), to + at);
      store(load(from + bytes - Piece), to + bytes - Piece);
    });
  }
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
  const auto [table, offsets, items, stride, picked, count, known] = updates;
  for (std::int64_t i = 0; picked == nullptr && i < count; ++i)
    update<op, T>(table + offsets[i] * size, items + i * stride * size);
  for (std::int64_t i = 0; picked != nullptr && i < count; ++i) {
    // Only a large table has shares.
    prefetch(table, offsets[std::min(i + 2 * runs_ahead, known - 1)] * size);
    update<op, T>(table + offsets[i] * size, items + picked[i] * stride * size);
  }
}

/// With narrower vectors for the tail, as a load that overlaps a masked store waits for it.
template <MapOp op, std::int64_t Lanes, typename T>
HWY_INLINE void combine_run(T* to, const T* from, std::int64_t length) {
  if constexpr (Lanes > 1) {
    const hn::CappedTag<T, Lanes> tag;
    for (; length >= Lanes; length -= Lanes, to += Lanes, from += Lanes) {
      if constexpr (op == MapOp::Add) {
        hn::StoreU(hn::Add(hn::LoadU(tag, to), hn::LoadU(tag, from)), tag, to);
      } else {
        store(on_vectors<op>(load(to), load(from)), to);
      }
    }
    if (length > 0) combine_run<op, op == MapOp::Add ? Lanes / 2 : 1>(to, from, length);
  } else {
    for (std::int64_t i = 0; i < length; ++i) to[i] = scalar::apply<op>(to[i], from[i]);
  }
}

template <MapOp op, typename T>
void scatter_runs(const Updates& updates, std::int64_t length) {
  constexpr std::int64_t size = sizeof(T);
  const Updates own = updates;
  const auto run_with = [&](const auto& update_run) HWY_ATTR FERRULE_INLINE_LAMBDA {
    for_each_run(own.table, {own.offsets, static_cast<std::size_t>(own.known)}, {own.count, length},
                 size, [&](std::int64_t i, std::int64_t at) HWY_ATTR FERRULE_INLINE_LAMBDA {
                   const std::int64_t row = own.picked != nullptr ? own.picked[i] : i;
                   update_run(own.table + at, own.items + row * own.item_stride * size);
                 });
  };
  if constexpr (op == overwrite) {
    visit_copy<size>(length * size, run_with);
  } else {
    constexpr bool has_vectors = size == 4 || (op == MapOp::Add && std::is_arithmetic_v<T>);
    const auto run_for = [&](auto count) HWY_ATTR FERRULE_INLINE_LAMBDA {
      run_with([=](std::byte* to, const std::byte* from) HWY_ATTR FERRULE_INLINE_LAMBDA {
        combine_run<op, has_vectors ? lanes<std::uint8_t> / size : 1>(
            reinterpret_cast<T*>(to), reinterpret_cast<const T*>(from), count);
      });
    };
    if constexpr (op == MapOp::Add && std::is_same_v<T, float>) {
      if (length == 2) return run_for(std::integral_constant<std::int64_t, 2>());
      if (length == 3) return run_for(std::integral_constant<std::int64_t, 3>());
      if (length == 4) return run_for(std::integral_constant<std::int64_t, 4>());
    }
    run_for(length);
  }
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
                 std::span<const std::int64_t> offsets, TileSize size, std::int64_t element_bytes) {
  visit_copy(size.columns * element_bytes, [&](const auto& copy) HWY_ATTR FERRULE_INLINE_LAMBDA {
    for_each_run(table, offsets, size, element_bytes,
                 [=](std::int64_t i, std::int64_t at) HWY_ATTR FERRULE_INLINE_LAMBDA {
                   copy(to + i * to_stride_bytes, table + at);
                 });
  });
}

std::int64_t gather_in_range(std::byte* to, const TableTile& table, std::int64_t count) {
  return visit_index(table.indices[0].dtype, [&]<typename Index>(std::type_identity<Index>) {
    return visit_width(table.element_bytes, [&]<typename T>(std::type_identity<T>) {
      return gather_by<Index, sizeof(T)>(to, table, count);
    });
  });
}

std::int64_t locate_in_range(std::int64_t* offsets, const IndexTile& index, std::int64_t start,
                             std::int64_t step, bool adds, std::int64_t count) {
  constexpr std::int64_t width = lanes<std::int64_t>;
  const Tag<std::int64_t> tag;
  const Tag<std::uint64_t> unsigned_tag;
  // Only the low halves of lanes can be multiplied.
  const auto times = [](auto a, std::int64_t b) HWY_ATTR FERRULE_INLINE_LAMBDA {
    return hn::MulEven(hn::BitCast(int_tag, a), splat(static_cast<std::int32_t>(b)));
  };
  const auto [size, stride] = index.axis;
  if (std::max({size, std::abs(stride), std::abs(step)}) > std::numeric_limits<std::int32_t>::max())
    return 0;
  const std::byte* const data = index.data;
  const bool is_wide = index.dtype == Dtype::Int64;
  auto walked = hn::Add(splat(start), times(hn::Iota(tag, 0), step));
  std::int64_t i = 0;
  for (; i + width <= count; i += width, walked = hn::Add(walked, splat(width * step))) {
    const auto value =
        is_wide ? load(reinterpret_cast<const std::int64_t*>(data) + i)
                : hn::PromoteTo(tag, hn::LoadU(hn::Rebind<std::int32_t, Tag<std::int64_t>>(),
                                               reinterpret_cast<const std::int32_t*>(data) + i));
    if (!hn::AllTrue(unsigned_tag, hn::Lt(hn::BitCast(unsigned_tag, value),
                                          splat(static_cast<std::uint64_t>(size)))))
      break;
    store(hn::Add(adds ? load(offsets + i) : walked, times(value, stride)), offsets + i);
  }
  return i;
}

std::int64_t keep_owned(std::int64_t* offsets, std::int64_t* numbers, std::int64_t first,
                        std::int64_t count, Share share) {
  constexpr std::int64_t width = lanes<std::int64_t>;
  const Tag<std::uint64_t> tag;
  const auto times = [](auto a, std::uint32_t b) HWY_ATTR FERRULE_INLINE_LAMBDA {
    return hn::MulEven(hn::BitCast(word_tag, a), splat(b));
  };
  std::int64_t kept = 0;
  // By bits, as Highway's Compress takes several times as long.
  for (std::int64_t start = 0; start < count; start += 64) {
    const std::int64_t length = std::min<std::int64_t>(64, count - start);
    std::uint64_t owned = 0;
    for (std::int64_t i = 0; i < length; i += width) {
      const auto hash =
          times(hn::ShiftRight<Share::block_bits>(load_up_to(offsets + start + i, length - i)),
                Share::multiplier);
      std::uint8_t bits[8];
      hn::StoreMaskBits(
          tag,
          hn::Eq(hn::ShiftRight<32>(times(hash, share.count)), splat(std::uint64_t{share.index})),
          bits);
      owned |= std::uint64_t{bits[0]} << i;
    }
    for (owned &= ~std::uint64_t{0} >> (64 - length); owned != 0; owned &= owned - 1, ++kept) {
      const std::int64_t point = start + std::countr_zero(owned);
      offsets[kept] = offsets[point];
      numbers[kept] = first + point;
    }
  }
  return kept;
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_DISPATCH(scatter_loops);
FERRULE_DISPATCH(gather_runs);
FERRULE_DISPATCH(gather_in_range);
FERRULE_DISPATCH(locate_in_range);
FERRULE_DISPATCH(keep_owned);
#endif
