// Reading another object's memory through the buffer protocol.
#pragma once

#include <memory>

#include "array/array_object.h"

namespace ferrule::python {

/// Whether it is a NumPy array or scalar of ml_dtypes' bfloat16, which the protocol cannot name.
bool is_numpy_bfloat16(nb::handle object);

/// Takes any strides, either byte order, and every numeric format but long double.
class ForeignBuffer {
 public:
  explicit ForeignBuffer(nb::handle object);
  ForeignBuffer(const ForeignBuffer&) = delete;
  ForeignBuffer& operator=(const ForeignBuffer&) = delete;
  ~ForeignBuffer() = default;

  [[nodiscard]] const Shape& shape() const { return shape_; }
  /// Its own, but float64 and complex128 narrow to 32 bits.
  [[nodiscard]] Dtype default_dtype() const {
    return dtype_ == Dtype::Float64 ? Dtype::Float32 : dtype_;
  }

  /// The first element.
  [[nodiscard]] Scalar item() const { return element_at(static_cast<const char*>(view_.buf)); }
  [[nodiscard]] Array copy(Dtype dtype) const;

 private:
  void read_format();
  [[nodiscard]] Scalar element_at(const char* address) const;
  void copy_row(const char* source, std::int64_t stride, std::int64_t count, Dtype dtype,
                char* out) const;
  void copy_axis(const char* source, int axis, Dtype dtype, char*& out) const;

  Py_buffer view_{};
  std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> release_{nullptr, PyBuffer_Release};
  Shape shape_;
  Dtype dtype_ = Dtype::UInt8;  ///< complex64 stands for complex128 too.
  bool swapped_ = false;
};

}  // namespace ferrule::python
