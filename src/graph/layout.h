// Where an array's elements lie in its storage, and how views change that.
//
// Note [Layouts are known early]
// Every computed node is dense and row-major, and a view's layout follows from its input's. So each
// node knows its layout from the moment that it is made. Whether a reshape or a matrix product
// needs a copy is then settled at the call, and is plain in the graph that plans are keyed by.
#pragma once

#include <cstdint>
#include <optional>

#include "ferrule/shape.h"

namespace ferrule::detail {

/// In elements. The stride of an axis of size 1 means nothing.
struct Layout {
  Strides strides;
  std::int64_t offset = 0;
};

/// A set of axes, one bit each.
using AxisMask = std::uint32_t;
constexpr bool has_axis(AxisMask mask, std::size_t axis) { return ((mask >> axis) & 1U) != 0; }

bool is_contiguous(const Shape& shape, const Strides& strides);

/// The lowest and the highest offset of any element. The shape must not be empty.
struct Extent {
  std::int64_t first;
  std::int64_t last;
};
Extent extent_of(const Shape& shape, const Layout& layout);

/// None if no strides can give the new shape.
std::optional<Strides> reshaped_strides(const Shape& shape, const Strides& strides,
                                        const Shape& new_shape);
Strides broadcast_strides(const Shape& shape, const Strides& strides, std::size_t new_rank);

struct MatrixStrides {
  std::int64_t row;
  std::int64_t column;
};
/// Of the last two axes, as BLAS would take them; none if it could not.
std::optional<MatrixStrides> matrix_strides(const Shape& shape, const Strides& strides);

}  // namespace ferrule::detail
