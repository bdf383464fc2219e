#include "ferrule/ops/reductions.h"

#include <algorithm>
#include <limits>

#include "ferrule/ops/elementwise.h"
#include "graph/nodes.h"
#include "ops/checks.h"
#include "ops/elementwise/complex.h"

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

/// In the working dtype, with the axes kept.
Array variance(const Reduction& over, const Array& a, std::int64_t ddof, StreamOrDevice s) {
  const Array x = widened(a, s);
  const Array deviation = subtract(x, over.mean(x), s);
  Array squares = square(real(deviation, s), s);
  if (a.dtype() == Dtype::Complex64) squares = add(squares, square(imag(deviation, s), s), s);
  const double freedom = static_cast<double>(over.count()) - static_cast<double>(ddof);
  return divide(over.apply(ReduceOp::Sum, squares), std::max(freedom, 0.0), s);
}

Dtype spread_dtype(const Array& a) { return is_floating(a.dtype()) ? a.dtype() : Dtype::Float32; }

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
  return over.finish(astype(variance(over, a, ddof, where), spread_dtype(a), where), keepdims);
}

Array std(const Array& a, const AxisChoice& axes, bool keepdims, std::int64_t ddof,
          StreamOrDevice where) {
  const Reduction over("std", a, axes, where);
  const Array deviation = sqrt(variance(over, a, ddof, where), where);
  return over.finish(astype(deviation, spread_dtype(a), where), keepdims);
}

Array logsumexp(const Array& a, const AxisChoice& axes, bool keepdims, StreamOrDevice s) {
  const Reduction over("logsumexp", a, axes, s);
  const Dtype dtype = inexact_dtype(a.dtype());
  if (over.count() == 0) {
    return over.constant(Scalar(-std::numeric_limits<float>::infinity()).cast(dtype), keepdims);
  }
  const Array x = widened(a, s);
  const Array largest = over.apply(ReduceOp::Max, stop_gradient(real(x, s)));
  // An infinite shift would give NaN where the limit is an infinity.
  const Array shift = where(isinf(largest, s), 0, largest, s);
  const Array total = over.apply(ReduceOp::Sum, exp(subtract(x, shift, s), s));
  return over.finish(astype(add(log(total, s), shift, s), dtype, s), keepdims);
}

Array softmax(const Array& a, const AxisChoice& axes, StreamOrDevice s) {
  const Reduction over("softmax", a, axes, s);
  const Dtype dtype = inexact_dtype(a.dtype());
  if (a.size() == 0) return astype(a, dtype, s);
  const Array x = widened(a, s);
  const Array weights =
      exp(subtract(x, over.apply(ReduceOp::Max, stop_gradient(real(x, s))), s), s);
  return astype(multiply(weights, reciprocal(over.apply(ReduceOp::Sum, weights), s), s), dtype, s);
}

}  // namespace ferrule
