#include "kernels/cpu/reduce/locate_loops.h"

#include <bit>

#include "kernels/cpu/simd/targets.h"
#include "kernels/cpu/support.h"

#define HWY_TARGET_INCLUDE "kernels/cpu/reduce/locate_loops.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

/// A bool is any byte.
struct Truth {
  std::uint8_t byte;
  bool operator==(Truth other) const { return (byte != 0) == (other.byte != 0); }
};

template <typename T>
HWY_INLINE bool is_same(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) return a == b || (std::isnan(a) && std::isnan(b));
  return a == b;
}

template <typename V>
HWY_INLINE auto are_same(V a, V b) {
  if constexpr (std::is_floating_point_v<hn::TFromV<V>>) {
    return hn::Or(hn::Eq(a, b), hn::And(hn::IsNaN(a), hn::IsNaN(b)));
  } else {
    return hn::Eq(a, b);
  }
}

template <typename T>
std::int64_t find_plainly(const T* from, std::int64_t stride, std::int64_t count, T wanted) {
  std::int64_t i = 0;
  while (i + 1 < count && !is_same(from[i * stride], wanted)) ++i;
  return i;
}

/// It branches once in 64 elements, as the place is not to be foreseen.
template <typename T>
HWY_INLINE std::int64_t find_in_run(const T* from, std::int64_t count, T wanted) {
  if constexpr (sizeof(T) >= 4) {
    const Vector<T> target = splat(wanted);
    const auto matches = [&](Vector<T> v) HWY_ATTR FERRULE_INLINE_LAMBDA {
      std::uint64_t bits = 0;
      hn::StoreMaskBits(Tag<T>(), hn::Eq(v, target), reinterpret_cast<std::uint8_t*>(&bits));
      return bits;
    };
    if (HWY_UNLIKELY(wanted != wanted)) return find_plainly(from, 1, count, wanted);
    std::int64_t first = 0;
    for (; first + 64 <= count; first += 64) {
      std::uint64_t found = 0;
      FERRULE_UNROLL
      for (int i = 0; i < 64; i += lanes<T>) found |= matches(load(from + first + i)) << i;
      if (found != 0) return first + std::countr_zero(found);
    }
    std::uint64_t found = 0;
    for (std::int64_t i = first; i < count; i += lanes<T>)
      found |= matches(load_up_to(from + i, count - i)) << (i - first);
    return first + std::countr_zero(found);
  } else {
    return find_plainly(from, 1, count, wanted);
  }
}

template <typename T>
void locate_in_rows(const Search& search) {
  const Rows<const T> tile{reinterpret_cast<const T*>(search.tile), search.stride};
  const auto* const extremes = reinterpret_cast<const T*>(search.extremes);
  const auto* const earlier = reinterpret_cast<const T*>(search.earlier_extremes);
  const auto [rows, columns] = search.size;
  const std::uint32_t first = search.first_index;
  for (std::int64_t row = 0; row < rows; ++row) {
    if (earlier == nullptr || !is_same(earlier[row], extremes[row]))
      search.indices[row] = first + find_in_run(tile[row], columns, extremes[row]);
  }
}

template <typename T>
void locate_in_columns(const Search& search) {
  const Rows<const T> tile{reinterpret_cast<const T*>(search.tile), search.stride};
  const auto* const extremes = reinterpret_cast<const T*>(search.extremes);
  const auto* const earlier = reinterpret_cast<const T*>(search.earlier_extremes);
  const auto [rows, columns] = search.size;
  const std::uint32_t first = search.first_index;
  if constexpr (sizeof(T) == 4) {
    for (std::int64_t column = 0; column < columns; column += lanes<T>) {
      const std::int64_t count = std::min(lanes<T>, columns - column);
      const Vector<T> wanted = load_up_to(extremes + column, count);
      auto is_new = hn::FirstN(Tag<T>(), count);
      if (earlier != nullptr)
        is_new = hn::AndNot(are_same(load_up_to(earlier + column, count), wanted), is_new);
      if (hn::AllFalse(Tag<T>(), is_new)) continue;
      Words indices = load_up_to(search.indices + column, count);
      for (std::int64_t row = rows; row-- > 0;) {
        const auto is_found =
            hn::And(is_new, are_same(load_up_to(tile[row] + column, count), wanted));
        indices = hn::IfThenElse(hn::RebindMask(word_tag, is_found),
                                 splat(static_cast<std::uint32_t>(first + row)), indices);
      }
      store_up_to(indices, search.indices + column, count);
    }
  } else {
    for (std::int64_t i = 0; i < columns; ++i) {
      if (earlier == nullptr || !is_same(earlier[i], extremes[i]))
        search.indices[i] = first + find_plainly(tile.data + i, tile.stride, rows, extremes[i]);
    }
  }
}

template <typename T>
constexpr LocateLoops loops_of{&locate_in_rows<T>, &locate_in_columns<T>};

}  // namespace

LocateLoops locate_loops(Dtype dtype) {
  if (dtype == Dtype::Float32) return loops_of<float>;
  if (dtype == Dtype::Float64) return loops_of<double>;
  if (dtype == Dtype::Bool) return loops_of<Truth>;
  return visit_width(size_of(dtype), []<typename T>(std::type_identity<T>) { return loops_of<T>; });
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_DISPATCH(locate_loops);
#endif
