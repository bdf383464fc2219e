// The derivatives of the scans that are not linear.
#include "ferrule/ops.h"
#include "ops/checks.h"
#include "ops/indexing/windows.h"
#include "transforms/derivatives.h"

namespace ferrule::detail {
namespace {

/// Element i is the one `steps` before it, or for negative steps after it.
Array shifted(const Array& a, int axis, std::int64_t steps, double fill) {
  std::vector<PadWidth> widths(a.ndim());
  widths[axis] = steps > 0 ? PadWidth{steps, 0} : PadWidth{0, -steps};
  return pad(slice_axis(a, axis, steps > 0 ? Slice{0, -steps} : Slice{-steps}), widths,
             PadMode::Constant, fill);
}

/// d[i] = keep[i] * d[i - way] + add[i], for a way of 1 or -1. Each round is one kernel, and makes
/// every element reach four times as far.
Array solve_recurrence(Array keep, Array add, int axis, int way) {
  constexpr std::int64_t radix = 4;
  const std::int64_t length = add.shape(axis);
  for (std::int64_t reach = 1; reach < length; reach *= radix) {
    Array kept = keep;
    Array total = add;
    for (std::int64_t steps = reach; steps < std::min(radix * reach, length); steps += reach) {
      total += kept * shifted(add, axis, way * steps, 0);
      kept *= shifted(keep, axis, way * steps, 1);
    }
    keep = kept;
    add = total;
  }
  return add;
}

bool is_extreme(ScanOp op) { return op != ScanOp::Product && op != ScanOp::LogSumExp; }

/// The tangent of a running extreme is that of the last element to equal it.
Array tangent_of_extremes(const ScanAttributes& scan, const Array& input, const Array& tangent) {
  const int axis = scan.axis;
  const auto ordered = [&](const Array& a) { return scan.reverse ? flip(a, axis) : a; };
  const Array x = ordered(input);
  const Array y = make_scan(scan.op, x, axis, false, true, default_device());
  Shape line(x.ndim(), 1);
  line[axis] = x.shape(axis);
  const Array winners = cummax(where(x == y, reshape(arange(x.shape(axis)), line), -1), {axis});
  return ordered(
      where(winners >= 0, take_along_axis(ordered(tangent), maximum(winners, 0), axis), 0));
}

/// The tangent of the other inclusive scans obeys d[i] = keep[i] * d[i - 1] + share[i] * t[i],
/// zeros included.
struct Slopes {
  Array keep;
  Array share;
};

Slopes slopes_of(const ScanAttributes& scan, const Array& x) {
  const auto scanned = [&](bool inclusive) {
    return make_scan(scan.op, x, scan.axis, scan.reverse, inclusive, default_device());
  };
  if (scan.op == ScanOp::Product) return {x, scanned(false)};
  const Array y = scanned(true);
  const Array level = where(isinf(y), 0, y);
  return {exp(scanned(false) - level), exp(x - level)};
}

}  // namespace

Array jvp_scan(const Site& site, const Array& tangent) {
  const auto& scan = site.op.as<ScanAttributes>();
  const int way = scan.reverse ? -1 : 1;
  const Dtype working = working_dtype(tangent.dtype());
  const Array x = astype(site.inputs[0], working);
  Array all = astype(tangent, working);
  if (is_extreme(scan.op)) {
    all = tangent_of_extremes(scan, x, all);
  } else {
    const auto [keep, share] = slopes_of(scan, x);
    all = solve_recurrence(keep, share * all, scan.axis, way);
  }
  return astype(scan.inclusive ? all : shifted(all, scan.axis, way, 0), tangent.dtype());
}

Tangents vjp_scan(const Site& site, const Wanted& wanted, const Array& cotangent) {
  const auto& scan = site.op.as<ScanAttributes>();
  if (is_extreme(scan.op)) return vjp_by_transposing(site, wanted, cotangent);
  const int back = scan.reverse ? 1 : -1;
  const Dtype working = working_dtype(cotangent.dtype());
  const auto [keep, share] = slopes_of(scan, astype(site.inputs[0], working));
  Array all = conjugate(astype(cotangent, working));
  if (!scan.inclusive) all = shifted(all, scan.axis, back, 0);
  all = solve_recurrence(shifted(keep, scan.axis, back, 1), all, scan.axis, back);
  return {astype(conjugate(share * all), cotangent.dtype())};
}

}  // namespace ferrule::detail
