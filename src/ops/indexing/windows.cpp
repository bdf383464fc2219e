#include "ops/indexing/windows.h"

#include <algorithm>

namespace ferrule::detail {

Window whole_window(const Shape& shape) {
  return {.starts = Shape(shape.size(), 0), .steps = Shape(shape.size(), 1), .shape = shape};
}

void narrow(Window& window, int axis, const Slice& slice) {
  const std::int64_t size = window.shape[axis];
  const bool forward = slice.step > 0;
  // Going backward, the bounds run from the last element to one before the first.
  const std::int64_t low = forward ? 0 : -1;
  const std::int64_t high = low + size;
  const auto place = [&](std::optional<std::int64_t> bound, std::int64_t otherwise) {
    return bound ? std::clamp(*bound < 0 ? *bound + size : *bound, low, high) : otherwise;
  };
  const std::int64_t start = place(slice.start, forward ? low : high);
  const std::int64_t stop = place(slice.stop, forward ? high : low);
  std::int64_t count = std::max<std::int64_t>(forward ? stop - start : start - stop, 0);
  if (count > 0 && slice.step != 1) count = std::abs((count - 1) / slice.step) + 1;
  window.starts[axis] = count > 0 ? start : 0;
  window.steps[axis] = count > 1 ? slice.step : 1;
  window.shape[axis] = count;
}

bool is_whole(const Window& window, const Shape& shape) {
  return window.shape == shape && std::all_of(window.steps.begin(), window.steps.end(),
                                              [](std::int64_t step) { return step == 1; });
}

Array view_through(const Array& a, const Window& window) {
  return is_whole(window, a.shape()) ? a : make_slice(a, window);
}

Array slice_axis(const Array& a, int axis, const Slice& slice) {
  Window window = whole_window(a.shape());
  narrow(window, axis, slice);
  return view_through(a, window);
}

Array with_shape(const Array& a, const Shape& shape, DeviceId device) {
  return a.shape() == shape ? a : make_reshape(a, shape, device);
}

}  // namespace ferrule::detail
