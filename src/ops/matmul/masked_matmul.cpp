// Matmuls of chosen blocks, matrices or ranges of their operands.
#include "ops/matmul/masked_matmul.h"

#include <algorithm>

#include "base/sizes.h"
#include "ferrule/ops.h"
#include "graph/trace.h"
#include "ops/checks.h"
#include "ops/composites.h"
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

/// The mask's value for each block of a matrix.
Array over_blocks(const Array& mask, const Shape& matrix, std::int64_t block_size) {
  const Shape blocks{ceil_div(*(matrix.end() - 2), block_size),
                     ceil_div(matrix.back(), block_size)};
  const Array given = atleast_2d(mask);
  if (!broadcasts_to({given.shape(-2), given.shape(-1)}, blocks)) {
    refuse("block_masked_mm", "a mask has shape {}, but the matrix of shape {} has {} blocks.",
           mask.shape(), matrix, blocks);
  }
  Shape shape = given.shape();
  std::copy(blocks.begin(), blocks.end(), shape.end() - 2);
  return broadcast_to(given, shape);
}

bool scales(const std::optional<Array>& mask) { return mask && mask->dtype() != Dtype::Bool; }

Array scaled(const Array& a, const std::optional<Array>& mask, std::int64_t block_size) {
  if (!scales(mask)) return a;
  Array spread = over_blocks(*mask, a.shape(), block_size);
  for (const int axis : {-2, -1})
    spread = take(spread, floor_divide(arange(a.shape(axis)), block_size), axis);
  // Finite values stay, for the gradient of the mask.
  return where(spread != 0 || isfinite(a), a, 0) * astype(spread, a.dtype());
}

/// The flags are for the blocks of (..., m, n, k).
Array matmul_of_kept(const Array& a, const Array& b, const Array& kept, std::int64_t block_size) {
  const auto leading = [](const Array& x, int rank) {
    return Shape(x.shape().begin(), x.shape().end() - rank);
  };
  constexpr std::string_view op = "block_masked_mm";
  Shape shape = common_shape(op, common_shape(op, leading(a, 2), leading(b, 2)), leading(kept, 3));
  const auto stacked = [&](const Array& x, int rank) {
    Shape whole = shape;
    Shape stack{element_count(shape)};
    for (Shape* each : {&whole, &stack}) each->append(x.shape().end() - rank, x.shape().end());
    return reshape(broadcast_to(x, whole), stack);
  };
  const Array products = composite_of(Arrays{stacked(a, 2), stacked(b, 2), stacked(kept, 3)},
                                      MaskedMatmulParameters{static_cast<int>(block_size)});
  shape.push_back(a.shape(-2));
  shape.push_back(b.shape(-1));
  return reshape(products, shape);
}

Array masked_product(const Array& a, const Array& b, const BlockMasks& masks,
                     std::int64_t block_size) {
  if (!masks.a && !masks.b && !masks.out) return matmul(a, b);
  const auto blocks = [&](const std::optional<Array>& mask, const Shape& matrix) {
    return over_blocks(mask.value_or(Array(true)), matrix, block_size);
  };
  const Array each[] = {expand_dims(blocks(masks.a, a.shape()), -2),
                        expand_dims(matrix_transpose(blocks(masks.b, b.shape())), -3),
                        expand_dims(blocks(masks.out, {a.shape(-2), b.shape(-1)}), -1)};
  const Array left = scaled(a, masks.a, block_size);
  const Array right = scaled(b, masks.b, block_size);
  const Array kept = each[0] != 0 && each[1] != 0 && each[2] != 0;
  Array product = matmul_of_kept(left, right, kept, block_size);
  const auto may_be_learned = [](const std::optional<Array>& mask) {
    return scales(mask) && is_traced(*mask->node());
  };
  if (may_be_learned(masks.a) || may_be_learned(masks.b) || may_be_learned(masks.out)) {
    // A block that is scaled by 0 adds nothing, but gives its mask a gradient.
    Array is_zeroed = !kept;
    for (const Array& mask : each) {
      if (mask.dtype() == Dtype::Bool) is_zeroed = is_zeroed && mask;
    }
    product = product + matmul_of_kept(where(isfinite(left), left, 0),
                                       where(isfinite(right), right, 0), is_zeroed, block_size);
  }
  return scaled(product, masks.out, block_size);
}

Array decompose_segments(const Array& a, const Array& b, const Array& segments) {
  const std::vector<Array> bounds = split(segments, 2, -1);
  const Array k = arange(a.shape(-1));
  const Array inside = k >= bounds[0] && k < bounds[1];
  // Both are masked, as 0 times an infinity outside the segment would be NaN.
  return matmul(where(expand_dims(inside, -2), a, 0), where(expand_dims(inside, -1), b, 0));
}

