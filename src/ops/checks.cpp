#include "ops/checks.h"

#include <algorithm>
#include <numeric>

#include "ferrule/ops/elementwise.h"
#include "graph/nodes.h"

namespace ferrule {
namespace {

Dtype weak_dtype(const ArrayOrScalar& number, Dtype beside) {
  switch (kind_of(number.scalar().dtype())) {
    case DtypeKind::Bool: return beside;
    case DtypeKind::Unsigned:
    case DtypeKind::Signed: return beside == Dtype::Bool ? number.dtype() : beside;
    case DtypeKind::Float: return detail::inexact_dtype(beside);
    case DtypeKind::Complex: break;
  }
  return Dtype::Complex64;
}

}  // namespace

Dtype ArrayOrScalar::dtype() const {
  if (array_ != nullptr) return array_->dtype();
  if (is_floating(scalar_.dtype())) return Dtype::Float32;
  if (!is_integer(scalar_.dtype())) return scalar_.dtype();
  if (detail::fits(scalar_, Dtype::Int32)) return Dtype::Int32;
  return detail::fits(scalar_, Dtype::Int64) ? Dtype::Int64 : Dtype::UInt64;
}

namespace detail {

std::string op_message(std::string_view op, fmt::string_view format, fmt::format_args arguments) {
  return std::string(op) + ": " + fmt::vformat(format, arguments);
}

int checked_axis(std::string_view op, int axis, int rank) {
  if (axis >= -rank && axis < rank) return axis < 0 ? axis + rank : axis;
  if (rank == 0) refuse<AxisError>(op, "axis {} does not exist, as the array has no axes.", axis);
  refuse<AxisError>(op, "axis {} is out of bounds for {} dimensions. Use one from {} to {}.", axis,
                    rank, -rank, rank - 1);
}

Axes checked_axes(std::string_view op, const Axes& axes, int rank) {
  Axes checked;
  for (const int given : axes) {
    const int axis = checked_axis(op, given, rank);
    if (contains(checked, axis)) refuse(op, "axis {} is given twice.", axis);
    checked.push_back(axis);
  }
  return checked;
}

Axes chosen_axes(std::string_view op, const AxisChoice& axes, int rank) {
  if (axes.listed() == nullptr) {
    Axes every(rank);
    std::iota(every.begin(), every.end(), 0);
    return every;
  }
  Axes checked = checked_axes(op, *axes.listed(), rank);
  std::sort(checked.begin(), checked.end());
  return checked;
}

bool contains(const Axes& axes, int axis) {
  return std::find(axes.begin(), axes.end(), axis) != axes.end();
}

void check_shape(std::string_view op, const Shape& shape) {
  std::int64_t count = 1;
  for (const std::int64_t size : shape) {
    if (size < 0) refuse(op, "the shape {} has a negative size.", shape);
    count = checked_product(op, count, std::max<std::int64_t>(size, 1));
  }
}

void check_part_count(std::string_view op, std::int64_t count) {
  constexpr std::int64_t most_parts = std::int64_t{1} << 24;
  if (count > most_parts) {
    refuse(op, "{} parts are too many; the most is {}. Work on larger ones, or reshape.", count,
           most_parts);
  }
}

std::int64_t checked_sum(std::string_view op, std::int64_t a, std::int64_t b) {
  std::int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) refuse<SizeOverflow>(op, "the size passes 2^63.");
  return sum;
}

std::int64_t checked_product(std::string_view op, std::int64_t a, std::int64_t b) {
  std::int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) refuse<SizeOverflow>(op, "the size passes 2^63.");
  return product;
}

Shape common_shape(std::string_view op, const Shape& a, const Shape& b) {
  const Shape& shorter = a.size() < b.size() ? a : b;
  Shape shape = a.size() < b.size() ? b : a;
  std::int64_t* size = shape.end() - shorter.size();
  for (const std::int64_t other : shorter) {
    if (*size == 1) {
      *size = other;
    } else if (other != 1 && other != *size) {
      refuse(op,
             "shapes {} and {} cannot be broadcast, as size {} meets size {}. Counting from the "
             "last axis, sizes must be equal or 1.",
             a, b, *size, other);
    }
    ++size;
  }
  return shape;
}

bool broadcasts_to(const Shape& from, const Shape& to) {
  return from.size() <= to.size() &&
         std::equal(from.begin(), from.end(), to.end() - from.size(),
                    [](std::int64_t size, std::int64_t goal) { return size == 1 || size == goal; });
}

const Shape& shape_of(const ArrayOrScalar& operand) {
  static const Shape no_axes;
  return operand.array() != nullptr ? operand.array()->shape() : no_axes;
}

Dtype weak_common_dtype(const ArrayOrScalar& a, const ArrayOrScalar& b) {
  if ((a.array() == nullptr) == (b.array() == nullptr)) return promote_types(a.dtype(), b.dtype());
  return a.array() == nullptr ? weak_dtype(a, b.dtype()) : weak_dtype(b, a.dtype());
}

Dtype common_dtype(std::string_view op, const ArrayOrScalar& a, const ArrayOrScalar& b) {
  const Dtype dtype = weak_common_dtype(a, b);
  check_fits(op, a.array() == nullptr ? a : b, dtype);
  return dtype;
}

bool fits(Scalar value, Dtype dtype) {
  if (!is_integer(dtype) || !is_integer(value.dtype())) return true;
  const bool is_signed = kind_of(dtype) == DtypeKind::Signed;
  const std::uint64_t highest = UINT64_MAX >> (64 - 8 * size_of(dtype) + (is_signed ? 1 : 0));
  const auto bits = value.as<std::uint64_t>();
  const bool negative = kind_of(value.dtype()) == DtypeKind::Signed && (bits >> 63) != 0;
  return negative ? is_signed && ~bits <= highest : bits <= highest;
}

void check_fits(std::string_view op, const ArrayOrScalar& operand, Dtype dtype) {
  const Scalar value = operand.scalar();
  if (fits(value, dtype)) return;
  const std::string text = value.dtype() == Dtype::UInt64
                               ? std::to_string(value.as<std::uint64_t>())
                               : std::to_string(value.as<std::int64_t>());
  refuse(op, "converting {} to {} would overflow. Use a wider dtype.", text, name_of(dtype));
}

Array operand_as(const ArrayOrScalar& operand, Dtype dtype, DeviceId device) {
  const Array* array = operand.array();
  if (array == nullptr) return make_constant(operand.scalar().cast(dtype), {}, device);
  return array->dtype() == dtype ? *array : astype(*array, dtype, device);
}

}  // namespace detail
}  // namespace ferrule
