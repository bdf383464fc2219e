// Getting an array's values into Python: numbers, lists, text, pickles and the buffer protocol.
#include <nanobind/stl/string.h>

#include <array>
#include <memory>
#include <vector>

#include "bindings.h"
#include "ferrule/error.h"
#include "ferrule/eval.h"
#include "ferrule/ops/shapes.h"

namespace ferrule::python {
namespace {

/// In the order of `dtype_table`. The protocol has no code for bfloat16.
constexpr std::array<const char*, dtype_table.size()> buffer_formats{
    "?", "B", "H", "I", "Q", "b", "h", "i", "q", "e", "bfloat16", "f", "d", "Zf"};
static_assert(buffer_formats.back() != nullptr, "every dtype needs a format");

nb::object to_python(Scalar value) {
  switch (kind_of(value.dtype())) {
    case DtypeKind::Bool: return nb::bool_(value.as<bool>());
    case DtypeKind::Unsigned: return nb::int_(value.as<std::uint64_t>());
    case DtypeKind::Signed: return nb::int_(value.as<std::int64_t>());
    case DtypeKind::Float: return nb::float_(value.as<double>());
    case DtypeKind::Complex: break;
  }
  const auto number = value.as<std::complex<float>>();
  return from_slot(PyComplex_FromDoubles(number.real(), number.imag()));
}

/// Calls `read` with the GIL released, on a handle that no other thread can point elsewhere.
template <typename Read>
auto without_gil(const Array& array, const Read& read) {
  const Array held = array;  // NOLINT(performance-unnecessary-copy-initialization)
  const ReleasedGil released;
  return read(held);
}

nb::object item_of(const Array& a) {
  if (a.size() != 1) {
    throw InvalidArgument(
        "Only length-1 arrays can be converted to Python scalars, and this one has shape " +
        to_string(a.shape()) + ". Index it, or reduce it with any() or all().");
  }
  return to_python(without_gil(a, [](const Array& held) { return held.item(); }));
}

nb::object list_of(const Array& a, const HostView& view, std::int64_t offset, int axis) {
  if (axis == a.ndim()) {
    const auto size_bytes = static_cast<std::int64_t>(a.itemsize());
    return to_python(
        Scalar::load(static_cast<const char*>(view.data) + offset * size_bytes, a.dtype()));
  }
  nb::object list = from_slot(PyList_New(a.shape()[axis]));
  for (std::int64_t i = 0; i < a.shape()[axis]; ++i) {
    const std::int64_t at = view.data != nullptr ? offset + i * view.strides[axis] : 0;
    PyList_SET_ITEM(list.ptr(), i, list_of(a, view, at, axis + 1).release().ptr());
  }
  return list;
}

nb::object to_list(
    Array a) {  // NOLINT(performance-unnecessary-value-param): the handle may move on.
  return list_of(a, without_gil(a, [](const Array& held) { return held.host_view(); }), 0, 0);
}

std::string text_of(const Array& a) { return without_gil(a, array_text); }

nb::object formatted(const Array& a, const nb::str& specification) {
  if (a.ndim() == 0) return from_slot(PyObject_Format(item_of(a).ptr(), specification.ptr()));
  if (nb::len(specification) == 0) return nb::cast(text_of(a));
  throw nb::type_error("Only an array with no axes takes a format specification.");
}

nb::int_ index_of(const Array& a) {
  if (a.ndim() != 0 || !is_integer(a.dtype()))
    throw nb::type_error("Only an integer array with no axes can be converted to an index.");
  return nb::int_(item_of(a));
}

nb::bytes bytes_of(
    Array a) {  // NOLINT(performance-unnecessary-value-param): the handle may move on.
  const nb::object bytes =
      from_slot(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(a.nbytes())));
  char* data = PyBytes_AS_STRING(bytes.ptr());
  without_gil(a, [&](const Array& held) { held.copy_to(data); });
  return nb::borrow<nb::bytes>(bytes);
}

/// What a pickle holds: the dtype's name, the shape, and the little-endian row-major bytes.
nb::tuple state_of(Array a) {  // NOLINT(performance-unnecessary-value-param): as above.
  return nb::make_tuple(std::string(name_of(a.dtype())), to_tuple(a.shape()), bytes_of(a));
}

Array from_state(const nb::tuple& state) {
  std::string name;
  if (state.size() == 3 && nb::try_cast(state[0], name) && nb::isinstance<nb::bytes>(state[2])) {
    const Shape shape = ShapeArgument{state[1]}.integers();
    const auto bytes = nb::borrow<nb::bytes>(state[2]);
    for (const DtypeRow& row : dtype_table) {
      if (row.name != name || bytes.size() % row.size_bytes != 0) continue;
      const auto count = static_cast<std::int64_t>(bytes.size() / row.size_bytes);
      return reshape(Array::from_host(bytes.data(), {count}, row.dtype), shape);
    }
  }
  throw InvalidArgument("This is not the pickled state of an array.");
}

nb::object to_numpy(nb::handle self, nb::handle dtype, nb::handle copy) {
  if (nb::cast<Array>(self).dtype() == Dtype::BFloat16) {
    throw InvalidArgument("NumPy has no bfloat16. Convert the array with astype(float32) first.");
  }
  const nb::object convert =
      nb::module_::import_("numpy").attr(copy.is_none() ? "asarray" : "array");
  const nb::object view = from_slot(PyMemoryView_FromObject(self.ptr()));
  return copy.is_none() ? call_python(convert, view, dtype)
                        : call_python(convert, view, dtype, "copy"_a = copy);
}

/// What an exported buffer points into.
struct Export {
  HostView view;
  std::vector<Py_ssize_t> shape;
  std::vector<Py_ssize_t> strides;
};

bool asks_for(int flags, int request) { return (flags & request) == request; }

void fill_buffer(Array& a, Py_buffer& view, int flags) {
  if (!asks_for(flags, PyBUF_STRIDES) || asks_for(flags, PyBUF_C_CONTIGUOUS) ||
      asks_for(flags, PyBUF_ANY_CONTIGUOUS)) {
    if (!a.is_contiguous()) a = contiguous(a);
  }
  without_gil(a, [](const Array& held) { eval(held); });
  auto exported = std::make_unique<Export>();
  exported->view = a.writable_host_view();
  view.itemsize = static_cast<Py_ssize_t>(a.itemsize());
  exported->shape.assign(a.shape().begin(), a.shape().end());
  for (const std::int64_t stride : exported->view.strides)
    exported->strides.push_back(stride * view.itemsize);
  // An empty array has no memory, but consumers take a null pointer for a failure.
  view.buf = exported->view.data != nullptr ? exported->view.data : exported.get();
  view.len = static_cast<Py_ssize_t>(a.nbytes());
  view.readonly = 0;
  view.ndim = a.ndim();
  view.shape = exported->shape.data();
  view.strides = exported->strides.data();
  view.suboffsets = nullptr;
  if (asks_for(flags, PyBUF_F_CONTIGUOUS) && PyBuffer_IsContiguous(&view, 'F') == 0) {
    throw nb::buffer_error("The array is not in Fortran order.");
  }
  if (!asks_for(flags, PyBUF_STRIDES)) view.strides = nullptr;
  if (!asks_for(flags, PyBUF_ND)) {
    view.ndim = 1;
    view.shape = nullptr;
  }
  const char* format = buffer_formats[static_cast<std::size_t>(a.dtype())];
  view.format = asks_for(flags, PyBUF_FORMAT) ? const_cast<char*>(format) : nullptr;
  view.internal = exported.release();
}

}  // namespace