/// It multiplies each block of the depth apart.
Array decompose_blocks(const Array& a, const Array& b, Array kept, std::int64_t block_size) {
  const Shape blocks{kept.shape(-1), block_size};
  const auto cut = [&](const Array& x) {
    const Array padded =
        pad(x, std::vector<PadWidth>{{0, 0}, {0, 0}, {0, element_count(blocks) - x.shape(-1)}});
    return swapaxes(unflatten(astype(padded, working_dtype(x.dtype())), -1, blocks), 1, 2);
  };
  const Array terms = matmul(cut(a), matrix_transpose(cut(matrix_transpose(b))));
  kept = moveaxis(kept, -1, 1);
  for (const int axis : {-2, -1})
    kept = take(kept, floor_divide(arange(terms.shape(axis)), block_size), axis);
  return astype(sum(where(kept, terms, 0), 1), a.dtype());
}

Array decompose(std::span<const Array> inputs, const CompositeParameters& given, DeviceId device) {
  const DeviceScope scope(device);
  const int block_size = std::get<MaskedMatmulParameters>(given).block_size;
  return block_size == 0 ? decompose_segments(inputs[0], inputs[1], inputs[2])
                         : decompose_blocks(inputs[0], inputs[1], inputs[2], block_size);
}

}  // namespace

Array detail::composite_of(std::span<const Array> inputs,
                           const MaskedMatmulParameters& parameters) {
  return make_composite(parameters, decompose, inputs,
                        {inputs[0].shape(0), inputs[0].shape(1), inputs[1].shape(2)},
                        default_device());
}

Array detail::sums_of_outer_products(const Array& a, const Array& b, const Array& indices,
                                     std::int64_t count) {
  const Array order = argsort(indices);
  const auto sorted_rows = [&](const Array& stack) { return flatten(take(stack, order, 0), 0, 1); };
  const Array sizes =
      astype(update_items(zeros({count}, Dtype::Int32), {indices}, Update::Add, Array(1)),
             Dtype::Int64) *
      a.shape(1);
  const Array ends = cumsum(sizes);
  return segmented_mm(matrix_transpose(sorted_rows(a)), sorted_rows(b),
                      stack({ends - sizes, ends}, -1));
}

Array block_masked_mm(const Array& a, const Array& b, std::int64_t block_size,
                      const BlockMasks& masks, StreamOrDevice where) {
  const DeviceScope scope(where);
  check_operands("block_masked_mm", a, b);
  if (block_size != 32 && block_size != 64)
    refuse("block_masked_mm", "the block size is 32 or 64, not {}.", block_size);
  const Dtype dtype = promote_types(a.dtype(), b.dtype());
  // Masks that scale would otherwise round, and might overflow, at each step.
  const Dtype working =
      scales(masks.a) || scales(masks.b) || scales(masks.out) ? working_dtype(dtype) : dtype;
  return as_matrices(a, b, [&](const Array& left, const Array& right) {
    return astype(masked_product(astype(left, working), astype(right, working), masks, block_size),
                  dtype);
  });
}

Array gather_mm(const Array& a, const Array& b, const std::optional<Array>& a_indices,
                const std::optional<Array>& b_indices, StreamOrDevice where) {
  const DeviceScope scope(where);
  check_operands("gather_mm", a, b);
  return as_matrices(a, b, [&](const Array& left, const Array& right) {
    if (!a_indices && !b_indices) return matmul(left, right);
    const Dtype dtype = promote_types(a.dtype(), b.dtype());
    // The kernels read the stack whichever way it lies.
    const bool by_rows = right.is_contiguous() && right.shape(-1) > 1;
    return quantized_matmul("gather_mm", astype(left, dtype),
                            {astype(by_rows ? right : matrix_transpose(right), dtype)}, {},
                            {a_indices, b_indices},
                            by_rows ? Contraction::AcrossGroups : Contraction::AlongGroups);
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
  const Dtype dtype = promote_types(a.dtype(), b.dtype());
  const std::int64_t count = segments.size() / 2;
  const auto repeated = [&](const Array& x) {
    return broadcast_to(astype(x, dtype), {count, x.shape(0), x.shape(1)});
  };
  const Array bounds = reshape(astype(segments, Dtype::Int64), {count, 2});
  Shape shape = segments.shape();
  shape.back() = a.shape(0);
  shape.push_back(b.shape(1));
  return reshape(composite_of(Arrays{repeated(a), repeated(b), bounds}, MaskedMatmulParameters{}),
                 shape);
}

}  // namespace ferrule
