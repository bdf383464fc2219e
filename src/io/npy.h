// NumPy's format for one array: a magic string, a version, the length of a Python dict, that dict,
// and the elements.
#pragma once

#include <functional>
#include <string>

#include "io/input.h"

namespace ferrule::detail::npy {

inline constexpr std::string_view magic = "\x93NUMPY";

struct Header {
  Shape shape;
  Dtype dtype = Dtype::Float32;
  std::string refusal;  ///< Why its dtype cannot be loaded, if it cannot.
  bool is_complex128 = false;
  bool is_column_major = false;
  std::endian order = std::endian::little;
  std::size_t size_bytes = 0;  ///< Of all before the elements.
  std::size_t data_bytes = 0;

  /// What the elements must be aligned for.
  [[nodiscard]] Dtype stored_dtype() const { return is_complex128 ? Dtype::Float64 : dtype; }
};

/// `first_bytes` gives that many from the start of the npy file, or fails. `name` is the tensor's.
Header read_header(const Input& input, std::string_view name,
                   const std::function<std::string(std::size_t)>& first_bytes);
/// On the default device.
Array array_from(const Header& header, std::shared_ptr<const Source> elements);

/// All before the elements.
std::string header_for(const Array& a);

}  // namespace ferrule::detail::npy
