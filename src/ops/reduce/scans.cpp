#include "ferrule/ops/scans.h"

#include <limits>

#include "ferrule/ops.h"
#include "ops/checks.h"
#include "ops/elementwise/complex.h"
#include "ops/indexing/windows.h"
#include "runtime/device_scope.h"

namespace ferrule {

using namespace detail;

namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();

/// Each round joins every total with the one twice as far back as in the round before.
Array complex_log_sums(const Array& a, int axis, const ScanOptions& options) {
  const auto delayed = [&](const Array& x, std::int64_t steps) {
    std::vector<PadWidth> widths(x.ndim());
    widths[axis].first = steps;
    return pad(slice_axis(x, axis, {0, -steps}), widths, PadMode::Constant, -infinity);
  };
  Array totals = options.reverse ? flip(a, axis) : a;
  if (!options.inclusive && a.size() > 0) totals = delayed(totals, 1);
  for (std::int64_t steps = 1; steps < a.shape(axis); steps *= 2)
    totals = logaddexp(totals, delayed(totals, steps));
  return options.reverse ? flip(totals, axis) : totals;
}

Array complex_scan(ScanOp op, const Array& a, int axis, const ScanOptions& options,
                   DeviceId device) {
  const DeviceScope scope(device);
  if (op == ScanOp::LogSumExp) return complex_log_sums(a, axis, options);
  const NanPlace nan = op == ScanOp::Max ? NanPlace::Last : NanPlace::First;
  const Array keys =
      make_scan(op, order_keys(a, nan, device), axis, options.reverse, options.inclusive, device);
  const float start = op == ScanOp::Max ? -infinity : infinity;
  return where(keys == (op == ScanOp::Max ? 0 : UINT64_MAX), start,
               from_order_keys(keys, {a}, device));
}

Array scan(ScanOp op, const Array& a, Dtype dtype, ScanOptions options, StreamOrDevice s) {
  // Narrow integers go through int32, whose low bits wrap as theirs would.
  const Dtype working = !is_inexact(dtype) && size_of(dtype) < 4 ? Dtype::Int32 : dtype;
  const Array x = options.axis ? a : with_shape(a, {a.size()}, s.device());
  const int axis = checked_axis(name_of(op), options.axis.value_or(0), x.ndim());
  if (!accepts(op, working)) return complex_scan(op, x, axis, options, s.device());
  Array totals =
      make_scan(op, astype(x, working, s), axis, options.reverse, options.inclusive, s.device());
  if (working != dtype && !options.inclusive && (op == ScanOp::Max || op == ScanOp::Min)) {
    // The first total is the limit of int32, and must be that of the dtype.
    const int lowest = dtype == Dtype::Bool ? 0 : Scalar(-infinity).cast(dtype).as<int>();
    totals = clip(totals, lowest, Scalar(infinity).cast(dtype).as<int>(), s);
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
