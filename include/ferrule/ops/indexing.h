// Reading and replacing chosen elements. An update gives a new array, and reuses the old one's
// memory if nothing else holds it.
//
// A negative index counts from the end. An integer out of range throws OutOfRange. An element of an
// index array that is out of range reads as NaN from floats and complex numbers. Any other such
// read or write throws OutOfRange when its result, or what is computed from that, is evaluated or
// read.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>

#include "ferrule/ops/arguments.h"

namespace ferrule {

/// Python's `start:stop:step`.
struct Slice {
  std::optional<std::int64_t> start = {};
  std::optional<std::int64_t> stop = {};
  std::int64_t step = 1;
};
/// Python's `None`: adds an axis of size 1.
struct NewAxis {};
/// Python's `...`: stands for the axes that no other index takes.
struct Ellipsis {};

/// `a[indices]`, by NumPy's rules. A mask is evaluated, because the result's shape depends on it.
Array get_items(const Array& a, std::span<const Index> indices, StreamOrDevice where = {});
/// `a` after `a[indices] = value`. The value is cast to the dtype of `a`. Where indices repeat, any
/// one write wins. A mask is evaluated only beside other arrays, or to check a count of values
/// outside a transform.
Array set_items(const Array& a, std::span<const Index> indices, ArrayOrScalar value,
                StreamOrDevice where = {});

enum class Update : std::uint8_t { Add, Subtract, Multiply, Divide, Maximum, Minimum };

/// `a` with `value`, cast to its dtype, combined into `a[indices]`. Every repeat of an index
/// counts, on a GPU in no fixed order.
Array update_items(const Array& a, std::span<const Index> indices, Update update,
                   ArrayOrScalar value, StreamOrDevice where = {});

inline Array update_items(const Array& a, std::initializer_list<Index> indices, Update update,
                          ArrayOrScalar value, StreamOrDevice where = {}) {
  return update_items(a, std::span(indices), update, value, where);
}
inline Array get_items(const Array& a, std::initializer_list<Index> indices,
                       StreamOrDevice where = {}) {
  return get_items(a, std::span(indices), where);
}
inline Array set_items(const Array& a, std::initializer_list<Index> indices, ArrayOrScalar value,
                       StreamOrDevice where = {}) {
  return set_items(a, std::span(indices), value, where);
}

/// A block of shape `sizes` that starts at `starts[i]` on axis `axes[i]`, and at 0 on the others.
Array slice(const Array& a, const Array& starts, const Axes& axes, const Shape& sizes,
            StreamOrDevice where = {});
/// `a` with `update` written over the block that starts there.
Array slice_update(const Array& a, const Array& update, const Array& starts, const Axes& axes,
                   StreamOrDevice where = {});

// With no axis, these index the flat array.

/// The axes of `indices` take the place of `axis`.
Array take(const Array& a, const Array& indices, std::optional<int> axis = {},
           StreamOrDevice where = {});
Array take(const Array& a, std::int64_t index, std::optional<int> axis = {},
           StreamOrDevice where = {});
/// `indices` has the rank of `a`, and the two broadcast on every other axis.
Array take_along_axis(const Array& a, const Array& indices, std::optional<int> axis = -1,
                      StreamOrDevice where = {});
/// `a` with `values` at the places that `take_along_axis` reads.
Array put_along_axis(const Array& a, const Array& indices, ArrayOrScalar values,
                     std::optional<int> axis = {}, StreamOrDevice where = {});

}  // namespace ferrule
