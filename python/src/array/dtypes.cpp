// Dtypes, their categories and their limits.
#include <nanobind/stl/string.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <string>

#include "bindings.h"
#include "ferrule/error.h"

namespace ferrule::python {
namespace {

std::array<PyObject*, dtype_table.size()> dtype_objects{};

struct DtypeHandle {
  Dtype dtype;
};

constexpr unsigned bit(DtypeKind kind) { return 1U << static_cast<unsigned>(kind); }

/// Each is a set of DtypeKind.
enum class Category : unsigned {
  ComplexFloating = bit(DtypeKind::Complex),
  Floating = bit(DtypeKind::Float),
  Inexact = ComplexFloating | Floating,
  SignedInteger = bit(DtypeKind::Signed),
  UnsignedInteger = bit(DtypeKind::Unsigned),
  Integer = SignedInteger | UnsignedInteger,
  Number = Inexact | Integer,
  Generic = Number | bit(DtypeKind::Bool),
};

std::string name_text(Dtype dtype) { return std::string(name_of(dtype)); }
std::string attribute_name(Dtype dtype) {
  return dtype == Dtype::Bool ? "bool_" : name_text(dtype);
}

unsigned kinds_in(nb::handle object) {
  if (Dtype dtype{}; read_dtype(object, dtype)) return bit(kind_of(dtype));
  if (!nb::isinstance<Category>(object)) {
    throw InvalidArgument("issubdtype: needs dtypes or categories, but got a " +
                          type_name_of(object) + ".");
  }
  return static_cast<unsigned>(nb::cast<Category>(object));
}

bool is_subdtype(nb::handle inner, nb::handle outer) {
  const bool within = (kinds_in(inner) & ~kinds_in(outer)) == 0;
  Dtype dtype{};
  return read_dtype(outer, dtype) ? inner.is(outer) : within;
}

Dtype dtype_of_either(const char* op, nb::handle object) {
  if (const Array* array = as_array(object)) return array->dtype();
  if (Dtype dtype{}; read_dtype(object, dtype)) return dtype;
  throw InvalidArgument(op + (": needs arrays or dtypes, but got a " + type_name_of(object) + "."));
}

Dtype result_type(const nb::args& operands) {
  if (operands.empty()) throw InvalidArgument("result_type: give at least one array or dtype.");
  Dtype result = Dtype::Bool;
  for (const nb::handle operand : operands)
    result = promote_types(result, dtype_of_either("result_type", operand));
  return result;
}

struct FloatInfo {
  Dtype dtype;
  std::size_t bits;
  double eps;
  double max;
  double min;
  double smallest_normal;

  explicit FloatInfo(Dtype given) : dtype(given == Dtype::Complex64 ? Dtype::Float32 : given) {
    if (!is_floating(dtype))
      throw InvalidArgument("finfo: " + name_text(dtype) + " is not inexact. Use iinfo.");
    bits = 8 * size_of(dtype);
    const int exponent_bits = dtype == Dtype::Float16 ? 5 : dtype == Dtype::Float64 ? 11 : 8;
    const int highest_exponent = (1 << (exponent_bits - 1)) - 1;
    eps = std::ldexp(1.0, exponent_bits + 1 - static_cast<int>(bits));
    max = std::ldexp(2 - eps, highest_exponent);
    min = -max;
    smallest_normal = std::ldexp(1.0, 1 - highest_exponent);
  }
};

struct IntegerInfo {
  Dtype dtype;
  std::size_t bits;
  std::uint64_t max;
  std::int64_t min;

