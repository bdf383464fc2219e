// Metal's vectors and matrices. See Note [Metal elsewhere].
#pragma once

#include "ferrule/gpu/msl_scalars.h"

namespace ferrule::msl {

namespace types {
template <typename T, int Count, bool IsPacked = false>
struct Vector;
}  // namespace types
using types::Vector;

template <typename T>
struct Parts {
  using Element = T;
  static constexpr int count = 1;
};
template <typename T, int Count, bool IsPacked>
struct Parts<Vector<T, Count, IsPacked>> {
  using Element = T;
  static constexpr int count = Count;
};

template <typename T>
using ElementOf = typename Parts<T>::Element;
template <typename T>
constexpr int width = Parts<T>::count;
template <typename T>
constexpr bool is_vector = width<T> > 1;
/// As many of `Element` as T has parts.
template <typename T, typename Element>
using Like = conditional_t<is_vector<T>, Vector<Element, width<T>>, Element>;

template <typename A, typename B>
constexpr auto common_of() {
  if constexpr (is_vector<A> != is_vector<B>) {
    using Whole = conditional_t<is_vector<A>, A, B>;
    return Like<Whole, ElementOf<Whole>>();
  } else if constexpr (is_same_v<ElementOf<A>, ElementOf<B>>) {
    return Like<A, ElementOf<A>>();
  } else {
    return Like<A, decltype(instance<ElementOf<A>>() + instance<ElementOf<B>>())>();
  }
}

template <typename T>
constexpr bool is_numeric = is_vector<T> || is_number<T>;
/// What an operation on both is done in. There is none unless they are numbers or vectors.
template <typename A, typename B = A, Requires<is_numeric<A> && is_numeric<B>> = 0>
using Common = decltype(common_of<A, B>());

/// A scalar stands for all the parts of a vector.
template <int Index, typename T>
constexpr ElementOf<T> part(T value) {
  if constexpr (!is_vector<T>) {
    return value;
  } else if constexpr (width<T> > 4) {
    return value[Index];
  } else if constexpr (Index == 0) {
    return value.x;
  } else if constexpr (Index == 1) {
    return value.y;
  } else if constexpr (Index == 2) {
    return value.z;
  } else {
    return value.w;
  }
}

/// The part at `Index` of all the values, laid end to end. Past them it is zero.
template <typename T, int Index>
constexpr T part_among() {
  return T();
}
template <typename T, int Index, typename First, typename... Rest>
constexpr T part_among(First first, Rest... rest) {
  if constexpr (Index < width<First>) {
    return T(part<Index>(first));
  } else {
    return part_among<T, Index - width<First>>(rest...);
  }
}

template <typename T, int Index, typename... Values>
constexpr T part_or_all(Values... values) {
  return part_among < T, (width<Values> + ...) == 1 ? 0 : Index > (values...);
}

template <typename T>
constexpr ElementOf<T> part_at(const T& value, int index) {
  if constexpr (is_vector<T>) {
    return value[index];
  } else {
    return value;
  }
}

/// Calls `f` part by part.
template <typename Result, typename F, typename... Values>
constexpr Result map(F f, Values... values) {
  if constexpr (width<Result> == 1) {
    return Result(f(values...));
  } else if constexpr (width<Result> == 2) {
    return {f(part<0>(values)...), f(part<1>(values)...)};
  } else if constexpr (width<Result> == 3) {
    return {f(part<0>(values)...), f(part<1>(values)...), f(part<2>(values)...)};
  } else if constexpr (width<Result> == 4) {
    return {f(part<0>(values)...), f(part<1>(values)...), f(part<2>(values)...),
            f(part<3>(values)...)};
  } else {
    Result result{};
    for (int i = 0; i < width<Result>; ++i) result[i] = f(part_at(values, i)...);
    return result;
  }
}

namespace types {

#define FERRULE_PART(name, colour) \
  union {                          \
    T name, colour;                \
  }

struct Laid {};

/// Each is made of values that are laid end to end, or of one scalar for all its parts.
template <typename T, int Slots>
struct Storage {
  T parts[Slots];

