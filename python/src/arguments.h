// Parameters that take several Python types.
//
// Each holds the object as it came, and is converted inside the call. So a function needs one
// overload, and a bad value gets a message of its own instead of a list of signatures.
#pragma once

#include <nanobind/stl/optional.h>

#include <optional>

#include "array/array_object.h"
#include "ferrule/ops/arguments.h"

namespace ferrule::python {

using namespace nb::literals;

// NOLINTBEGIN(google-explicit-constructor)

/// None, a Stream, a ThreadLocalStream, a Device or a DeviceType.
struct StreamArgument {
  static constexpr auto name = nb::detail::const_name(
      "ferrule.core.Stream | ferrule.core.ThreadLocalStream | ferrule.core.Device | "
      "ferrule.core.DeviceType");
  nb::handle object;

  [[nodiscard]] Stream stream() const;
  operator StreamOrDevice() const { return object.is_none() ? StreamOrDevice() : stream(); }
};

/// An integer, or a sequence of them.
struct ShapeArgument {
  static constexpr auto name = nb::detail::const_name("int | collections.abc.Sequence[int]");
  nb::handle object;

  [[nodiscard]] Shape integers() const;
  operator Shape() const { return integers(); }
};

/// An integer or a sequence of them; None is all axes.
struct AxesArgument {
  static constexpr auto name = ShapeArgument::name;
  nb::handle object;

  [[nodiscard]] Axes axes() const;
  operator AxisChoice() const { return object.is_none() ? AxisChoice() : AxisChoice(axes()); }
};

/// An array, a Python number, or a buffer such as a NumPy array.
struct OperandArgument {
  static constexpr auto name =
      nb::detail::const_name("ferrule.core.array | bool | int | float | complex");
  nb::handle object;

  [[nodiscard]] Array array() const;
};

/// An operand for the length of a call.
class Operand {
 public:
  /// A buffer is copied, and cast to the dtype of `beside` if that is an array.
  explicit Operand(nb::handle object, nb::handle beside = Py_None) : array_(as_array(object)) {
    if (array_ == nullptr) convert(object, beside);
  }
  Operand(const Operand&) = delete;
  Operand& operator=(const Operand&) = delete;
  ~Operand() = default;

  static bool accepts(nb::handle object);

  operator ArrayOrScalar() const {
    return array_ != nullptr ? ArrayOrScalar(*array_) : ArrayOrScalar(scalar_);
  }

 private:
  void convert(nb::handle object, nb::handle beside);

  const Array* array_;
  Scalar scalar_ = false;
  std::optional<Array> copied_;
};

// NOLINTEND(google-explicit-constructor)

/// `stream=None`.
inline auto stream_keyword() { return "stream"_a = nb::none(); }

inline bool is_list_or_tuple(nb::handle object) {
  return PyList_Check(object.ptr()) || PyTuple_Check(object.ptr());
}

/// As against a sequence of them.
bool is_one_integer(nb::handle object);
/// An int, an integer array of one element, or anything with `__index__`.
std::int64_t to_integer(nb::handle object);
/// One too large for an int is clamped, and so is still out of range.
int to_axis(nb::handle object);
nb::tuple to_tuple(const Shape& shape);
/// The name of the object's type, for messages.
std::string type_name_of(nb::handle object);

}  // namespace ferrule::python

namespace nanobind::detail {

template <typename Argument>
struct deferred_caster {
  NB_TYPE_CASTER(Argument, Argument::name)

  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    value.object = source;
    return true;
  }
};

template <>
struct type_caster<ferrule::python::StreamArgument>
    : deferred_caster<ferrule::python::StreamArgument> {};
template <>
struct type_caster<ferrule::python::ShapeArgument>
    : deferred_caster<ferrule::python::ShapeArgument> {};
template <>
struct type_caster<ferrule::python::AxesArgument> : deferred_caster<ferrule::python::AxesArgument> {
};
template <>
struct type_caster<ferrule::python::OperandArgument>
    : deferred_caster<ferrule::python::OperandArgument> {};

}  // namespace nanobind::detail
