// What the ops share: checks of shapes and axes, and the treatment of plain numbers.
//
// Each takes the name of the op that the user called, for its message.
#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "ferrule/error.h"
#include "ferrule/ops/arguments.h"

namespace ferrule::detail {

std::string op_message(std::string_view op, fmt::string_view format, fmt::format_args arguments);

/// Throws "op: message".
template <typename Failure = InvalidArgument, typename... Arguments>
[[noreturn, gnu::cold]] void refuse(std::string_view op, fmt::format_string<Arguments...> format,
                                    Arguments&&... arguments) {
#if FMT_VERSION >= 100000
  const fmt::string_view text = format.get();
#else
  const fmt::string_view text = format;
#endif
  throw Failure(op_message(op, text, fmt::make_format_args(arguments...)));
}

/// The axis counted from the front.
int checked_axis(std::string_view op, int axis, int rank);
/// In the order given, with none repeated.
Axes checked_axes(std::string_view op, const Axes& axes, int rank);
/// In rising order.
Axes chosen_axes(std::string_view op, const AxisChoice& axes, int rank);
bool contains(const Axes& axes, int axis);

/// No size is negative, and the elements can be counted.
void check_shape(std::string_view op, const Shape& shape);
/// For an op that makes this many arrays, each of which takes the host some hundred bytes.
void check_part_count(std::string_view op, std::int64_t count);
std::int64_t checked_sum(std::string_view op, std::int64_t a, std::int64_t b);
std::int64_t checked_product(std::string_view op, std::int64_t a, std::int64_t b);

Shape common_shape(std::string_view op, const Shape& a, const Shape& b);
bool broadcasts_to(const Shape& from, const Shape& to);
/// A number has the shape ().
const Shape& shape_of(const ArrayOrScalar& operand);

/// The dtype in which two operands meet.
Dtype weak_common_dtype(const ArrayOrScalar& a, const ArrayOrScalar& b);
/// The same, but it refuses an integer that does not fit in it.
Dtype common_dtype(std::string_view op, const ArrayOrScalar& a, const ArrayOrScalar& b);
/// False only for an integer beyond the range of an integer dtype.
bool fits(Scalar value, Dtype dtype);
/// Refuses an integer that does not fit in `dtype`.
void check_fits(std::string_view op, const ArrayOrScalar& operand, Dtype dtype);
/// The operand as an array of `dtype`.
Array operand_as(const ArrayOrScalar& operand, Dtype dtype, DeviceId device);

/// The dtype of a result that is fractional in general.
constexpr Dtype inexact_dtype(Dtype dtype) { return is_inexact(dtype) ? dtype : Dtype::Float32; }
/// The dtype in which an op of several steps works, so that its result is rounded only once.
constexpr Dtype working_dtype(Dtype dtype) {
  return is_half(dtype) ? Dtype::Float32 : inexact_dtype(dtype);
}
/// Of a float, or of the parts of a complex number.
struct FloatLimits {
  double epsilon;
  double smallest_normal;
  double largest;

  [[nodiscard]] constexpr double smallest() const { return smallest_normal * epsilon; }
};
constexpr FloatLimits limits_of(Dtype dtype) {
  if (dtype == Dtype::Float16) return {0x1p-10, 0x1p-14, 0x1.ffcp15};
  if (dtype == Dtype::BFloat16) return {0x1p-7, 0x1p-126, 0x1.fep127};
  if (dtype == Dtype::Float64) return {0x1p-52, 0x1p-1022, 0x1.fffffffffffffp1023};
  return {0x1p-23, 0x1p-126, 0x1.fffffep127};
}
/// A dtype for indices whose magnitude is at most `limit`.
constexpr Dtype index_dtype(std::int64_t limit) {
  return limit <= INT32_MAX ? Dtype::Int32 : Dtype::Int64;
}

}  // namespace ferrule::detail

/// Lets messages show a shape as Python does.
template <>
struct fmt::formatter<ferrule::Shape> : fmt::formatter<std::string_view> {
  auto format(const ferrule::Shape& shape, fmt::format_context& context) const {
    return fmt::formatter<std::string_view>::format(ferrule::to_string(shape), context);
  }
};