  Storage() = default;
  template <typename... Values>
  Storage(Laid, Values... values) {
    int end = 0;
    const auto append = [&](auto value) {
      for (int i = 0; i < width<decltype(value)>; ++i) parts[end++] = T(part_at(value, i));
    };
    (append(values), ...);
    for (int i = (width<Values> + ...); i < Slots; ++i) parts[i] = parts[0];
  }
};
#define FERRULE_TAKE(name, index) name(part_or_all<T, index>(values...))
template <typename T>
struct Storage<T, 4> {
  FERRULE_PART(x, r);
  FERRULE_PART(y, g);
  FERRULE_PART(z, b);
  FERRULE_PART(w, a);

  Storage() = default;
  template <typename... Values>
  constexpr Storage(Laid, Values... values)
      : FERRULE_TAKE(x, 0), FERRULE_TAKE(y, 1), FERRULE_TAKE(z, 2), FERRULE_TAKE(w, 3) {}
};
template <typename T>
struct Storage<T, 3> {
  FERRULE_PART(x, r);
  FERRULE_PART(y, g);
  FERRULE_PART(z, b);

  Storage() = default;
  template <typename... Values>
  constexpr Storage(Laid, Values... values)
      : FERRULE_TAKE(x, 0), FERRULE_TAKE(y, 1), FERRULE_TAKE(z, 2) {}
};
template <typename T>
struct Storage<T, 2> {
  FERRULE_PART(x, r);
  FERRULE_PART(y, g);

  Storage() = default;
  template <typename... Values>
  constexpr Storage(Laid, Values... values) : FERRULE_TAKE(x, 0), FERRULE_TAKE(y, 1) {}
};

/// A swizzle that is assigned to.
template <typename T, int... Indices>
struct Swizzle {
  using Value = Vector<T, sizeof...(Indices)>;
  T* parts;

  Value operator=(Value value) const {
    int i = 0;
    ((parts[Indices] = value[i++]), ...);
    return value;
  }
  Value value() const { return {parts[Indices]...}; }
};

/// It has Metal's size, but only its element's alignment. Apple's GPUs load a vector from any
/// element, kernels count on that, and CUDA would fault.
template <typename T, int Count, bool IsPacked>
struct Vector : Storage<T, Count == 3 && !IsPacked ? 4 : Count> {
  using Base = Storage<T, Count == 3 && !IsPacked ? 4 : Count>;

  Vector() = default;
  template <typename U, Requires<is_number<U>> = 0>
  constexpr Vector(U value) : Base(Laid(), T(value)) {}
  template <typename... Values,
            Requires<(sizeof...(Values) > 1 && (width<Values> + ... + 0) == Count)> = 0>
  constexpr Vector(Values... values) : Base(Laid(), values...) {}
  template <typename U, bool Packing, Requires<!is_same_v<T, U>> = 0>
  constexpr explicit Vector(Vector<U, Count, Packing> other) : Base(Laid(), other) {}
  constexpr Vector(Vector<T, Count, !IsPacked> other) : Base(Laid(), other) {}

  T& operator[](int index) { return reinterpret_cast<T*>(this)[index]; }
  constexpr const T& operator[](int index) const {
    if constexpr (Count <= 4) {
      if (__builtin_is_constant_evaluated()) {
        if constexpr (Count > 3) {
          if (index == 3) return this->w;
        }
        if constexpr (Count > 2) {
          if (index == 2) return this->z;
        }
        return index == 1 ? this->y : this->x;
      }
    }
    return reinterpret_cast<const T*>(this)[index];
  }

  /// It is const, so that a write to the copy does not pass unnoticed.
  template <int... Indices>
  constexpr const Vector<T, sizeof...(Indices)> swizzle() const {
    static_assert(((Indices < Count) && ...), "the swizzle names a part that the vector lacks");
    return {part<Indices>(*this)...};
  }
  template <int... Indices>
  Swizzle<T, Indices...> assignable() {
    static_assert(((Indices < Count) && ...), "the swizzle names a part that the vector lacks");
    return {&(*this)[0]};
  }

