// What Metal's threads do together: barriers, SIMD-group functions and matrices, and atomics.
// See Note [Metal elsewhere].
#pragma once

#include "ferrule/gpu/msl_functions.h"

namespace ferrule::msl {

// What generated code names. It comes after the user's, whose macros may have any other name.
using ferrule_Call = HostCall;
using ferrule_Place = Place;
template <typename T>
struct ferrule_Axes {
  T ferrule_values[32];
};
template <typename Launch, typename Body>
void ferrule_run(const Launch& launch, Body body) {
  target::run(launch, body);
}
template <typename T>
T* ferrule_argument(const HostCall& call, int index) {
  return static_cast<T*>(call.arguments[index]);
}
/// See Note [Reconvergence].
constexpr void ferrule_join(uint position) {
  if (!__builtin_is_constant_evaluated()) target::join(position);
}

/// A join at every way out of a function.
struct ferrule_Leaving {
  uint position;

  ~ferrule_Leaving() { target::join(position); }
};

#define FERRULE_COMBINER(Name, formula, neutral) \
  struct Name {                                  \
    template <typename T>                        \
    static T apply(T a, T b) {                   \
      return formula;                            \
    }                                            \
    template <typename T>                        \
    static T identity() {                        \
      using Limits = numeric_limits<T>;          \
      return neutral;                            \
    }                                            \
  };
FERRULE_COMBINER(Sum, a + b, 0)
FERRULE_COMBINER(Product, (a * b), 1)
FERRULE_COMBINER(Maximum, larger(a, b), Limits::has_infinity ? Limits::quiet_NaN() : Limits::min())
FERRULE_COMBINER(Minimum, smaller(a, b), Limits::has_infinity ? Limits::quiet_NaN() : Limits::max())
FERRULE_COMBINER(And, (a & b), ~T())
FERRULE_COMBINER(Or, a | b, 0)
FERRULE_COMBINER(Xor, a ^ b, 0)
FERRULE_COMBINER(Replace, b, 0)

/// The first lane of this one's group of `Size`, and the bits of that group.
template <uint Size>
uint first_lane() {
  return target::lane() / Size * Size;
}
template <uint Size>
uint votes(bool vote) {
  return target::ballot(vote) >> first_lane<Size>() & low_bits(Size);
}

/// Over the lanes of a quad that are there and below `end`.
template <typename Op, typename T>
T fold_quad(T value, uint end) {
  const uint present = votes<4>(true);
  T result = Op::template identity<T>();
  for (uint i = 0; i < 4; ++i) {
    const T other = target::shuffle(value, first_lane<4>() + i);
    if (i < end && (present >> i & 1) != 0) result = Op::apply(result, other);
  }
  return result;
}

enum class Span { Whole, Exclusive, Inclusive };

template <typename Op, uint Size, Span Over, typename V>
V combine_lanes(V values) {
  using T = decltype(+instance<Wide<ElementOf<V>>>());
  const auto one = [](T value) {
    if constexpr (Size == 4) {
      const uint own = target::lane() % 4;
      return fold_quad<Op>(value, Over == Span::Whole ? 4 : own + (Over == Span::Inclusive));
    } else if constexpr (Over == Span::Whole) {
      return target::reduce<Op>(value);
    } else {
      const T before = target::scan<Op>(value);
      return Over == Span::Inclusive ? Op::apply(before, value) : before;
    }
  };
  return map<V>(one, values);
}

/// `source` counts from the first lane of the group. Outside that, the lane keeps its value.
template <uint Size, typename T>
T from_lane(T value, uint source) {
  return target::shuffle(value, source < Size ? first_lane<Size>() + source : target::lane());
}

template <typename Op, typename T>
T fetch_and(T* address, T value) {
  if constexpr (is_same_v<Op, Sum> && target::adds_atomically<T>) {
    return target::fetch_add(address, value);
  } else {
    using Bits = make_unsigned_t<T>;
    for (T seen = target::load(address);;) {
      const T next = Op::apply(seen, value);
      if (as_type<Bits>(next) == as_type<Bits>(seen)) return seen;
      if (target::compare_exchange(address, seen, next)) return seen;
    }
  }
}

namespace program::metal {

enum class mem_flags { mem_none, mem_device, mem_threadgroup, mem_texture = 4 };
constexpr mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }
enum memory_order {
  memory_order_relaxed,
  memory_order_acquire,
  memory_order_release,
  memory_order_acq_rel,
  memory_order_seq_cst
};
enum thread_scope {
  thread_scope_thread,
  thread_scope_simdgroup,
  thread_scope_threadgroup,
  thread_scope_device
};

#if FERRULE_THREADS_MEET

inline void threadgroup_barrier(mem_flags) { target::barrier(); }
inline void simdgroup_barrier(mem_flags) { target::simd_barrier(); }

#define FERRULE_COMBINING(name, Op, size, span)           \
  template <typename T, typename V = Common<T>>           \
  V name(T value) {                                       \
    return combine_lanes<Op, size, Span::span, V>(value); \
  }
#define FERRULE_SHUFFLING(name, size, source) \
  template <typename T>                       \
  T name(T value, ushort n) {                 \
    const uint own = target::lane() % size;   \
    return from_lane<size>(value, source);    \
  }
// The lanes that a shift leaves empty, in each run of `modulo`, get theirs from `filling`.
#define FERRULE_FILLING(name, size, op)                                   \
  template <typename T>                                                   \
  T name(T value, Given<T> filling, ushort delta, ushort modulo = size) { \
    const uint own = target::lane() % size;                               \
    const uint moved = own % modulo op delta;                             \
    const uint source = own - own % modulo + moved % modulo;              \
    const T kept = from_lane<size>(value, source);                        \
    const T filled = from_lane<size>(filling, source);                    \
    return moved < modulo ? kept : filled;                                \
  }
#define FERRULE_GROUP_FUNCTIONS(group, size, Bits)                                          \
  FERRULE_COMBINING(group##_sum, Sum, size, Whole)                                          \
  FERRULE_COMBINING(group##_product, Product, size, Whole)                                  \
  FERRULE_COMBINING(group##_max, Maximum, size, Whole)                                      \
  FERRULE_COMBINING(group##_min, Minimum, size, Whole)                                      \
  FERRULE_COMBINING(group##_and, And, size, Whole)                                          \
  FERRULE_COMBINING(group##_or, Or, size, Whole)                                            \
  FERRULE_COMBINING(group##_xor, Xor, size, Whole)                                          \
  FERRULE_COMBINING(group##_prefix_exclusive_sum, Sum, size, Exclusive)                     \
  FERRULE_COMBINING(group##_prefix_inclusive_sum, Sum, size, Inclusive)                     \
  FERRULE_COMBINING(group##_prefix_exclusive_product, Product, size, Exclusive)             \
  FERRULE_COMBINING(group##_prefix_inclusive_product, Product, size, Inclusive)             \
  FERRULE_SHUFFLING(group##_broadcast, size, n % size)                                      \
  FERRULE_SHUFFLING(group##_shuffle, size, n % size)                                        \
  FERRULE_SHUFFLING(group##_shuffle_xor, size, own ^ n)                                     \
  FERRULE_SHUFFLING(group##_shuffle_down, size, own + n)                                    \
  FERRULE_SHUFFLING(group##_shuffle_up, size, own - n)                                      \
  FERRULE_SHUFFLING(group##_shuffle_rotate_down, size, (own + n) % size)                    \
  FERRULE_SHUFFLING(group##_shuffle_rotate_up, size, (own - n) % size)                      \
  FERRULE_FILLING(group##_shuffle_and_fill_down, size, +)                                   \
  FERRULE_FILLING(group##_shuffle_and_fill_up, size, -)                                     \
  struct group##_vote {                                                                     \
    using vote_t = Bits;                                                                    \
    vote_t bits;                                                                            \
    constexpr explicit group##_vote(vote_t given = 0) : bits(given) {}                      \
    constexpr explicit operator vote_t() const { return bits; }                             \
    bool all() const { return (bits & low_bits(size)) == low_bits(size); }                  \
    bool any() const { return (bits & low_bits(size)) != 0; }                               \
  };                                                                                        \
  inline group##_vote group##_ballot(bool vote) { return group##_vote(votes<size>(vote)); } \
  inline group##_vote group##_active_threads_mask() { return group##_ballot(true); }        \
  inline bool group##_any(bool vote) { return votes<size>(vote) != 0; }                     \
  inline bool group##_all(bool vote) { return votes<size>(!vote) == 0; }                    \
  inline bool group##_is_first() {                                                          \
    return (votes<size>(true) & low_bits(target::lane() % size)) == 0;                      \
  }                                                                                         \
  template <typename T>                                                                     \
  T group##_broadcast_first(T value) {                                                      \
    return from_lane<size>(value, ctz(votes<size>(true)));                                  \
  }
FERRULE_GROUP_FUNCTIONS(simd, simd_width, ulong)
FERRULE_GROUP_FUNCTIONS(quad, 4, ushort)

template <typename T, int Columns, int Rows = Columns>
struct simdgroup_matrix {
  static_assert(Columns == 8 && Rows == 8, "a SIMD group's matrices are 8 x 8");
  using storage_type = vec<T, 2>;
  storage_type elements;

  simdgroup_matrix() = default;
  template <typename U, Requires<is_number<U>> = 0>
  simdgroup_matrix(U diagonal) {
    const int offset = matrix_row(target::lane()) - matrix_column(target::lane());
    elements = {offset == 0 ? T(diagonal) : T(), offset == 1 ? T(diagonal) : T()};
  }

  storage_type& thread_elements() { return elements; }
  const storage_type& thread_elements() const { return elements; }

  /// Where this lane's element `part` lies in memory.
  static ulong offset(uint part, ulong elements_per_row, ulong2 origin, bool transposed) {
    const uint row = matrix_row(target::lane());
    const uint column = matrix_column(target::lane()) + part;
    return (origin.y + (transposed ? column : row)) * elements_per_row + origin.x +
           (transposed ? row : column);
  }
};
using simdgroup_float8x8 = simdgroup_matrix<float, 8>;
using simdgroup_half8x8 = simdgroup_matrix<half, 8>;
using simdgroup_bfloat8x8 = simdgroup_matrix<bfloat, 8>;

template <typename T, int Columns, int Rows = Columns, typename U>
simdgroup_matrix<T, Columns, Rows> make_filled_simdgroup_matrix(U value) {
  simdgroup_matrix<T, Columns, Rows> filled;
  filled.elements = value;
  return filled;
}

template <typename T>
void simdgroup_load(simdgroup_matrix<T, 8>& matrix, const Given<T>* source,
                    ulong elements_per_row = 8, ulong2 origin = 0, bool transposed = false) {
  matrix.elements = {source[matrix.offset(0, elements_per_row, origin, transposed)],
                     source[matrix.offset(1, elements_per_row, origin, transposed)]};
}

/// It is one instruction on Apple's GPUs, so no lane is before it while another is past it.
template <typename T>
void simdgroup_store(simdgroup_matrix<T, 8> matrix, Given<T>* destination,
                     ulong elements_per_row = 8, ulong2 origin = 0, bool transposed = false) {
  target::simd_barrier();
  destination[matrix.offset(0, elements_per_row, origin, transposed)] = matrix.elements.x;
  destination[matrix.offset(1, elements_per_row, origin, transposed)] = matrix.elements.y;
  target::simd_barrier();
}

template <typename D, typename A, typename B, typename C>
void simdgroup_multiply_accumulate(simdgroup_matrix<D, 8>& result, simdgroup_matrix<A, 8> a,
                                   simdgroup_matrix<B, 8> b, simdgroup_matrix<C, 8> addend) {
  float sums[] = {addend.elements.x, addend.elements.y};
  constexpr bool is_half = is_same_v<A, half>;
  if constexpr (is_narrow<A> && is_same_v<A, B> && target::has_tensor_cores<is_half>) {
    target::multiply_on_tensor_cores<is_half>(sums, as_type<uint>(a.elements),
                                              as_type<uint>(b.elements));
  } else {
    target::multiply_accumulate(sums, a.elements, b.elements);
  }
  result.elements = {sums[0], sums[1]};
}

template <typename D, typename A, typename B>
void simdgroup_multiply(simdgroup_matrix<D, 8>& result, simdgroup_matrix<A, 8> a,
                        simdgroup_matrix<B, 8> b) {
  simdgroup_multiply_accumulate(result, a, b, make_filled_simdgroup_matrix<D, 8>(0));
}

template <typename T>
simdgroup_matrix<T, 8> operator*(simdgroup_matrix<T, 8> a, simdgroup_matrix<T, 8> b) {
  simdgroup_multiply(a, a, b);
  return a;
}

#endif

template <typename T>
struct atomic {
  T value;

  T* address() const volatile {
    static_assert(sizeof(T) >= 4 && is_arithmetic_v<T>, "an atomic has a scalar of 32 or 64 bits");
    return const_cast<T*>(&value);
  }
};
using atomic_int = atomic<int>;
using atomic_uint = atomic<uint>;
using atomic_ulong = atomic<ulong>;
using atomic_float = atomic<float>;

inline void atomic_thread_fence(mem_flags, memory_order, thread_scope = thread_scope_device) {
  target::fence();
}

/// Puts fences around an access while it lives, unless that is relaxed.
struct ferrule_Ordered {
  memory_order order;

  ferrule_Ordered(memory_order given) : order(given) {
    if (order != memory_order_relaxed) target::fence();
  }
  ~ferrule_Ordered() {
    if (order != memory_order_relaxed) target::fence();
  }
};

template <typename T>
T atomic_load_explicit(const volatile atomic<T>* object, const ferrule_Ordered&) {
  return target::load(object->address());
}

template <typename T>
void atomic_store_explicit(volatile atomic<T>* object, Given<T> value, const ferrule_Ordered&) {
  target::store(object->address(), value);
}

template <typename T>
bool atomic_compare_exchange_weak_explicit(volatile atomic<T>* object, Given<T>* expected,
                                           Given<T> desired, const ferrule_Ordered&, memory_order) {
  return target::compare_exchange(object->address(), *expected, desired);
}

#define FERRULE_ATOMIC(name, Op, operand)                                                          \
  template <typename T>                                                                            \
  T atomic_##name##_explicit(volatile atomic<T>* object, Given<T> value, const ferrule_Ordered&) { \
    return fetch_and<Op, T>(object->address(), operand);                                           \
  }
FERRULE_ATOMIC(exchange, Replace, value)
FERRULE_ATOMIC(fetch_add, Sum, value)
FERRULE_ATOMIC(fetch_sub, Sum, -value)
FERRULE_ATOMIC(fetch_max, Maximum, value)
FERRULE_ATOMIC(fetch_min, Minimum, value)
FERRULE_ATOMIC(fetch_and, And, value)
FERRULE_ATOMIC(fetch_or, Or, value)
FERRULE_ATOMIC(fetch_xor, Xor, value)
FERRULE_ATOMIC(max, Maximum, value)
FERRULE_ATOMIC(min, Minimum, value)

}  // namespace program::metal
}  // namespace ferrule::msl
