// Checks a matmul or a contraction, and makes matrices of its operands.
#include "ferrule/ops/products.h"

#include "ferrule/ops/creation.h"
#include "ferrule/ops/elementwise.h"
#include "ferrule/ops/shapes.h"
#include "ops/checks.h"
#include "ops/elementwise/maps.h"
#include "ops/indexing/windows.h"

namespace ferrule {

using namespace detail;

namespace {

void check_operands(std::string_view op, const Array& a, const Array& b) {
  if (a.ndim() == 0 || b.ndim() == 0) {
    refuse(op, "a has shape {} and b has shape {}, but both need an axis. Use multiply to scale.",
           a.shape(), b.shape());
  }
  const std::int64_t columns = a.shape().back();
  const std::int64_t rows = b.ndim() == 1 ? b.shape().back() : b.shape(-2);
  if (columns == rows) return;
  refuse(op, "a has shape {} and b has shape {}, so {} columns meet {} rows. {}", a.shape(),
         b.shape(), columns, rows,
         b.shape().back() == columns ? "If b is stored transposed, pass swapaxes(b, -1, -2)."
                                     : "Reshape or slice one operand so that the two agree.");
}

/// Both have rank 2 or more.
Shape matmul_shape(std::string_view op, const Shape& a, const Shape& b) {
  const Shape a_batch(a.begin(), a.end() - 2);
  const Shape b_batch(b.begin(), b.end() - 2);
  for (std::size_t back = 1; back <= std::min(a_batch.size(), b_batch.size()); ++back) {
    const std::int64_t left = *(a_batch.end() - back);
    const std::int64_t right = *(b_batch.end() - back);
    if (left != right && left != 1 && right != 1) {
      refuse(op, "a has shape {} and b has shape {}, whose leading axes cannot be broadcast.", a,
             b);
    }
  }
  Shape shape = common_shape(op, a_batch, b_batch);
  shape.push_back(*(a.end() - 2));
  shape.push_back(b.back());
  return shape;
}

Array times_i(const Array& z, StreamOrDevice s) {
  return complex_from_parts(negative(imag(z, s), s), real(z, s), s);
}

/// The array repeated along a new axis of 2, after a mask of the second. Unlike a `stack` of two
/// formulas, a choice between them is one kernel.
std::pair<Array, Array> twice(const Array& z, int axis, StreamOrDevice s) {
  Shape pair(-axis, 1);
  pair.front() = 2;
  Shape shape = z.shape();
  shape.insert(shape.end() + axis + 1, 2);
  return {reshape(astype(arange(2, Dtype::Int32, s), Dtype::Bool, s), pair, s),
          broadcast_to(expand_dims(z, axis, s), shape, s)};
}

/// One matmul of floats, which reads the larger operand where it lies. Either the parts of a count
/// as more depth, or those of b as more columns.
Array multiply_complex(const Array& a, const Array& b, const Shape& shape, StreamOrDevice s) {
  const auto as_floats = [&](const Array& z) { return view(z, Dtype::Float32, s); };
  const auto turned = [&](const Array& x) { return swapaxes(x, -1, -2, s); };
  const bool is_small = std::max(a.size(), b.size()) <= element_count(shape);
  const Array& larger = a.size() >= b.size() ? a : b;
  const std::size_t rank = shape.size();
  Shape sizes = shape;
  if ((!is_small || &larger == &b) && larger.strides().back() != 1 &&
      larger.strides()[larger.ndim() - 2] == 1) {
    std::swap(sizes[rank - 1], sizes[rank - 2]);
    return turned(multiply_complex(turned(b), turned(a), sizes, s));
  }
  sizes.back() *= 2;
  const auto times = [&](const Array& x, const Array& y) {
    return view(make_matmul(x, as_floats(y), Dtype::Float32, sizes, s.device()), Dtype::Complex64,
                s);
  };
  if (is_small || a.size() >= b.size()) {
    const auto [is_second, z] = twice(b, -2, s);
    return times(as_floats(a), flatten(where(is_second, times_i(z, s), z, s), -3, -2, s));
  }
  sizes[rank - 2] *= 2;
  const auto [is_second, z] = twice(a, -3, s);
  const Array parts = flatten(where(is_second, imag(z, s), real(z, s), s), -3, -2, s);
  const Arrays halves = split(times(parts, b), 2, -2, s);
  return add(halves[0], times_i(halves[1], s), s);
}

/// Both have rank 2 or more, and one dtype.
Array multiply_matrices(std::string_view op, const Array& a, const Array& b, StreamOrDevice s) {
  const Shape shape = matmul_shape(op, a.shape(), b.shape());
  if (a.dtype() == Dtype::Complex64 && a.size() != 0 && b.size() != 0)
    return multiply_complex(a, b, shape, s);
  return make_matmul(a, b, a.dtype(), shape, s.device());
}

Array checked_matmul(std::string_view op, const Array& a, const Array& b, Dtype dtype,
                     StreamOrDevice s) {
  check_operands(op, a, b);
  if (!is_inexact(dtype)) {
    refuse(op, "only inexact types are supported, but got {} and {}. Convert one with astype.",
           name_of(a.dtype()), name_of(b.dtype()));
  }
  if (a.dtype() != dtype || b.dtype() != dtype) {
    return checked_matmul(op, astype(a, dtype, s), astype(b, dtype, s), dtype, s);
  }
  if (a.ndim() > 1 && b.ndim() > 1) return multiply_matrices(op, a, b, s);

  const Array matrices = multiply_matrices(op, a.ndim() == 1 ? expand_dims(a, 0, s) : a,
                                           b.ndim() == 1 ? expand_dims(b, 1, s) : b, s);
  Axes added;
  if (a.ndim() == 1) added.push_back(-2);
  if (b.ndim() == 1) added.push_back(-1);
  return squeeze(matrices, added, s);
}

/// An operand of a contraction: its summed axes, and the others.
struct Side {
  Axes summed;
  Axes kept;
  Shape summed_shape;
  Shape kept_shape;

