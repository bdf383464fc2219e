#include "ferrule/ops/creation.h"

#include <algorithm>
#include <cmath>

#include "ferrule/ops/operators.h"
#include "graph/nodes.h"
#include "ops/checks.h"
#include "ops/elementwise/maps.h"
#include "runtime/device_scope.h"
#include "runtime/device_traits.h"

namespace ferrule {

using namespace detail;

namespace {

Array filled(std::string_view op, const Shape& shape, const ArrayOrScalar& value, Dtype dtype,
             StreamOrDevice where) {
  check_shape(op, shape);
  const DeviceId device = where.device();
  if (value.array() == nullptr) {
    check_fits(op, value, dtype);
    return make_constant(value.scalar().cast(dtype), shape, device);
  }
  if (!broadcasts_to(shape_of(value), shape)) {
    refuse(op, "a value of shape {} cannot be broadcast to {}.", shape_of(value), shape);
  }
  return make_map(MapOp::Cast, dtype, shape, {value.array(), 1}, device);
}

/// 0, 1, ..., count - 1.
Array counting(std::int64_t count, Dtype dtype, StreamOrDevice where) {
  const Dtype counter = dtype == Dtype::Int64 ? dtype : index_dtype(count);
  return astype(make_iota(count, counter, where.device()), dtype, where);
}

/// Integer arguments are counted in integers, because a double does not hold them all.
std::int64_t range_length(Scalar start, Scalar stop, Scalar step) {
  if (step.as<double>() == 0) refuse("arange", "the step must not be 0.");
  if (!is_floating(start.dtype()) && !is_floating(stop.dtype()) && !is_floating(step.dtype())) {
    const bool rising = step.as<double>() > 0;
    const auto low = (rising ? start : stop).as<std::int64_t>();
    const auto high = (rising ? stop : start).as<std::int64_t>();
    if (high <= low) return 0;
    const std::uint64_t span = static_cast<std::uint64_t>(high) - static_cast<std::uint64_t>(low);
    const std::uint64_t stride = rising ? step.as<std::uint64_t>() : -step.as<std::uint64_t>();
    const std::uint64_t length = (span - 1) / stride + 1;
    if (length > INT64_MAX) refuse<SizeOverflow>("arange", "the size passes 2^63.");
    return static_cast<std::int64_t>(length);
  }
  const double span = stop.as<double>() - start.as<double>();
  if (!std::isfinite(span) || std::isnan(step.as<double>())) {
    refuse("arange", "the bounds must be finite and the step a number.");
  }
  if (span == 0 || (span > 0) != (step.as<double>() > 0)) return 0;
  const double length = std::max(1.0, std::ceil(span / step.as<double>()));
  if (length >= 0x1p63) refuse<SizeOverflow>("arange", "the size passes 2^63.");
  return static_cast<std::int64_t>(length);
}

/// start + i * step for each i below `count`.
Array progression(std::int64_t count, Scalar start, Scalar step, Dtype dtype,
                  StreamOrDevice where) {
  Array values = counting(count, dtype, where);
  if (step.as<double>() != 1) values = multiply(values, step.cast(dtype), where);
  return start.as<double>() == 0 ? values : add(values, start.cast(dtype), where);
}

/// start + i * (stop - start) / steps for each i below `count`, exactly, and rounded toward zero.
Array whole_linspace(std::int64_t start, std::int64_t stop, std::int64_t steps,
                     std::int64_t count) {
  const std::int64_t rest = ((stop - start) % steps + steps) % steps;
  const Array i = counting(count, Dtype::Int64, {});
  const auto [carried, fraction] = divmod(i * rest, steps);
  const Array below = i * ((stop - start - rest) / steps) + carried + start;
  return below + (below < 0 && fraction != 0);
}

/// Compares column - k with the row, over a matrix.
Array diagonal_test(std::string_view op, MapOp comparison, std::int64_t rows, std::int64_t columns,
                    std::int64_t k, StreamOrDevice where) {
  check_shape(op, {rows, columns});
  const Dtype dtype = index_dtype(checked_sum(op, rows, columns));
  if (!traits_of(where.device()).is_simt && std::min(rows, columns) >= 64) {
    // Each row is the one above, shifted. A CPU reads that faster than it counts and compares.
    const Array distances =
        progression(rows + columns, -rows - std::clamp(k, -rows, columns), 1, Dtype::Int64, where);
    return make_alias(apply_map(comparison, distances, 0, where), Dtype::Bool, {rows, columns},
                      {-1, 1}, rows);
  }
  const Array row = make_reshape(counting(rows, dtype, where), {rows, 1}, where.device());
  const Array column = progression(columns, -std::clamp(k, -rows, columns), 1, dtype, where);
  return apply_map(comparison, column, row, where);
}

Array triangle(std::string_view op, const Array& a, MapOp comparison, std::int64_t k,
               StreamOrDevice where) {
  if (a.ndim() < 2)
    refuse(op, "the array needs at least 2 dimensions, but has shape {}.", a.shape());
  return diagonal_test(op, comparison, a.shape(-2), a.shape(-1), k, where);
}

}  // namespace

Array full(const Shape& shape, ArrayOrScalar value, std::optional<Dtype> dtype,
           StreamOrDevice where) {
  return filled("full", shape, value, dtype.value_or(value.dtype()), where);
}
Array zeros(const Shape& shape, Dtype dtype, StreamOrDevice where) {
  return filled("zeros", shape, 0, dtype, where);
}
Array ones(const Shape& shape, Dtype dtype, StreamOrDevice where) {
  return filled("ones", shape, 1, dtype, where);
}
Array empty(const Shape& shape, Dtype dtype, StreamOrDevice where) {
  return filled("empty", shape, 0, dtype, where);
}

Array full_like(const Array& a, ArrayOrScalar value, std::optional<Dtype> dtype,
                StreamOrDevice where) {
  return filled("full_like", a.shape(), value, dtype.value_or(a.dtype()), where);
}
Array zeros_like(const Array& a, std::optional<Dtype> dtype, StreamOrDevice where) {
  return full_like(a, 0, dtype, where);
}
Array ones_like(const Array& a, std::optional<Dtype> dtype, StreamOrDevice where) {
  return full_like(a, 1, dtype, where);
}
Array empty_like(const Array& a, std::optional<Dtype> dtype, StreamOrDevice where) {
  return full_like(a, 0, dtype, where);
}

Array arange(Scalar start, Scalar stop, Scalar step, std::optional<Dtype> wanted,
             StreamOrDevice where) {
  Dtype natural = Dtype::Int32;
  for (const ArrayOrScalar argument : {start, stop, step}) {
    if (argument.dtype() == Dtype::Complex64) refuse("arange", "the arguments must be real.");
    check_fits("arange", argument, Dtype::Int64);
    natural = promote_types(natural, argument.dtype());
  }
  const Dtype dtype = wanted.value_or(natural);
  if (dtype == Dtype::Bool) refuse("arange", "bool is not supported. Use an integer dtype.");
  const std::int64_t count = range_length(start, stop, step);
  if (count <= 1) return make_constant(start.cast(dtype), {count}, where.device());

  // Whole numbers are stepped exactly, whatever they are cast to afterwards.
  Dtype working = natural;
  if (is_floating(natural) && is_integer(dtype)) {
    // As in NumPy, the first two values are truncated, and their difference is the step.
    step = std::trunc(start.as<double>() + step.as<double>()) - std::trunc(start.as<double>());
    working = Dtype::Int64;
  } else if (dtype == (is_floating(natural) ? Dtype::Float64 : Dtype::Int64)) {
    working = dtype;
  }
  return astype(progression(count, start, step, working, where), dtype, where);
}

Array arange(Scalar stop, std::optional<Dtype> dtype, StreamOrDevice where) {
  return arange(0, stop, 1, dtype, where);
}

Array linspace(double start, double stop, std::int64_t count, bool endpoint, Dtype dtype,
               StreamOrDevice stream) {
  if (count < 0) refuse("linspace", "the number of values, {}, must not be negative.", count);
  if (count <= 1) return make_constant(Scalar(start).cast(dtype), {count}, stream.device());
  const DeviceScope scope(stream);
  const std::int64_t gaps = endpoint ? count - 1 : count;
  const auto is_whole = [](double x) { return x == std::trunc(x) && std::abs(x) < 0x1p61; };
  if (is_integer(dtype) && is_whole(start) && is_whole(stop) && count <= INT32_MAX) {
    return astype(whole_linspace(static_cast<std::int64_t>(start), static_cast<std::int64_t>(stop),
                                 gaps, count),
                  dtype);
  }
  const auto steps = static_cast<double>(gaps);
  const double step =
      std::isinf(stop - start) ? stop / steps - start / steps : (stop - start) / steps;
  const bool is_wide = is_integer(dtype) || dtype == Dtype::Float64;
  // Each half is measured from its own end, so that both ends are exact.
  const Array i = counting(count, is_wide ? Dtype::Float64 : Dtype::Float32, {});
  return astype(where(i < steps / 2, i * step + start, (i - steps) * step + stop), dtype);
}

Array eye(std::int64_t rows, std::optional<std::int64_t> columns, std::int64_t k, Dtype dtype,
          StreamOrDevice where) {
  return astype(diagonal_test("eye", MapOp::Equal, rows, columns.value_or(rows), k, where), dtype,
                where);
}

Array identity(std::int64_t rows, Dtype dtype, StreamOrDevice where) {
  return astype(diagonal_test("identity", MapOp::Equal, rows, rows, 0, where), dtype, where);
}

Array tri(std::int64_t rows, std::optional<std::int64_t> columns, std::int64_t k, Dtype dtype,
          StreamOrDevice where) {
  return astype(diagonal_test("tri", MapOp::LessEqual, rows, columns.value_or(rows), k, where),
                dtype, where);
}

// `false` is the zero that takes every dtype, bool included.
Array tril(const Array& a, std::int64_t k, StreamOrDevice s) {
  return where(triangle("tril", a, MapOp::LessEqual, k, s), a, false, s);
}
Array triu(const Array& a, std::int64_t k, StreamOrDevice s) {
  return where(triangle("triu", a, MapOp::Less, k, s), false, a, s);
}

}  // namespace ferrule
