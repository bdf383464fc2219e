// The parts of the module, and what they share.
#pragma once

#include <exception>
#include <string>
#include <vector>

#include "arguments.h"
#include "ferrule/ops/shapes.h"
#include "gil.h"

namespace ferrule::python {

void bind_errors(nb::module_& m);
void bind_dtypes(nb::module_& m);
void bind_devices(nb::module_& m);
/// Makes the class. The other parts add their methods to it.
void bind_array(nb::module_& m);
void bind_host_access();
void bind_operators();
void bind_subscripts(nb::module_& m);
void bind_creation(nb::module_& m);
void bind_elementwise(nb::module_& m);
void bind_reductions(nb::module_& m);
void bind_shapes(nb::module_& m);
void bind_products(nb::module_& m);
void bind_ordering(nb::module_& m);
void bind_matrices(nb::module_& m);
void bind_counting(nb::module_& m);
void bind_convolutions(nb::module_& m);
void bind_quantized(nb::module_& m);
void bind_printing(nb::module_& m);
void bind_dlpack(nb::module_& m);
void bind_differentiation(nb::module_& m);
void bind_transforms(nb::module_& m);
void bind_compiling(nb::module_& m);
void bind_export(nb::module_& m);
void bind_activations(nb::module_& core);
void bind_config(nb::module_& core);
void bind_fft(nb::module_& core);
void bind_linalg(nb::module_& core);
void bind_random(nb::module_& core);
void bind_distributed(nb::module_& core);
void bind_custom_kernels(nb::module_& m);
void bind_fast(nb::module_& m);
void bind_files(nb::module_& m);
void bind_evaluation(nb::module_& m);
void bind_memory_names(nb::module_& m);
void bind_backends(nb::module_& m);

// Note [Slots]. Defining `__add__` on the class gives it a signature for the type stubs, but also
// points the type's slot at CPython's slow lookup of that name. So each file defines its methods
// first, and then points the slots straight at the C functions behind them.

/// The two halves of the buffer protocol, which must be given when the class is made.
int get_buffer(PyObject* self, Py_buffer* view, int flags);
void release_buffer(PyObject* self, Py_buffer* view);

std::string array_text(const Array& a);
PadMode read_pad_mode(const std::string& name);

/// Sets Python's error from the exception being handled.
void set_current_error() noexcept;

/// Runs the body of a slot, from which no exception may leave.
template <auto Failure = nullptr, typename Body>
auto guarded(const Body& body) noexcept -> decltype(body()) {
  try {
    return body();
  } catch (...) {
    set_current_error();
    return Failure;
  }
}

/// Takes the new reference that a slot returned.
inline nb::object from_slot(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

template <typename Function, typename... Extra>
void def_method(const char* name, Function function, const Extra&... extra) {
  nb::cpp_function_def(std::move(function), nb::scope(reinterpret_cast<PyObject*>(array_type)),
                       nb::name(name), nb::is_method(), extra...);
}

template <typename Getter>
void def_property(const char* name, Getter getter, const char* doc) {
  const nb::object function =
      nb::cpp_function(std::move(getter), nb::is_method(), nb::is_getter(), doc);
  const nb::handle property(reinterpret_cast<PyObject*>(&PyProperty_Type));
  nb::setattr(reinterpret_cast<PyObject*>(array_type), name, property(function));
}

/// A function whose first parameter is the array `a`, and the method of the same name.
template <typename Function, typename... Extra>
void def_with_method(nb::module_& m, const char* name, Function function, const Extra&... extra) {
  def_method(name, function, extra...);
  m.def(name, std::move(function), "a"_a, extra...);
}

inline std::vector<Array> to_arrays(const nb::args& objects) {
  std::vector<Array> arrays;
  arrays.reserve(objects.size());
  for (const nb::handle object : objects) arrays.push_back(OperandArgument{object}.array());
  return arrays;
}

/// A second name for a function of the module.
inline void def_alias(nb::module_& m, const char* alias, const char* name) {
  m.attr(alias) = m.attr(name);
}

}  // namespace ferrule::python