  constexpr Vector operator+() const { return *this; }
  constexpr Vector operator-() const {
    return map<Vector>([](T a) { return -a; }, *this);
  }
  constexpr Vector operator~() const {
    return map<Vector>([](T a) { return ~a; }, *this);
  }
  constexpr Vector<bool, Count> operator!() const { return *this == 0; }
  constexpr Vector& operator++() { return *this += 1; }
  constexpr Vector& operator--() { return *this -= 1; }
  constexpr Vector operator++(int) {
    const Vector before = *this;
    return ++*this, before;
  }
  constexpr Vector operator--(int) {
    const Vector before = *this;
    return --*this, before;
  }
};

#define FERRULE_VECTOR_OPERATOR(op, Element)                                           \
  template <typename A, typename B, Requires<is_vector<A> || is_vector<B>> = 0,        \
            typename V = Common<A, B>, typename T = ElementOf<V>>                      \
  constexpr Like<V, Element> operator op(A a, B b) {                                   \
    return map<Like<V, Element>>([](T left, T right) { return left op right; }, a, b); \
  }
#define FERRULE_VECTOR_ARITHMETIC(op)                           \
  FERRULE_VECTOR_OPERATOR(op, T)                                \
  template <typename V, typename B, Requires<is_vector<V>> = 0> \
  constexpr V& operator op##=(V& a, B b) {                      \
    return a = V(a op b);                                       \
  }                                                             \
  template <typename T, int... Indices, typename B>             \
  auto operator op##=(Swizzle<T, Indices...> a, B b) {          \
    return a = a.value() op b;                                  \
  }
FERRULE_VECTOR_ARITHMETIC(+)
FERRULE_VECTOR_ARITHMETIC(-)
FERRULE_VECTOR_ARITHMETIC(*)
FERRULE_VECTOR_ARITHMETIC(/)
FERRULE_VECTOR_ARITHMETIC(%)
FERRULE_VECTOR_ARITHMETIC(&)
FERRULE_VECTOR_ARITHMETIC(|)
FERRULE_VECTOR_ARITHMETIC(^)
FERRULE_VECTOR_ARITHMETIC(<<)
FERRULE_VECTOR_ARITHMETIC(>>)
FERRULE_VECTOR_OPERATOR(==, bool)
FERRULE_VECTOR_OPERATOR(!=, bool)
FERRULE_VECTOR_OPERATOR(<, bool)
FERRULE_VECTOR_OPERATOR(<=, bool)
FERRULE_VECTOR_OPERATOR(>, bool)
FERRULE_VECTOR_OPERATOR(>=, bool)
FERRULE_VECTOR_OPERATOR(&&, bool)
FERRULE_VECTOR_OPERATOR(||, bool)

template <typename T, int Columns, int Rows = Columns>
struct Matrix {
  using Column = Vector<T, Rows>;
  using Row = Vector<T, Columns>;
  Column columns[Columns];

  Matrix() = default;
  template <typename U, Requires<is_number<U>> = 0>
  constexpr Matrix(U diagonal) : columns{} {
    for (int i = 0; i < Columns && i < Rows; ++i) columns[i][i] = diagonal;
  }
  constexpr Matrix(Column a, Column b) : columns{a, b} {}
  constexpr Matrix(Column a, Column b, Column c) : columns{a, b, c} {}
  constexpr Matrix(Column a, Column b, Column c, Column d) : columns{a, b, c, d} {}
  template <typename... Values, Requires<sizeof...(Values) == Columns * Rows> = 0>
  Matrix(Values... values) {
    const T all[] = {T(values)...};
    for (int i = 0; i < Columns * Rows; ++i) columns[i / Rows][i % Rows] = all[i];
  }
  template <typename U>
  explicit Matrix(const Matrix<U, Columns, Rows>& other) {
    for (int i = 0; i < Columns; ++i) columns[i] = Column(other[i]);
  }

  constexpr Column& operator[](int index) { return columns[index]; }
  constexpr const Column& operator[](int index) const { return columns[index]; }

  Matrix& operator+=(const Matrix& other) {
    for (int i = 0; i < Columns; ++i) columns[i] += other[i];
    return *this;
  }
  Matrix& operator-=(const Matrix& other) { return *this += -other; }
  template <typename U>
  Matrix& operator*=(U other) {
    return *this = *this * other;
  }
  Matrix operator-() const { return *this * -1; }
  friend Matrix operator+(Matrix a, const Matrix& b) { return a += b; }
  friend Matrix operator-(Matrix a, const Matrix& b) { return a -= b; }

