#include "ferrule/ops/reductions.h"

#include <algorithm>
#include <limits>

#include "ferrule/ops/operators.h"
#include "graph/formula.h"
#include "graph/nodes.h"
#include "ops/checks.h"
#include "ops/elementwise/complex.h"
#include "ops/elementwise/maps.h"
#include "ops/reduce/norms.h"
#include "runtime/device_scope.h"

namespace ferrule {

using namespace detail;

namespace {

/// The axes of one call. They stay, with size 1, until `finish`: then every step between lies over
/// the same domain, and the planner makes one kernel of them.
class Reduction {
 public:
  Reduction(std::string_view op, const Array& a, const AxisChoice& axes, StreamOrDevice where)
      : op_(op), shape_(a.shape()), axes_(chosen_axes(op, axes, a.ndim())), where_(where) {
    for (const int axis : axes_) count_ *= shape_[axis];
  }

  /// How many elements go into each result.
  [[nodiscard]] std::int64_t count() const { return count_; }
  [[nodiscard]] const Axes& axes() const { return axes_; }
  /// The divisor of a variance.
  [[nodiscard]] double freedom(std::int64_t ddof) const {
    return std::max(static_cast<double>(count_) - static_cast<double>(ddof), 0.0);
  }

  [[nodiscard]] Array apply(ReduceOp op, const Array& a) const {
    return axes_.empty() ? a : make_reduce(op, a, axes_, where_.device());
  }

  [[nodiscard]] Array mean(const Array& a) const {
    return divide(apply(ReduceOp::Sum, a), count_, where_);
  }

  [[nodiscard]] Shape result_shape(bool keepdims) const {
    Shape shape;
    for (int axis = 0; axis < static_cast<int>(shape_.size()); ++axis) {
      if (!contains(axes_, axis)) {
        shape.push_back(shape_[axis]);
      } else if (keepdims) {
        shape.push_back(1);
      }
    }
    return shape;
  }

  [[nodiscard]] Array finish(Array result, bool keepdims) const {
    if (keepdims || axes_.empty()) return result;
    return make_reshape(result, result_shape(false), where_.device());
  }

  [[nodiscard]] Array constant(Scalar value, bool keepdims) const {
    return make_constant(value, result_shape(keepdims), where_.device());
  }

  /// For an op that picks one of the elements.
  void require_elements() const {
    if (count_ == 0) refuse(op_, "cannot reduce over an axis of size 0, in shape {}.", shape_);
  }

