#include "ferrule/ops/scans.h"

#include <limits>

#include "ferrule/ops/elementwise.h"
#include "ops/checks.h"
#include "ops/maps.h"
#include "ops/windows.h"

namespace ferrule {

using namespace detail;

namespace {

Array scan(ScanOp op, const Array& a, Dtype dtype, ScanOptions options, StreamOrDevice s) {
  // Narrow integers go through int32, whose low bits wrap as theirs would.
  const Dtype working = !is_inexact(dtype) && size_of(dtype) < 4 ? Dtype::Int32 : dtype;
  if (!accepts(op, working)) refuse_dtype(name_of(op), dtype);
  const Array x = options.axis ? a : with_shape(a, {a.size()}, s.device());
  const int axis = checked_axis(name_of(op), options.axis.value_or(0), x.ndim());
  Array totals =
      make_scan(op, astype(x, working, s), axis, options.reverse, options.inclusive, s.device());
  if (working != dtype && !options.inclusive && (op == ScanOp::Max || op == ScanOp::Min)) {
    // The first total is the limit of int32, and must be that of the dtype.
    constexpr double endless = std::numeric_limits<double>::infinity();
    const int lowest = dtype == Dtype::Bool ? 0 : Scalar(-endless).cast(dtype).as<int>();
    totals = clip(totals, lowest, Scalar(endless).cast(dtype).as<int>(), s);
  }
  return astype(totals, dtype, s);
}

}  // namespace

Array cumsum(const Array& a, ScanOptions options, StreamOrDevice where) {
  return scan(ScanOp::Sum, a, a.dtype() == Dtype::Bool ? Dtype::Int32 : a.dtype(), options, where);
}
Array cumprod(const Array& a, ScanOptions options, StreamOrDevice where) {
  return scan(ScanOp::Product, a, a.dtype(), options, where);
}
Array cummax(const Array& a, ScanOptions options, StreamOrDevice where) {
  return scan(ScanOp::Max, a, a.dtype(), options, where);
}
Array cummin(const Array& a, ScanOptions options, StreamOrDevice where) {
  return scan(ScanOp::Min, a, a.dtype(), options, where);
}
Array logcumsumexp(const Array& a, ScanOptions options, StreamOrDevice where) {
  return scan(ScanOp::LogSumExp, a, inexact_dtype(a.dtype()), options, where);
}

Array diff(const Array& a, int order, int axis, StreamOrDevice where) {
  axis = checked_axis("diff", axis, a.ndim());
  if (order < 0) refuse("diff", "the order must not be negative, but is {}.", order);
  if (order >= a.shape(axis)) return slice_axis(a, axis, {0, 0});
  Array result = a;
  while (order-- > 0)
    result = subtract(slice_axis(result, axis, {1}), slice_axis(result, axis, {0, -1}), where);
  return result;
}

}  // namespace ferrule
