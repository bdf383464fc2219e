// Python's operators on arrays. See Note [Slots].

#include "bindings.h"
#include "ferrule/error.h"
#include "ferrule/ops/elementwise.h"
#include "ferrule/ops/products.h"

namespace ferrule::python {
namespace {

using UnaryOp = Array (*)(const Array&, StreamOrDevice);
using BinaryOp = Array (*)(ArrayOrScalar, ArrayOrScalar, StreamOrDevice);

constexpr std::string_view operand_type = "ferrule.core.array | bool | int | float | complex";

/// An unknown type gets its own turn at the operator. A sequence would only repeat or extend
/// itself.
PyObject* decline(nb::handle other) {
  if (is_list_or_tuple(other) || PyUnicode_Check(other.ptr())) {
    throw InvalidArgument("Cannot combine an array and a " + type_name_of(other) +
                          ". Convert it with ferrule.core.array first.");
  }
  Py_RETURN_NOTIMPLEMENTED;
}

/// Nearly all operands are, and need no conversion.
bool is_plain(PyObject* object) {
  return Py_IS_TYPE(object, array_type) || PyFloat_CheckExact(object);
}

ArrayOrScalar plain_operand(PyObject* object) {
  return PyFloat_CheckExact(object) ? ArrayOrScalar(PyFloat_AS_DOUBLE(object))
                                    : ArrayOrScalar(array_in(object));
}

/// `target` is null, or the object whose handle takes the result.
PyObject* apply(BinaryOp op, PyObject* left, PyObject* right, PyObject* target) {
  return guarded([&] {
    const bool are_plain = is_plain(left) && is_plain(right);
    if (!are_plain && !Operand::accepts(left)) return decline(left);
    if (!are_plain && !Operand::accepts(right)) return decline(right);
    Array result = are_plain ? op(plain_operand(left), plain_operand(right), {})
                             : op(Operand(left, right), Operand(right, left), {});
    if (target == nullptr) return new_array_object(std::move(result));
    array_in(target) = std::move(result);
    return Py_NewRef(target);
  });
}

template <BinaryOp Op>
PyObject* binary(PyObject* left, PyObject* right) {
  return apply(Op, left, right, nullptr);
}

template <BinaryOp Op>
PyObject* in_place(PyObject* self, PyObject* other) {
  return apply(Op, self, other, self);
}

template <UnaryOp Op>
PyObject* unary(PyObject* self) {
  return guarded([&] { return new_array_object(Op(array_in(self), {})); });
}

template <binaryfunc Slot>
PyObject* without_modulus(PyObject* left, PyObject* right, PyObject* modulus) {
  if (modulus != Py_None) Py_RETURN_NOTIMPLEMENTED;
  return Slot(left, right);
}

Array divide_in_place(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where) {
  if (!is_inexact(a.dtype())) {
    throw InvalidArgument(
        "In place division of integers would change the dtype. Use a = a / b, or //=.");
  }
  return divide(a, b, where);
}

Array multiply_matrices(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where) {
  if (a.array() == nullptr || b.array() == nullptr) {
    throw nb::type_error("matmul: both operands must be arrays. Use * to scale by a number.");
  }
  return matmul(*a.array(), *b.array(), where);
}

struct BinaryRow {
  const char* name;
  binaryfunc function;
  binaryfunc in_place_function;
  /// Null for `**`, whose slots take three operands.
  binaryfunc PyNumberMethods::*slot;
  binaryfunc PyNumberMethods::*in_place_slot;
};

using Slots = PyNumberMethods;

constexpr BinaryRow binary_rows[] = {
    {"add", binary<add>, in_place<add>, &Slots::nb_add, &Slots::nb_inplace_add},
    {"sub", binary<subtract>, in_place<subtract>, &Slots::nb_subtract, &Slots::nb_inplace_subtract},
    {"mul", binary<multiply>, in_place<multiply>, &Slots::nb_multiply, &Slots::nb_inplace_multiply},
    {"truediv", binary<divide>, in_place<divide_in_place>, &Slots::nb_true_divide,
     &Slots::nb_inplace_true_divide},
    {"floordiv", binary<floor_divide>, in_place<floor_divide>, &Slots::nb_floor_divide,
     &Slots::nb_inplace_floor_divide},
    {"mod", binary<remainder>, in_place<remainder>, &Slots::nb_remainder,
     &Slots::nb_inplace_remainder},
    {"pow", binary<power>, in_place<power>, nullptr, nullptr},
    {"matmul", binary<multiply_matrices>, in_place<multiply_matrices>, &Slots::nb_matrix_multiply,
     &Slots::nb_inplace_matrix_multiply},
    {"and", binary<bitwise_and>, in_place<bitwise_and>, &Slots::nb_and, &Slots::nb_inplace_and},
    {"or", binary<bitwise_or>, in_place<bitwise_or>, &Slots::nb_or, &Slots::nb_inplace_or},
    {"xor", binary<bitwise_xor>, in_place<bitwise_xor>, &Slots::nb_xor, &Slots::nb_inplace_xor},
    {"lshift", binary<left_shift>, in_place<left_shift>, &Slots::nb_lshift,
     &Slots::nb_inplace_lshift},
    {"rshift", binary<right_shift>, in_place<right_shift>, &Slots::nb_rshift,
     &Slots::nb_inplace_rshift},
};

struct ComparisonRow {
  const char* name;
  binaryfunc function;
};

/// An array is unequal to what is no operand at all.
template <BinaryOp Op>
PyObject* equality(PyObject* self, PyObject* other) {
  if (!Operand::accepts(other)) Py_RETURN_NOTIMPLEMENTED;
  return apply(Op, self, other, nullptr);
}

/// In the order of Py_LT to Py_GE.
constexpr ComparisonRow comparison_rows[] = {
    {"lt", binary<less>},        {"le", binary<less_equal>}, {"eq", equality<equal>},
    {"ne", equality<not_equal>}, {"gt", binary<greater>},    {"ge", binary<greater_equal>},
};

PyObject* compare(PyObject* self, PyObject* other, int comparison) {
  return comparison_rows[comparison].function(self, other);
}

void def_operator(const std::string& stem, binaryfunc function, bool reflected = false) {
  const std::string name = "__" + stem + "__";
  const std::string_view other = stem == "eq" || stem == "ne" ? "object" : operand_type;
  const std::string signature =
      "def " + name + "(self, other: " + std::string(other) + ", /) -> ferrule.core.array";
  def_method(
      name.c_str(),
      [=](nb::handle self, nb::handle operand) {
        if (as_array(self) == nullptr) throw nb::type_error("self must be an array.");
        return from_slot(reflected ? function(operand.ptr(), self.ptr())
                                   : function(self.ptr(), operand.ptr()));
      },
      "other"_a.none(), nb::sig(signature.c_str()));
}

void def_unary(const char* name, UnaryOp op) {
  def_method(name, [op](const Array& a) { return op(a, {}); });
}

}  // namespace

void bind_operators() {
  for (const BinaryRow& row : binary_rows) {
    const std::string stem = row.name;
    def_operator(stem, row.function);
    def_operator("r" + stem, row.function, /*reflected=*/true);
    def_operator("i" + stem, row.in_place_function);
  }
  for (const ComparisonRow& row : comparison_rows) def_operator(row.name, row.function);
  def_operator("div", binary<divide>);
  def_operator("rdiv", binary<divide>, /*reflected=*/true);
  def_unary("__neg__", negative);
  def_unary("__pos__", positive);
  def_unary("__abs__", abs);
  def_unary("__invert__", bitwise_invert);

  Slots& slots = *array_type->tp_as_number;
  for (const BinaryRow& row : binary_rows) {
    if (row.slot == nullptr) continue;
    slots.*row.slot = row.function;
    slots.*row.in_place_slot = row.in_place_function;
  }
  slots.nb_power = without_modulus<binary<power>>;
  slots.nb_inplace_power = without_modulus<in_place<power>>;
  slots.nb_negative = unary<negative>;
  slots.nb_absolute = unary<abs>;
  slots.nb_invert = unary<bitwise_invert>;
  array_type->tp_richcompare = compare;
}

}  // namespace ferrule::python
