// Matmuls of chosen blocks, matrices or ranges of their operands.
#include <algorithm>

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

/// The mask's value for each element of `a`.
Array spread_over(const Array& a, const Array& mask, std::int64_t block_size) {
  const Shape blocks{ceil_div(a.shape(-2), block_size), ceil_div(a.shape(-1), block_size)};
  Array spread = atleast_2d(mask);
  if (!broadcasts_to({spread.shape(-2), spread.shape(-1)}, blocks)) {
    refuse("block_masked_mm", "a mask has shape {}, but the matrix of shape {} has {} blocks.",
           mask.shape(), a.shape(), blocks);
  }
  Shape shape = spread.shape();
  std::copy(blocks.begin(), blocks.end(), shape.end() - 2);
  spread = broadcast_to(spread, shape);
  for (const int axis : {-2, -1})
    spread = take(spread, floor_divide(arange(a.shape(axis)), block_size), axis);
  return spread;
}

/// A matrix whose blocks are scaled, or left out where the mask is 0.
struct Masked {
  Array values;
  Array is_kept;
};

Masked masked(const Array& a, const std::optional<Array>& mask, std::int64_t block_size) {
  if (!mask) return {a, broadcast_to(Array(true), {a.shape(-2), a.shape(-1)})};
  const Array spread = spread_over(a, *mask, block_size);
  if (mask->dtype() == Dtype::Bool) return {where(spread, a, 0), spread};
  // Finite values stay, for the gradient of the mask.
  return {where(spread != 0 || isfinite(a), a, 0) * astype(spread, a.dtype()), spread != 0};
}

/// A NaN or an infinity that meets only blocks which are left out must not meet their zeros.
Array matmul_of_kept(const Masked& a, const Masked& b, std::int64_t block_size) {
  const auto any_in_blocks = [&](const Array& flags) {
    const std::int64_t depth = flags.shape(-1);
    std::vector<PadWidth> widths(flags.ndim());
    widths.back().second = round_up(depth, block_size) - depth;
    const Shape blocks{ceil_div(depth, block_size), block_size};
    return astype(any(unflatten(pad(flags, widths), -1, blocks), -1), Dtype::Float32);
  };
  const auto meet = [&](const Array& left, const Array& right) {
    return matmul(any_in_blocks(left), matrix_transpose(any_in_blocks(matrix_transpose(right)))) >
           0;
  };
  const Array a_is_finite = isfinite(a.values);
  const Array b_is_finite = isfinite(b.values);
  return where(meet(!a_is_finite, b.is_kept) || meet(a.is_kept, !b_is_finite),
               stop_gradient(matmul(a.values, b.values)),
               matmul(where(a_is_finite, a.values, 0), where(b_is_finite, b.values, 0)));
}

}  // namespace

Array block_masked_mm(const Array& a, const Array& b, std::int64_t block_size,
                      const BlockMasks& masks, StreamOrDevice where) {
  const DeviceScope scope(where);
  check_operands("block_masked_mm", a, b);
  if (block_size != 32 && block_size != 64)
    refuse("block_masked_mm", "the block size is 32 or 64, not {}.", block_size);
  const Dtype dtype = promote_types(a.dtype(), b.dtype());
  // Masks that scale would otherwise round, and might overflow, at each step.
  const auto scales = [](const std::optional<Array>& mask) {
    return mask && mask->dtype() != Dtype::Bool;
  };
  const Dtype working =
      scales(masks.a) || scales(masks.b) || scales(masks.out) ? working_dtype(dtype) : dtype;
  return as_matrices(a, b, [&](const Array& given_a, const Array& given_b) {
    const Masked left = masked(astype(given_a, working), masks.a, block_size);
    const Masked right = masked(astype(given_b, working), masks.b, block_size);
    const Array result = masks.a || masks.b ? matmul_of_kept(left, right, block_size)
                                            : matmul(left.values, right.values);
    return astype(masked(result, masks.out, block_size).values, dtype);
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