  Side(std::string_view op, const Array& a, const Axes& axes)
      : summed(checked_axes(op, axes, a.ndim())) {
    for (const int axis : summed) summed_shape.push_back(a.shape()[axis]);
    for (int axis = 0; axis < a.ndim(); ++axis) {
      if (contains(summed, axis)) continue;
      kept.push_back(axis);
      kept_shape.push_back(a.shape()[axis]);
    }
  }

  /// With a row for each kept place.
  [[nodiscard]] Array as_matrix(const Array& a, StreamOrDevice where) const {
    Axes order = kept;
    order.append(summed.begin(), summed.end());
    return with_shape(transpose(a, order, where),
                      {element_count(kept_shape), element_count(summed_shape)}, where.device());
  }
};

Array contract(std::string_view op, const Array& a, const Array& b, const Axes& a_axes,
               const Axes& b_axes, StreamOrDevice s) {
  const Side left(op, a, a_axes);
  const Side right(op, b, b_axes);
  if (left.summed_shape != right.summed_shape) {
    refuse(op,
           "a has shape {} and b has shape {}, whose summed axes, of sizes {} and {}, must match.",
           a.shape(), b.shape(), left.summed_shape, right.summed_shape);
  }
  const Array result =
      checked_matmul(op, left.as_matrix(a, s), transpose(right.as_matrix(b, s), {}, s),
                     promote_types(a.dtype(), b.dtype()), s);
  Shape shape = left.kept_shape;
  shape.append(right.kept_shape.begin(), right.kept_shape.end());
  return with_shape(result, shape, s.device());
}

}  // namespace

Array matmul(const Array& a, const Array& b, StreamOrDevice where) {
  return checked_matmul("matmul", a, b, promote_types(a.dtype(), b.dtype()), where);
}

Array addmm(const Array& c, const Array& a, const Array& b, double alpha, double beta,
            StreamOrDevice s) {
  const Dtype dtype = promote_types(promote_types(a.dtype(), b.dtype()), c.dtype());
  // Rounded first, the matmul could overflow where the result does not.
  const Dtype working = is_half(dtype) ? Dtype::Float32 : dtype;
  const auto widened = [&](const Array& x) { return astype(astype(x, dtype, s), working, s); };
  const Array result = checked_matmul("addmm", widened(a), widened(b), working, s);
  if (!broadcasts_to(c.shape(), result.shape())) {
    refuse("addmm", "c has shape {}, which cannot be broadcast to the product's, {}.", c.shape(),
           result.shape());
  }
  const auto scaled = [&](const Array& x, double by) { return by == 1 ? x : multiply(x, by, s); };
  return astype(add(scaled(result, alpha), scaled(widened(c), beta), s), dtype, s);
}

Array outer(const Array& a, const Array& b, StreamOrDevice where) {
  const DeviceId device = where.device();
  return multiply(with_shape(a, {a.size(), 1}, device), with_shape(b, {b.size()}, device), where);
}

Array inner(const Array& a, const Array& b, StreamOrDevice where) {
  if (a.ndim() == 0 || b.ndim() == 0) return multiply(a, b, where);
  return contract("inner", a, b, {-1}, {-1}, where);
}

Array tensordot(const Array& a, const Array& b, const Axes& a_axes, const Axes& b_axes,
                StreamOrDevice where) {
  return contract("tensordot", a, b, a_axes, b_axes, where);
}

Array tensordot(const Array& a, const Array& b, int count, StreamOrDevice where) {
  if (count < 0 || count > a.ndim() || count > b.ndim()) {
    refuse("tensordot", "cannot sum over {} axes of the shapes {} and {}.", count, a.shape(),
           b.shape());
  }
  Axes a_axes;
  Axes b_axes;
  for (int i = 0; i < count; ++i) {
    a_axes.push_back(i - count);
    b_axes.push_back(i);
  }
  return contract("tensordot", a, b, a_axes, b_axes, where);
}

}  // namespace ferrule