 private:
  std::string_view op_;
  const Shape& shape_;
  Axes axes_;
  StreamOrDevice where_;
  std::int64_t count_ = 1;
};

Array accumulate(ReduceOp op, const Array& a, const AxisChoice& axes, bool keepdims,
                 StreamOrDevice where) {
  if (axes.listed() != nullptr ? axes.listed()->empty() : a.ndim() == 0) return a;
  const Reduction over(name_of(op), a, axes, where);
  Dtype dtype = a.dtype();
  if (!is_inexact(dtype) && size_of(dtype) < 4) {
    dtype = kind_of(dtype) == DtypeKind::Unsigned ? Dtype::UInt32 : Dtype::Int32;
  }
  return over.finish(over.apply(op, astype(a, dtype, where)), keepdims);
}

Array extreme(ReduceOp op, const Array& a, const AxisChoice& axes, bool keepdims,
              StreamOrDevice where) {
  const Reduction over(name_of(op), a, axes, where);
  over.require_elements();
  if (a.dtype() != Dtype::Complex64) return over.finish(over.apply(op, a), keepdims);
  const Array keys =
      order_keys(a, op == ReduceOp::Max ? NanPlace::Last : NanPlace::First, where.device());
  return over.finish(from_order_keys(over.apply(op, keys), {a}, where.device()), keepdims);
}

Array extreme_place(ArgReduceOp op, std::string_view name, const Array& a, std::optional<int> axis,
                    bool keepdims, StreamOrDevice where) {
  const Reduction over(name, a, axis ? AxisChoice(*axis) : AxisChoice(), where);
  over.require_elements();
  if (a.dtype() == Dtype::Complex64) {
    const NanPlace nan = op == ArgReduceOp::ArgMax ? NanPlace::Last : NanPlace::First;
    return extreme_place(op, name, order_keys(a, nan, where.device()), axis, keepdims, where);
  }
  if (over.count() - 1 > UINT32_MAX) {
    refuse<SizeOverflow>(name, "uint32 cannot index {} elements. Reduce one axis at a time.",
                         over.count());
  }
  const DeviceId device = where.device();
  if (axis) {
    return over.finish(make_arg_reduce(op, a, checked_axis(name, *axis, a.ndim()), device),
                       keepdims);
  }
  const Array place = make_arg_reduce(op, make_reshape(a, {a.size()}, device), 0, device);
  return make_reshape(place, over.result_shape(keepdims), device);
}

Array truth(ReduceOp op, std::string_view name, const Array& a, const AxisChoice& axes,
            bool keepdims, StreamOrDevice where) {
  const Reduction over(name, a, axes, where);
  if (over.count() == 0) return over.constant(op == ReduceOp::Min, keepdims);
  return over.finish(over.apply(op, astype(a, Dtype::Bool, where)), keepdims);
}

Array widened(const Array& a, StreamOrDevice where) {
  return astype(a, working_dtype(a.dtype()), where);
}

/// The sum of exp(x - max) is at least 1, unless every x is -inf. Then this has no zero to divide
/// by.
Array nonzero_total(const Array& total) {
  return total.dtype() == Dtype::Complex64 ? total : maximum(total, 0.5);
}

Dtype spread_dtype(const Array& a) { return is_floating(a.dtype()) ? a.dtype() : Dtype::Float32; }

/// The number is the set of axes.
Array expand_softmax(std::span<const Array> inputs, const FormulaAttributes& softmax,
                     DeviceId device) {
  const Array& a = inputs[0];
  const DeviceScope scope(device);
  const Dtype dtype = inexact_dtype(a.dtype());
  if (a.size() == 0) return astype(a, dtype);
  Axes axes;
  for (int axis = 0; axis < a.ndim(); ++axis) {
    if (has_axis(static_cast<AxisMask>(softmax.number), axis)) axes.push_back(axis);
  }
  const Array x = widened(a, device);
  const Array weights = exp(x - make_reduce(ReduceOp::Max, stop_gradient(real(x)), axes, device));
  return astype(weights * reciprocal(make_reduce(ReduceOp::Sum, weights, axes, device)), dtype);
}
constexpr Formula softmax_formula{"softmax", expand_softmax};

}  // namespace

Array sum(const Array& a, const AxisChoice& axes, bool keepdims, StreamOrDevice where) {
  return accumulate(ReduceOp::Sum, a, axes, keepdims, where);
}
Array prod(const Array& a, const AxisChoice& axes, bool keepdims, StreamOrDevice where) {
  return accumulate(ReduceOp::Product, a, axes, keepdims, where);
}
Array max(const Array& a, const AxisChoice& axes, bool keepdims, StreamOrDevice where) {
  return extreme(ReduceOp::Max, a, axes, keepdims, where);
}
Array min(const Array& a, const AxisChoice& axes, bool keepdims, StreamOrDevice where) {
  return extreme(ReduceOp::Min, a, axes, keepdims, where);
}
std::pair<Array, Array> minmax(const Array& a, const AxisChoice& axes, bool keepdims,
                               StreamOrDevice where) {
  return {min(a, axes, keepdims, where), max(a, axes, keepdims, where)};
}
Array argmax(const Array& a, std::optional<int> axis, bool keepdims, StreamOrDevice where) {
  return extreme_place(ArgReduceOp::ArgMax, "argmax", a, axis, keepdims, where);
}
Array argmin(const Array& a, std::optional<int> axis, bool keepdims, StreamOrDevice where) {
  return extreme_place(ArgReduceOp::ArgMin, "argmin", a, axis, keepdims, where);
}
Array all(const Array& a, const AxisChoice& axes, bool keepdims, StreamOrDevice where) {
  return truth(ReduceOp::Min, "all", a, axes, keepdims, where);
}
Array any(const Array& a, const AxisChoice& axes, bool keepdims, StreamOrDevice where) {
  return truth(ReduceOp::Max, "any", a, axes, keepdims, where);
}

Array count_nonzero(const Array& a, const AxisChoice& axes, bool keepdims, StreamOrDevice s) {
  const Reduction over("count_nonzero", a, axes, s);
  return over.finish(over.apply(ReduceOp::Sum, astype(astype(a, Dtype::Bool, s), Dtype::Int32, s)),
                     keepdims);
}

Array mean(const Array& a, const AxisChoice& axes, bool keepdims, StreamOrDevice where) {
  const Reduction over("mean", a, axes, where);
  return over.finish(astype(over.mean(widened(a, where)), inexact_dtype(a.dtype()), where),
                     keepdims);
}

Array var(const Array& a, const AxisChoice& axes, bool keepdims, std::int64_t ddof,
          StreamOrDevice where) {
  const Reduction over("var", a, axes, where);
  const DeviceScope scope(where);
  const Array x = widened(a, where);
  const Array deviation = x - over.mean(x);
  Array squares = square(real(deviation));
  if (a.dtype() == Dtype::Complex64) squares += square(imag(deviation));
  const Array variance = over.apply(ReduceOp::Sum, squares) / over.freedom(ddof);
  return over.finish(astype(variance, spread_dtype(a)), keepdims);
}

Array std(const Array& a, const AxisChoice& axes, bool keepdims, std::int64_t ddof,
          StreamOrDevice stream) {
  const Reduction over("std", a, axes, stream);
  const DeviceScope scope(stream);
  const Array x = widened(a, stream);
  Array centre = over.mean(x);
  if (needs_scaling(a.dtype()))
    centre = where(isfinite(centre), centre, over.mean(x * 0x1p-40) * 0x1p40);
  const Array spread = root_sum_of_squares(x - centre, over.axes(), a.dtype(), over.freedom(ddof));
  return over.finish(astype(spread, spread_dtype(a)), keepdims);
}

Array logsumexp(const Array& a, const AxisChoice& axes, bool keepdims, StreamOrDevice where) {
  const Reduction over("logsumexp", a, axes, where);
  const Dtype dtype = inexact_dtype(a.dtype());
  if (over.count() == 0) {
    return over.constant(Scalar(-std::numeric_limits<float>::infinity()).cast(dtype), keepdims);
  }
  const DeviceScope scope(where);
  const Array x = widened(a, where);
  const Array largest = over.apply(ReduceOp::Max, stop_gradient(real(x)));
  const Array total = over.apply(ReduceOp::Sum, exp(x - finite_shift(largest)));
  return over.finish(astype(log(nonzero_total(total)) + largest, dtype), keepdims);
}

Array softmax(const Array& a, const AxisChoice& axes, StreamOrDevice where) {
  AxisMask mask = 0;
  for (const int axis : chosen_axes("softmax", axes, a.ndim())) mask |= AxisMask{1} << axis;
  return make_formula({&softmax_formula, static_cast<double>(mask)}, {&a, 1},
                      inexact_dtype(a.dtype()), a.shape(), where.device());
}

}  // namespace ferrule
