// Windows over an array, from Python's slices.
#pragma once

#include "ferrule/ops/indexing.h"
#include "graph/nodes.h"

namespace ferrule::detail {

Window whole_window(const Shape& shape);
/// Narrows an axis that is still whole. The step is not 0.
void narrow(Window& window, int axis, const Slice& slice);
/// Whether the window takes every element, in order.
bool is_whole(const Window& window, const Shape& shape);
/// `a` itself if the window is whole.
Array view_through(const Array& a, const Window& window);
Array slice_axis(const Array& a, int axis, const Slice& slice);

/// `a` itself if it has that shape, which must have as many elements.
Array with_shape(const Array& a, const Shape& shape, DeviceId device);

}  // namespace ferrule::detail
