#include "array/foreign_buffer.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>

#include "ferrule/error.h"

namespace ferrule::python {
namespace {

std::optional<DtypeKind> kind_of_code(std::string_view code) {
  if (code == "Zf" || code == "Zd") return DtypeKind::Complex;
  const auto among = [&](std::string_view codes) {
    return code.size() == 1 && codes.find(code) != std::string_view::npos;
  };
  if (among("?")) return DtypeKind::Bool;
  if (among("BHILQN")) return DtypeKind::Unsigned;
  if (among("bhilqn")) return DtypeKind::Signed;
  if (among("efd")) return DtypeKind::Float;
  return std::nullopt;
}

template <typename From, typename To = From>
void copy_elements(const char* source, std::int64_t stride, std::int64_t count, char* out) {
  for (std::int64_t i = 0; i < count; ++i) {
    From value;
    std::memcpy(&value, source + i * stride, sizeof value);
    const auto converted = static_cast<To>(value);
    std::memcpy(out + i * sizeof converted, &converted, sizeof converted);
  }
}

}  // namespace

bool is_numpy_bfloat16(nb::handle object) {
  const nb::object scalar =
      nb::getattr(nb::getattr(object, "dtype", nb::none()), "type", nb::none());
  return PyType_Check(scalar.ptr()) &&
         std::string_view(reinterpret_cast<PyTypeObject*>(scalar.ptr())->tp_name)
             .ends_with("bfloat16") &&
         nb::hasattr(object, "__array_interface__");
}

ForeignBuffer::ForeignBuffer(nb::handle object) {
  const bool is_bfloat16 = is_numpy_bfloat16(object);
  const nb::object source = is_bfloat16 ? object.attr("view")("uint16") : nb::borrow(object);
  if (PyObject_GetBuffer(source.ptr(), &view_, PyBUF_RECORDS_RO) != 0) throw nb::python_error();
  release_.reset(&view_);
  shape_.append(view_.shape, view_.shape + view_.ndim);
  read_format();
  if (is_bfloat16) dtype_ = Dtype::BFloat16;
}

void ForeignBuffer::read_format() {
  const std::string_view format = view_.format != nullptr ? view_.format : "B";
  swapped_ = format.starts_with('>') || format.starts_with('!');
  const std::string_view code =
      format.substr(std::min(format.find_first_not_of("@=<>!"), format.size()));
  const std::optional<DtypeKind> kind = kind_of_code(code);
  const auto size_bytes = static_cast<std::size_t>(view_.itemsize) / (code == "Zd" ? 2 : 1);
  for (const DtypeRow& row : dtype_table) {
    if ((row.kind == kind || row.name == code) && row.size_bytes == size_bytes) {
      dtype_ = row.dtype;
      return;
    }
  }
  throw InvalidArgument(
      "array: a buffer of format '" + std::string(format) +
      "' cannot be converted. Its elements must be bool or numbers of up to 64 bits.");
}

Scalar ForeignBuffer::element_at(const char* address) const {
  char bytes[sizeof(std::complex<double>)];
  std::memcpy(bytes, address, view_.itemsize);
  const Py_ssize_t part_bytes = dtype_ == Dtype::Complex64 ? view_.itemsize / 2 : view_.itemsize;
  for (char* part = bytes; swapped_ && part < bytes + view_.itemsize; part += part_bytes) {
    std::reverse(part, part + part_bytes);
  }
  if (dtype_ == Dtype::Bool) return bytes[0] != 0;
  if (view_.itemsize != sizeof bytes) return Scalar::load(bytes, dtype_);
  double parts[2];
  std::memcpy(parts, bytes, sizeof parts);
  return std::complex(static_cast<float>(parts[0]), static_cast<float>(parts[1]));
}

void ForeignBuffer::copy_row(const char* source, std::int64_t stride, std::int64_t count,
                             Dtype dtype, char* out) const {
  const auto out_bytes = static_cast<Py_ssize_t>(size_of(dtype));
  if (!swapped_ && dtype == dtype_ && view_.itemsize == out_bytes) {
    // Kernels rely on a bool being 0 or 1, which a foreign buffer does not promise.
    if (dtype == Dtype::Bool) return copy_elements<std::uint8_t, bool>(source, stride, count, out);
    if (stride == out_bytes) return static_cast<void>(std::memcpy(out, source, count * out_bytes));
    return visit_dtype(dtype, [&](auto type) {
      copy_elements<typename decltype(type)::type>(source, stride, count, out);
    });
  }
  if (!swapped_ && dtype_ == Dtype::Float64 && dtype == Dtype::Float32) {
    return copy_elements<double, float>(source, stride, count, out);
  }
  for (std::int64_t i = 0; i < count; ++i) {
    const std::uint64_t bits = element_at(source + i * stride).cast(dtype).bits();
    std::memcpy(out + i * out_bytes, &bits, out_bytes);
  }
}

void ForeignBuffer::copy_axis(const char* source, int axis, Dtype dtype, char*& out) const {
  if (axis + 1 == view_.ndim) {
    copy_row(source, view_.strides[axis], shape_[axis], dtype, out);
    out += shape_[axis] * size_of(dtype);
    return;
  }
  for (std::int64_t i = 0; i < shape_[axis]; ++i) {
    copy_axis(source + i * view_.strides[axis], axis + 1, dtype, out);
  }
}

Array ForeignBuffer::copy(Dtype dtype) const {
  if (shape_.empty()) return Array(item().cast(dtype));
  return Array::from_writer(shape_, dtype, [&](void* data) {
    const auto* source = static_cast<const char*>(view_.buf);
    auto* out = static_cast<char*>(data);
    if (element_count(shape_) == 0) return;
    if (PyBuffer_IsContiguous(&view_, 'C') != 0) {
      copy_row(source, view_.itemsize, element_count(shape_), dtype, out);
    } else {
      copy_axis(source, 0, dtype, out);
    }
  });
}

}  // namespace ferrule::python
