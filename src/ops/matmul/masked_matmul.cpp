// Matrix products of chosen blocks, matrices or ranges of their operands.
#include "base/sizes.h"
#include "ferrule/ops.h"
#include "ops/checks.h"
#include "ops/quantized/quantized_matmul.h"
#include "runtime/device_scope.h"

namespace ferrule {

using namespace detail;

namespace {

void check_operands(std::string_view op, const Array& a, const Array& b) {
  if (!is_floating(promote_types(a.dtype(), b.dtype())))
    refuse(op, "it needs real floats, not {} and {}.", name_of(a.dtype()), name_of(b.dtype()));
  if (a.ndim() == 0 || b.ndim() == 0 || a.shape(-1) != b.shape(b.ndim() == 1 ? 0 : -2))
    refuse(op, "a has shape {} and b has shape {}, whose columns and rows must match.", a.shape(),
           b.shape());
}

/// Calls `multiply` with a vector as a row on the left or a column on the right, and drops its
/// axis.
template <typename Multiply>
Array as_matrices(const Array& a, const Array& b, const Multiply& multiply) {
  const Array result =
      multiply(a.ndim() == 1 ? expand_dims(a, 0) : a, b.ndim() == 1 ? expand_dims(b, 1) : b);
  Axes added;
  if (a.ndim() == 1) added.push_back(-2);
  if (b.ndim() == 1) added.push_back(-1);
  return squeeze(result, added);
}

Array masked(const Array& a, const std::optional<Array>& mask, std::int64_t block_size) {
  if (!mask) return a;
  const Shape blocks{ceil_div(a.shape(-2), block_size), ceil_div(a.shape(-1), block_size)};
  Array spread = atleast_2d(*mask);
  if (!broadcasts_to({spread.shape(-2), spread.shape(-1)}, blocks)) {
    refuse("block_masked_mm", "a mask has shape {}, but the matrix of shape {} has {} blocks.",
           mask->shape(), a.shape(), blocks);
  }
  for (const int axis : {-2, -1})
    spread = take(spread, floor_divide(arange(a.shape(axis)), block_size), axis);
  return mask->dtype() == Dtype::Bool ? where(spread, a, 0) : a * astype(spread, a.dtype());
}

}  // namespace

Array block_masked_mm(const Array& a, const Array& b, std::int64_t block_size,
                      const BlockMasks& masks, StreamOrDevice where) {
  const DeviceScope scope(where);
  check_operands("block_masked_mm", a, b);
  if (block_size != 32 && block_size != 64)
    refuse("block_masked_mm", "the block size is 32 or 64, not {}.", block_size);
  const Dtype dtype = promote_types(a.dtype(), b.dtype());
  return as_matrices(
      astype(a, dtype), astype(b, dtype), [&](const Array& left, const Array& right) {
        return masked(matmul(masked(left, masks.a, block_size), masked(right, masks.b, block_size)),
                      masks.out, block_size);
      });
}

Array gather_mm(const Array& a, const Array& b, const std::optional<Array>& a_indices,
                const std::optional<Array>& b_indices, StreamOrDevice where) {
  const DeviceScope scope(where);
  check_operands("gather_mm", a, b);
  return as_matrices(a, b, [&](const Array& left, const Array& right) {
    if (!a_indices && !b_indices) return matmul(left, right);
    const Dtype dtype = promote_types(a.dtype(), b.dtype());
    return quantized_matmul("gather_mm", astype(left, dtype),
                            {matrix_transpose(astype(right, dtype))}, {}, {a_indices, b_indices});
  });
}

Array segmented_mm(const Array& a, const Array& b, const Array& segments, StreamOrDevice stream) {
  constexpr std::string_view op = "segmented_mm";
  const DeviceScope scope(stream);
  check_operands(op, a, b);
  if (a.ndim() != 2 || b.ndim() != 2)
    refuse(op, "it needs two matrices, but got shapes {} and {}.", a.shape(), b.shape());
  if (!is_integer(segments.dtype()) || segments.ndim() == 0 || segments.shape(-1) != 2) {
    refuse(op, "the segments must be pairs of integers, not {} of shape {}.",
           name_of(segments.dtype()), segments.shape());
  }
  const std::vector<Array> bounds = split(astype(segments, Dtype::Int64), 2, -1);
  const Array k = arange(a.shape(1));
  const Array inside = k >= bounds[0] && k < bounds[1];
  // Both are masked, as 0 times an infinity outside the segment would be NaN.
  return matmul(where(expand_dims(inside, -2), a, 0), where(expand_dims(inside, -1), b, 0));
}

}  // namespace ferrule