  template <typename U, Requires<is_number<U>> = 0>
  friend Matrix operator*(Matrix a, U factor) {
    for (Column& column : a.columns) column *= factor;
    return a;
  }
  template <typename U, Requires<is_number<U>> = 0>
  friend Matrix operator*(U factor, const Matrix& a) {
    return a * factor;
  }
  friend Column operator*(const Matrix& a, Row v) {
    Column sum = a[0] * v[0];
    for (int i = 1; i < Columns; ++i) sum += a[i] * v[i];
    return sum;
  }
  friend Row operator*(Column v, const Matrix& a) {
    Row sums = 0;
    for (int i = 0; i < Columns * Rows; ++i) sums[i / Rows] += v[i % Rows] * a[i / Rows][i % Rows];
    return sums;
  }
  template <int Others>
  friend Matrix<T, Others, Rows> operator*(const Matrix& a, const Matrix<T, Others, Columns>& b) {
    Matrix<T, Others, Rows> product;
    for (int i = 0; i < Others; ++i) product[i] = a * b[i];
    return product;
  }
};

}  // namespace types

namespace program::metal {

template <typename T, int Count>
using vec = Vector<T, Count>;
template <typename T, int Count>
using packed_vec = Vector<T, Count, true>;
template <typename T, int Columns, int Rows = Columns>
using matrix = types::Matrix<T, Columns, Rows>;

#define FERRULE_VECTORS_OF(name, T, count) \
  using name##count = vec<T, count>;       \
  using packed_##name##count = packed_vec<T, count>;
#define FERRULE_VECTORS(name, T) \
  FERRULE_VECTORS_OF(name, T, 2) FERRULE_VECTORS_OF(name, T, 3) FERRULE_VECTORS_OF(name, T, 4)
FERRULE_VECTORS(bool, bool)
FERRULE_VECTORS(char, int8_t)
FERRULE_VECTORS(uchar, uchar)
FERRULE_VECTORS(short, short)
FERRULE_VECTORS(ushort, ushort)
FERRULE_VECTORS(int, int)
FERRULE_VECTORS(uint, uint)
FERRULE_VECTORS(long, long)
FERRULE_VECTORS(ulong, ulong)
FERRULE_VECTORS(half, half)
FERRULE_VECTORS(bfloat, bfloat)
FERRULE_VECTORS(float, float)

#define FERRULE_MATRICES(T, columns)            \
  using T##columns##x2 = matrix<T, columns, 2>; \
  using T##columns##x3 = matrix<T, columns, 3>; \
  using T##columns##x4 = matrix<T, columns, 4>;
FERRULE_MATRICES(half, 2)
FERRULE_MATRICES(half, 3)
FERRULE_MATRICES(half, 4)
FERRULE_MATRICES(float, 2)
FERRULE_MATRICES(float, 3)
FERRULE_MATRICES(float, 4)

template <typename T, int Columns, int Rows>
matrix<T, Rows, Columns> transpose(const matrix<T, Columns, Rows>& a) {
  matrix<T, Rows, Columns> result;
  for (int i = 0; i < Columns * Rows; ++i) result[i % Rows][i / Rows] = a[i / Rows][i % Rows];
  return result;
}

template <typename T, int Size>
T determinant(const matrix<T, Size, Size>& a) {
  if constexpr (Size == 2) {
    return a[0][0] * a[1][1] - a[1][0] * a[0][1];
  } else {
    T sum = 0;
    for (int skipped = 0; skipped < Size; ++skipped) {
      matrix<T, Size - 1> minor;
      for (int i = 0; i < Size - 1; ++i) {
        for (int j = 0; j < Size - 1; ++j) minor[i][j] = a[i + (i >= skipped)][j + 1];
      }
      sum += (skipped % 2 == 0 ? 1 : -1) * a[skipped][0] * determinant(minor);
    }
    return sum;
  }
}

}  // namespace program::metal
}  // namespace ferrule::msl