int get_buffer(PyObject* self, Py_buffer* view, int flags) {
  view->obj = nullptr;
  return guarded<-1>([&] {
    fill_buffer(array_in(self), *view, flags);
    view->obj = Py_NewRef(self);
    return 0;
  });
}

void release_buffer(PyObject* /*self*/, Py_buffer* view) {
  delete static_cast<Export*>(view->internal);
}

void bind_host_access() {
  def_method("item", &item_of, nb::sig("def item(self) -> typing.Any"),
             "Evaluates an array of one element, and gives that as a Python number.");
  def_method(
      "tolist", &to_list, nb::sig("def tolist(self) -> typing.Any"),
      "Evaluates the array, and gives nested lists of Python numbers; with no axes, a number.");
  def_method("__bool__", [](const Array& a) { return nb::bool_(item_of(a)); });
  def_method("__int__", [](const Array& a) { return nb::int_(item_of(a)); });
  def_method("__index__", &index_of);
  def_method("__bytes__", &bytes_of);
  def_method("__float__", [](const Array& a) { return nb::float_(item_of(a)); });
  def_method(
      "__complex__",
      [](const Array& a) {
        return nb::handle(reinterpret_cast<PyObject*>(&PyComplex_Type))(item_of(a));
      },
      nb::sig("def __complex__(self) -> complex"));
  def_method("__repr__", &text_of);
  def_method("__format__", &formatted,
             nb::sig("def __format__(self, specification: str, /) -> str"));

  def_method("__getstate__", &state_of);
  def_method("__setstate__", [](Array& a, const nb::tuple& state) { a = from_state(state); });
  def_method("__reduce__", [](nb::handle self) {
    return nb::make_tuple(nb::module_::import_("copyreg").attr("__newobj__"),
                          nb::make_tuple(self.type()), self.attr("__getstate__")());
  });
  def_method(
      "__array__", &to_numpy, "dtype"_a = nb::none(), "copy"_a = nb::none(),
      nb::sig(
          "def __array__(self, dtype: typing.Any = None, copy: bool | None = None) -> typing.Any"));
}

}  // namespace ferrule::python
