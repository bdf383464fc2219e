// The ops that read an array's memory under another dtype or layout.
#include <algorithm>

#include "ferrule/ops.h"
#include "graph/nodes.h"
#include "ops/checks.h"

namespace ferrule {

using namespace detail;

Array view(const Array& a, Dtype dtype, StreamOrDevice where) {
  if (a.dtype() == dtype) return a;
  // Kernels rely on a bool being 0 or 1.
  if (dtype == Dtype::Bool) return astype(view(a, Dtype::UInt8, where), dtype, where);
  const auto from = static_cast<std::int64_t>(a.itemsize());
  const auto to = static_cast<std::int64_t>(size_of(dtype));
  if (from == to) return make_alias(a, dtype, a.shape(), a.strides());
  if (a.ndim() == 0 || a.shape().back() * from % to != 0) {
    refuse("view", "{} of shape {} has no last axis whose bytes make whole elements of {}.",
           name_of(a.dtype()), a.shape(), name_of(dtype));
  }
  const bool fits = a.strides().back() == 1 && is_aligned(a, to) &&
                    std::all_of(a.strides().begin(), a.strides().end() - 1,
                                [&](std::int64_t stride) { return stride * from % to == 0; });
  const Array source = fits ? a : make_aligned(a, where.device());
  Shape shape = a.shape();
  shape.back() = shape.back() * from / to;
  Strides strides = source.strides();
  for (std::int64_t& stride : strides) stride = stride * from / to;
  strides.back() = 1;
  return make_alias(source, dtype, shape, strides);
}

Array as_strided(const Array& a, const Shape& shape, const Strides& strides, std::int64_t offset,
                 StreamOrDevice where) {
  constexpr std::string_view op = "as_strided";
  check_shape(op, shape);
  if (strides.size() != shape.size())
    refuse(op, "the shape {} needs a stride for each axis, but got {}.", shape, strides);
  if (element_count(shape) == 0) return zeros(shape, a.dtype(), where);
  std::int64_t first = offset;
  std::int64_t last = offset;
  Strides steps = strides;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) steps[axis] = 1;
    std::int64_t& end = steps[axis] < 0 ? first : last;
    end = checked_sum(op, end, checked_product(op, shape[axis] - 1, steps[axis]));
  }
  if (first < 0 || last >= a.size()) {
    refuse(op, "the shape {} with strides {} reaches from element {} to {}, outside the shape {}.",
           shape, strides, first, last, a.shape());
  }
  return make_alias(make_contiguous(a, where.device()), a.dtype(), shape, steps,
                    offset * static_cast<std::int64_t>(a.itemsize()));
}

}  // namespace ferrule
