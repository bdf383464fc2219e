// One value of any dtype.
#pragma once

#include <cstdint>
#include <cstring>

#include "ferrule/dtype.h"

namespace ferrule {

class Scalar {
 public:
  template <Element T>
  Scalar(T value) : dtype_(dtype_of<T>()) {  // NOLINT(google-explicit-constructor)
    std::memcpy(&bits_, &value, sizeof(T));
  }

  /// Reads one element of `dtype`, which need not be aligned.
  static Scalar load(const void* element, Dtype dtype);

  [[nodiscard]] Dtype dtype() const noexcept { return dtype_; }
  /// The element's bytes, in the low end of a word.
  [[nodiscard]] std::uint64_t bits() const noexcept { return bits_; }

  /// Converts as `astype` does.
  [[nodiscard]] Scalar cast(Dtype dtype) const;

  template <Element T>
  [[nodiscard]] T as() const {
    const std::uint64_t bits = cast(dtype_of<T>()).bits_;
    T value;
    std::memcpy(static_cast<void*>(&value), &bits, sizeof(T));
    return value;
  }

 private:
  std::uint64_t bits_ = 0;
  Dtype dtype_;
};

}  // namespace ferrule
