// The shape ops that build a larger array from copies.
#include <algorithm>

#include "ferrule/ops.h"
#include "ops/checks.h"
#include "ops/indexing/windows.h"

namespace ferrule {

using namespace detail;

namespace {

/// Empty parts count toward the dtype, and are then left out.
Array join(const std::vector<Array>& arrays, int axis, DeviceId device) {
  Dtype dtype = arrays.front().dtype();
  for (const Array& a : arrays) dtype = promote_types(dtype, a.dtype());
  SmallVector<Array, 4> parts;
  for (const Array& a : arrays) {
    if (a.shape()[axis] != 0) parts.push_back(operand_as(a, dtype, device));
  }
  if (parts.empty()) return operand_as(arrays.front(), dtype, device);
  if (parts.size() == 1) return parts.front();
  return make_concatenate({parts.data(), parts.size()}, axis, device);
}

/// Views `a` as `narrow_shape`, broadcasts that, and gives the result the shape `merged`.
Array spread(const Array& a, const Shape& narrow_shape, const Shape& wide_shape,
             const Shape& merged, StreamOrDevice where) {
  if (narrow_shape == wide_shape) return with_shape(a, merged, where.device());
  const Array wide = broadcast_to(with_shape(a, narrow_shape, where.device()), wide_shape, where);
  return with_shape(wide, merged, where.device());
}

/// For each place of a padded axis, the place of the array that it copies.
Array pad_sources(std::int64_t size, PadWidth width, PadMode mode, StreamOrDevice s) {
  const Array place = arange(-width.first, size + width.second, 1, Dtype::Int64, s);
  if (size == 1) return clip(place, 0, size - 1, s);
  const bool repeats_edge = mode == PadMode::Symmetric;
  const std::int64_t period = repeats_edge ? 2 * size : 2 * size - 2;
  const Array phase = remainder(place, period, s);
  return minimum(phase, subtract(repeats_edge ? period - 1 : period, phase, s), s);
}

/// Borders that are views of the array need no index for each element.
Array padded_along(const Array& a, int axis, PadWidth width, PadMode mode, StreamOrDevice s) {
  const std::int64_t size = a.shape(axis);
  if (mode != PadMode::Edge && std::max(width.first, width.second) >= size)
    return take(a, pad_sources(size, width, mode, s), axis, s);
  const auto border = [&](std::int64_t count, bool is_last) {
    if (mode == PadMode::Edge) {
      Shape shape = a.shape();
      shape[axis] = count;
      const std::int64_t edge = is_last ? size - 1 : 0;
      return broadcast_to(slice_axis(a, axis, {edge, edge + 1}), shape, s);
    }
    const std::int64_t skipped = mode == PadMode::Reflect ? 1 : 0;
    const std::int64_t first = is_last ? size - skipped - count : skipped;
    return flip(slice_axis(a, axis, {first, first + count}), axis, s);
  };
  std::vector<Array> parts{a};
  if (width.first > 0) parts.insert(parts.begin(), border(width.first, false));
  if (width.second > 0) parts.push_back(border(width.second, true));
  return concatenate(parts, axis, s);
}

}  // namespace

Array concatenate(const std::vector<Array>& arrays, std::optional<int> given_axis,
                  StreamOrDevice where) {
  if (arrays.empty()) refuse("concatenate", "give at least one array.");
  if (!given_axis) {
    std::vector<Array> flat;
    flat.reserve(arrays.size());
    for (const Array& a : arrays) flat.push_back(flatten(a, 0, -1, where));
    return concatenate(flat, 0, where);
  }
  const Shape& first = arrays.front().shape();
  if (arrays.size() == 1 && first.empty()) return arrays.front();
  const int axis = checked_axis("concatenate", *given_axis, arrays.front().ndim());
  std::int64_t length = 0;
  for (const Array& a : arrays) {
    Shape shape = a.shape();
    if (shape.size() == first.size()) shape[axis] = first[axis];
    if (shape != first) {
      refuse("concatenate", "the shapes {} and {} must be equal apart from axis {}.", first,
             a.shape(), axis);
    }
    length = checked_sum("concatenate", length, a.shape()[axis]);
  }
  return join(arrays, axis, where.device());
}

Array stack(const std::vector<Array>& arrays, int axis, StreamOrDevice where) {
  if (arrays.empty()) refuse("stack", "give at least one array.");
  axis = checked_axis("stack", axis, arrays.front().ndim() + 1);
  std::vector<Array> parts;
  parts.reserve(arrays.size());
  for (const Array& a : arrays) {
    if (a.shape() != arrays.front().shape()) {
      refuse("stack", "all arrays must have the same shape, but got {} and {}.",
             arrays.front().shape(), a.shape());
    }
    parts.push_back(expand_dims(a, axis, where));
  }
  return join(parts, axis, where.device());
}

Array repeat(const Array& a, std::int64_t count, std::optional<int> given_axis,
             StreamOrDevice where) {
  if (!given_axis) return repeat(flatten(a, 0, -1, where), count, 0, where);
  if (count < 0) refuse("repeat", "the count, {}, must not be negative.", count);
  const int axis = checked_axis("repeat", *given_axis, a.ndim());
  Shape narrow_shape = a.shape();
  narrow_shape.insert(narrow_shape.begin() + axis + 1, 1);
  Shape wide_shape = narrow_shape;
  wide_shape[axis + 1] = count;
  Shape merged = a.shape();
  merged[axis] = checked_product("repeat", merged[axis], count);
  return spread(a, narrow_shape, wide_shape, merged, where);
}

Array tile(const Array& a, const Shape& counts, StreamOrDevice where) {
  Shape narrow_shape;
  Shape wide_shape;
  Shape merged;
  for (std::size_t back = std::max(counts.size(), a.shape().size()); back > 0; --back) {
    const std::int64_t count = back <= counts.size() ? *(counts.end() - back) : 1;
    const std::int64_t size = back <= a.shape().size() ? *(a.shape().end() - back) : 1;
    if (count < 0) refuse("tile", "the counts {} must not be negative.", counts);
    if (count != 1) {
      narrow_shape.push_back(1);
      wide_shape.push_back(count);
    }
    narrow_shape.push_back(size);
    wide_shape.push_back(size);
    merged.push_back(checked_product("tile", size, count));
  }
  return spread(a, narrow_shape, wide_shape, merged, where);
}

Array pad(const Array& a, const std::vector<PadWidth>& widths, PadMode mode, ArrayOrScalar value,
          StreamOrDevice where) {
  if (widths.size() != 1 && widths.size() != a.shape().size()) {
    refuse("pad", "got {} pairs of widths for the shape {}. Give one, or one for each axis.",
           widths.size(), a.shape());
  }
  Array padded = a;
  Shape shape = a.shape();
  Window inside = whole_window(shape);
  for (int axis = 0; axis < a.ndim(); ++axis) {
    const PadWidth width = widths[widths.size() == 1 ? 0 : axis];
    if (width.first < 0 || width.second < 0) {
      refuse("pad", "the widths ({}, {}) of axis {} must not be negative.", width.first,
             width.second, axis);
    }
    const std::int64_t size = shape[axis];
    shape[axis] = checked_sum("pad", checked_sum("pad", size, width.first), width.second);
    inside.starts[axis] = width.first;
    if (mode == PadMode::Constant || shape[axis] == size) continue;
    if (size == 0) refuse("pad", "axis {} is empty, so only a constant can extend it.", axis);
    padded = padded_along(padded, axis, width, mode, where);
  }
  if (padded.shape() == shape) return padded;
  check_fits("pad", value, a.dtype());
  if (a.size() == 0) return full(shape, value, a.dtype(), where);
  // With one element for all of the border, a kernel can read the result in pieces.
  const Array border = broadcast_to(operand_as(value, a.dtype(), where.device()), shape, where);
  return make_slice_update(border, a, inside, where.device());
}

std::vector<Array> unstack(const Array& a, int axis, StreamOrDevice where) {
  axis = checked_axis("unstack", axis, a.ndim());
  check_part_count("unstack", a.shape(axis));
  std::vector<Array> parts;
  parts.reserve(a.shape(axis));
  for (std::int64_t i = 0; i < a.shape(axis); ++i)
    parts.push_back(squeeze(slice_axis(a, axis, {i, i + 1}), axis, where));
  return parts;
}

Array roll(const Array& a, const Shape& shifts, const AxisChoice& axes, StreamOrDevice where) {
  const Axes* listed = axes.listed();
  if (listed == nullptr)
    return reshape(roll(reshape(a, {a.size()}, where), shifts, 0, where), a.shape(), where);
  if (shifts.size() != listed->size() && shifts.size() != 1 && listed->size() != 1) {
    refuse("roll", "{} shifts do not pair up with {} axes.", shifts.size(), listed->size());
  }
  Array result = a;
  for (std::size_t i = 0; i < (shifts.size() == 1 ? listed->size() : shifts.size()); ++i) {
    const int axis = checked_axis("roll", (*listed)[i % listed->size()], a.ndim());
    const std::int64_t cut = a.size() == 0 ? 0 : -(shifts[i % shifts.size()] % a.shape(axis));
    if (cut != 0)
      result = concatenate({slice_axis(result, axis, {cut}), slice_axis(result, axis, {0, cut})},
                           axis, where);
  }
  return result;
}

}  // namespace ferrule
