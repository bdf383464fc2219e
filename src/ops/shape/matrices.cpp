#include <algorithm>
#include <numbers>

#include "ferrule/ops.h"
#include "ops/checks.h"

namespace ferrule {

using namespace detail;

namespace {

Array diagonal_for(std::string_view op, const Array& a, std::int64_t offset, int first, int second,
                   StreamOrDevice s) {
  if (a.ndim() < 2) refuse(op, "the array needs two axes, but has shape {}.", a.shape());
  first = checked_axis(op, first, a.ndim());
  second = checked_axis(op, second, a.ndim());
  if (first == second) refuse(op, "both axes are {}, in shape {}.", first, a.shape());
  offset = std::clamp(offset, -a.shape(first), a.shape(second));
  const std::int64_t top = std::max<std::int64_t>(-offset, 0);
  const std::int64_t left = std::max<std::int64_t>(offset, 0);
  const std::int64_t count = std::min(a.shape(first) - top, a.shape(second) - left);
  const Array matrices = moveaxis(moveaxis(a, first, -1), second < first ? second : second - 1, -1);
  return get_items(
      matrices,
      {Ellipsis{}, arange(top, top + count, 1, {}, s), arange(left, left + count, 1, {}, s)}, s);
}

/// Evenly spaced from -1 to 1, in single precision.
Array window_places(std::int64_t length, StreamOrDevice s) {
  if (length <= 1) return zeros({std::max<std::int64_t>(length, 0)}, Dtype::Float32, s);
  return divide(astype(arange(1 - length, length, 2, {}, s), Dtype::Float32, s), length - 1, s);
}

/// c + c1 cos(pi x) + c2 cos(2 pi x).
Array cosine_window(std::int64_t length, double constant, double first, double second,
                    StreamOrDevice s) {
  const Array cosine = cos(multiply(window_places(length, s), std::numbers::pi, s), s);
  return add(multiply(add(multiply(cosine, 2 * second, s), first, s), cosine, s), constant - second,
             s);
}

}  // namespace

Array diagonal(const Array& a, std::int64_t offset, int first, int second, StreamOrDevice where) {
  return diagonal_for("diagonal", a, offset, first, second, where);
}

Array diag(const Array& a, std::int64_t k, StreamOrDevice s) {
  if (a.ndim() == 2) return diagonal_for("diag", a, k, 0, 1, s);
  if (a.ndim() != 1)
    refuse("diag", "the array must have one or two axes, but has shape {}.", a.shape());
  const std::int64_t above = std::max<std::int64_t>(k, 0);
  const std::int64_t below = checked_product("diag", std::min<std::int64_t>(k, 0), -1);
  const std::int64_t side = checked_sum("diag", a.size(), above + below);
  check_shape("diag", {side, side});
  const Array columns = pad(a, {{above, below}}, PadMode::Constant, 0, s);
  return where(eye(side, side, k, Dtype::Bool, s), columns, zeros({}, a.dtype(), s), s);
}

Array trace(const Array& a, std::int64_t offset, int first, int second, std::optional<Dtype> dtype,
            StreamOrDevice s) {
  const Array elements = diagonal_for("trace", a, offset, first, second, s);
  return sum(astype(elements, dtype.value_or(a.dtype()), s), -1, false, s);
}

Array matrix_transpose(const Array& a, StreamOrDevice where) {
  if (a.ndim() < 2)
    refuse("matrix_transpose", "the array needs two axes, but has shape {}.", a.shape());
  return swapaxes(a, -1, -2, where);
}

Array kron(const Array& a, const Array& b, StreamOrDevice s) {
  Shape coarse;
  Shape fine;
  Shape shape;
  for (int axis = -std::max(a.ndim(), b.ndim()); axis < 0; ++axis) {
    const std::int64_t blocks = -axis <= a.ndim() ? a.shape(axis) : 1;
    const std::int64_t block = -axis <= b.ndim() ? b.shape(axis) : 1;
    for (const std::int64_t size : {blocks, std::int64_t{1}}) coarse.push_back(size);
    for (const std::int64_t size : {std::int64_t{1}, block}) fine.push_back(size);
    shape.push_back(checked_product("kron", blocks, block));
  }
  return reshape(multiply(reshape(a, coarse, s), reshape(b, fine, s), s), shape, s);
}

Array vecdot(const Array& a, const Array& b, int axis, StreamOrDevice s) {
  const int rank = static_cast<int>(common_shape("vecdot", a.shape(), b.shape()).size());
  const int from_end = rank - (axis < 0 ? axis + rank : axis);
  if (from_end < 1 || from_end > std::min(a.ndim(), b.ndim()) ||
      a.shape(-from_end) != b.shape(-from_end)) {
    refuse("vecdot", "the shapes {} and {} do not share an axis {}.", a.shape(), b.shape(), axis);
  }
  const Dtype dtype = common_dtype("vecdot", a, b);
  const Dtype working = is_half(dtype) ? Dtype::Float32 : dtype;
  const Array total = sum(multiply(conjugate(astype(a, working, s), s), astype(b, working, s), s),
                          -from_end, false, s);
  return is_half(dtype) ? astype(total, dtype, s) : total;
}

std::vector<Array> meshgrid(const std::vector<Array>& arrays, bool sparse, GridOrder order,
                            StreamOrDevice where) {
  const bool swaps = order == GridOrder::Cartesian && arrays.size() > 1;
  std::vector<Array> grids;
  grids.reserve(arrays.size());
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    Shape shape(arrays.size(), 1);
    shape[swaps && i < 2 ? 1 - i : i] = arrays[i].size();
    grids.push_back(reshape(arrays[i], shape, where));
  }
  return sparse ? grids : broadcast_arrays(grids, where);
}

Array bartlett(std::int64_t length, StreamOrDevice s) {
  return subtract(1, abs(window_places(length, s), s), s);
}
Array blackman(std::int64_t length, StreamOrDevice where) {
  return cosine_window(length, 0.42, 0.5, 0.08, where);
}
Array hamming(std::int64_t length, StreamOrDevice where) {
  return cosine_window(length, 0.54, 0.46, 0, where);
}
Array hanning(std::int64_t length, StreamOrDevice where) {
  return cosine_window(length, 0.5, 0.5, 0, where);
}

}  // namespace ferrule
