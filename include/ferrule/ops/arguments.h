// Argument types that let one signature take several forms.
#pragma once

#include <initializer_list>
#include <optional>
#include <utility>

#include "ferrule/array.h"

namespace ferrule {

/// An operand that may be a plain number. It refers to its array, so it is only for parameters.
///
/// A number is weak: only its kind counts, not its C++ type. An integer takes the dtype of the
/// array beside it (int32 beside bool) and must fit in it if the result is an integer; a float
/// takes the dtype of an inexact array, and otherwise float32. A number beyond the range of a float
/// is applied in a wider one, and only the result is rounded.
class ArrayOrScalar {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  ArrayOrScalar(const Array& array) noexcept : array_(&array) {}
  ArrayOrScalar(Scalar scalar) noexcept : scalar_(scalar) {}
  template <Element T>
  ArrayOrScalar(T value) noexcept : scalar_(value) {}
  // NOLINTEND(google-explicit-constructor)

  /// Null for a number.
  [[nodiscard]] const Array* array() const noexcept { return array_; }
  [[nodiscard]] Scalar scalar() const noexcept { return scalar_; }
  /// For a number, the dtype that it has by itself: bool, int32 (or the first of int64 and uint64
  /// that holds it), float32 or complex64.
  [[nodiscard]] Dtype dtype() const;

 private:
  const Array* array_ = nullptr;
  Scalar scalar_ = false;
};

/// One axis, several, or by default all of them.
class AxisChoice {
 public:
  AxisChoice() = default;
  // NOLINTBEGIN(google-explicit-constructor)
  AxisChoice(int axis) : axes_(Axes{axis}) {}
  AxisChoice(std::initializer_list<int> axes) : axes_(axes) {}
  AxisChoice(Axes axes) : axes_(std::move(axes)) {}
  /// `sum(a, true)` would otherwise sum over axis 1.
  AxisChoice(bool) = delete;
  // NOLINTEND(google-explicit-constructor)

  /// Null for all axes.
  [[nodiscard]] const Axes* listed() const noexcept { return axes_ ? &*axes_ : nullptr; }

 private:
  std::optional<Axes> axes_;
};

}  // namespace ferrule