  explicit IntegerInfo(Dtype given) : dtype(given), bits(8 * size_of(given)) {
    if (!is_integer(dtype))
      throw InvalidArgument("iinfo: " + name_text(dtype) + " is not an integer type.");
    const bool is_signed = kind_of(dtype) == DtypeKind::Signed;
    max = UINT64_MAX >> (64 - bits + (is_signed ? 1 : 0));
    min = is_signed ? -static_cast<std::int64_t>(max) - 1 : 0;
  }
};

bool is_of_kind(Dtype dtype, nb::handle kind) {
  if (Dtype other{}; read_dtype(kind, other)) return dtype == other;
  if (!nb::isinstance<nb::str>(kind))
    throw InvalidArgument("isdtype: a kind is a dtype or a name, not " + type_name_of(kind) + ".");
  const std::string name = nb::borrow<nb::str>(kind).c_str();
  // In the order of DtypeKind.
  constexpr std::array<std::string_view, 5> names{"bool", "unsigned integer", "signed integer",
                                                  "real floating", "complex floating"};
  if (name == "integral") return is_integer(dtype);
  if (name == "numeric") return dtype != Dtype::Bool;
  if (std::find(names.begin(), names.end(), name) == names.end())
    throw InvalidArgument("isdtype: '" + name + "' is not a kind of the array API.");
  return name == names[static_cast<std::size_t>(kind_of(dtype))];
}

bool is_of_any_kind(Dtype dtype, nb::handle kinds) {
  if (!nb::isinstance<nb::tuple>(kinds)) return is_of_kind(dtype, kinds);
  bool found = false;
  for (const nb::handle kind : kinds) found |= is_of_kind(dtype, kind);
  return found;
}

void bind_limits(nb::module_& m) {
  nb::class_<FloatInfo>(m, "finfo", "The limits of a floating dtype.")
      .def(nb::init<Dtype>(), "dtype"_a)
      .def_ro("dtype", &FloatInfo::dtype)
      .def_ro("bits", &FloatInfo::bits)
      .def_ro("eps", &FloatInfo::eps, "The gap between 1 and the next value.")
      .def_ro("max", &FloatInfo::max, "The largest finite value.")
      .def_ro("min", &FloatInfo::min, "The most negative finite value.")
      .def_ro("smallest_normal", &FloatInfo::smallest_normal)
      .def("__repr__", [](const FloatInfo& info) {
        return nb::str("finfo(min={:g}, max={:g}, dtype={})")
            .format(info.min, info.max, name_text(info.dtype));
      });
  nb::class_<IntegerInfo>(m, "iinfo", "The limits of an integer dtype.")
      .def(nb::init<Dtype>(), "dtype"_a)
      .def_ro("dtype", &IntegerInfo::dtype)
      .def_ro("bits", &IntegerInfo::bits)
      .def_ro("max", &IntegerInfo::max)
      .def_ro("min", &IntegerInfo::min)
      .def("__repr__", [](const IntegerInfo& info) {
        return nb::str("iinfo(min={}, max={}, dtype={})")
            .format(info.min, info.max, name_text(info.dtype));
      });
}

}  // namespace

PyObject* dtype_object(Dtype dtype) noexcept {
  return dtype_objects[static_cast<std::size_t>(dtype)];
}

bool read_dtype(nb::handle object, Dtype& dtype) noexcept {
  for (const DtypeRow& row : dtype_table) {
    if (dtype_object(row.dtype) != object.ptr()) continue;
    dtype = row.dtype;
    return true;
  }
  return false;
}

void bind_dtypes(nb::module_& m) {
  nb::class_<DtypeHandle>(m, "Dtype", "The type of an array's elements.")
      .def_prop_ro(
          "size", [](DtypeHandle self) { return size_of(self.dtype); }, "The bytes of one element.")
      // Programs written for MLX parse this text.
      .def("__repr__", [](DtypeHandle self) { return "mlx.core." + name_text(self.dtype); })
      // Pickles and copies give the same object.
      .def("__reduce__", [](DtypeHandle self) { return attribute_name(self.dtype); });
  for (const DtypeRow& row : dtype_table) {
    const nb::handle object = nb::cast(DtypeHandle{row.dtype}).release();
    dtype_objects[static_cast<std::size_t>(row.dtype)] = object.ptr();
    m.attr(attribute_name(row.dtype).c_str()) = object;
  }
  nb::enum_<Category>(m, "DtypeCategory", "A family of dtypes, for `issubdtype`.")
      .value("complexfloating", Category::ComplexFloating)
      .value("floating", Category::Floating)
      .value("inexact", Category::Inexact)
      .value("signedinteger", Category::SignedInteger)
      .value("unsignedinteger", Category::UnsignedInteger)
      .value("integer", Category::Integer)
      .value("number", Category::Number)
      .value("generic", Category::Generic)
      .export_values();
  bind_limits(m);

  m.def("issubdtype", &is_subdtype, "arg1"_a, "arg2"_a,
        "Whether the first dtype or category is the second, or lies within it.");
  m.def("isdtype", &is_of_any_kind, "dtype"_a, "kind"_a,
        "Whether a dtype is another, or of a kind such as 'integral' or 'real floating', or any of "
        "a tuple of those.");
  m.def("result_type", &result_type, "The dtype in which these arrays and dtypes meet.");
  m.def(
      "can_cast",
      [](nb::handle from, Dtype to) {
        return promote_types(dtype_of_either("can_cast", from), to) == to;
      },
      "from_"_a, "to"_a, "Whether an array or dtype promotes to `to`.");
}

}  // namespace ferrule::python
