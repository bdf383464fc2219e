// ferrule's exceptions as Python's.
#include <cstring>
#include <new>

#include "bindings.h"
#include "ferrule/error.h"

namespace ferrule::python {
namespace {

PyObject* out_of_memory = nullptr;
PyObject* axis_error = nullptr;

/// A message may hold a path that is not UTF-8.
void set_error(PyObject* type, const std::exception& error) {
  const char* message = error.what();
  const nb::object text = nb::steal(PyUnicode_DecodeUTF8(
      message, static_cast<Py_ssize_t>(std::strlen(message)), "backslashreplace"));
  if (text.is_valid()) PyErr_SetObject(type, text.ptr());
}

/// Any other exception passes through.
void translate(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const AxisError& error) {
    set_error(axis_error, error);
  } catch (const OutOfRange& error) {
    set_error(PyExc_IndexError, error);
  } catch (const SizeOverflow& error) {
    set_error(PyExc_OverflowError, error);
  } catch (const InvalidArgument& error) {
    set_error(PyExc_ValueError, error);
  } catch (const Error& error) {
    set_error(error.is_oom() ? out_of_memory : PyExc_RuntimeError, error);
  }
}

}  // namespace

void set_current_error() noexcept {
  try {
    translate(std::current_exception(), nullptr);
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const nb::builtin_exception& error) {
    const bool about_buffer = error.type() == nb::exception_type::buffer_error;
    set_error(about_buffer ? PyExc_BufferError : PyExc_TypeError, error);
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    set_error(PyExc_RuntimeError, error);
  }
}

void bind_errors(nb::module_& m) {
  out_of_memory = PyErr_NewExceptionWithDoc(
      "ferrule.core.OutOfMemory",
      "The memory limit or the system refused a request.\n\n"
      "Every array is still valid, and the same call succeeds once there is room.",
      PyExc_MemoryError, nullptr);
  if (out_of_memory == nullptr) throw nb::python_error();
  m.attr("OutOfMemory") = nb::handle(out_of_memory);
  axis_error = PyErr_NewExceptionWithDoc(
      "ferrule.core.AxisError", "An axis that does not exist.",
      nb::make_tuple(nb::handle(PyExc_ValueError), nb::handle(PyExc_IndexError)).ptr(), nullptr);
  if (axis_error == nullptr) throw nb::python_error();
  m.attr("AxisError") = nb::handle(axis_error);
  nb::register_exception_translator(translate);
}

}  // namespace ferrule::python
