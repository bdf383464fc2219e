// Ops that go by the order of elements. It rises, NaN comes last, and equal elements keep their
// order. Complex numbers go by their real and then their imaginary parts.
//
// With no axis, the array is flattened first. Indices are uint32.
#pragma once

#include <cstdint>
#include <optional>

#include "ferrule/ops/arguments.h"

namespace ferrule {

Array sort(const Array& a, std::optional<int> axis = -1, StreamOrDevice where = {});
Array argsort(const Array& a, std::optional<int> axis = -1, StreamOrDevice where = {});

/// Puts element `kth` where a sort would, with none larger before it and none smaller after it.
Array partition(const Array& a, std::int64_t kth, std::optional<int> axis = -1,
                StreamOrDevice where = {});
Array argpartition(const Array& a, std::int64_t kth, std::optional<int> axis = -1,
                   StreamOrDevice where = {});
/// The `count` largest elements, in no promised order.
Array topk(const Array& a, std::int64_t count, std::optional<int> axis = -1,
           StreamOrDevice where = {});

/// NaN if there is one; float32 for integers. The axes must not be empty.
Array median(const Array& a, const AxisChoice& axes = {}, bool keepdims = false,
             StreamOrDevice where = {});

enum class Side : std::uint8_t { Left, Right };

/// Where each value would go into a sorted vector: on that side of the elements equal to it.
Array searchsorted(const Array& sorted, const Array& values, Side side = Side::Left,
                   StreamOrDevice where = {});

}  // namespace ferrule
