// Exchanging arrays by DLPack: the structures of its version 1, and taking another library's
// tensor.
#pragma once

#include <cstdint>
#include <optional>

#include "array/array_object.h"

namespace ferrule::python::dlpack {

enum class DeviceKind : std::int32_t { Cpu = 1, Cuda = 2, CudaHost = 3, CudaManaged = 13 };

struct ElementType {
  std::uint8_t code;
  std::uint8_t bits;
  std::uint16_t lanes = 1;

  friend bool operator==(ElementType, ElementType) = default;
};

constexpr ElementType element_type(Dtype dtype) {
  constexpr std::uint8_t codes[] = {6, 1, 0, 2, 5};  // In the order of DtypeKind.
  constexpr std::uint8_t bfloat = 4;
  return {dtype == Dtype::BFloat16 ? bfloat : codes[static_cast<std::size_t>(kind_of(dtype))],
          static_cast<std::uint8_t>(8 * size_of(dtype))};
}

struct Tensor {
  void* data;
  DeviceKind device_kind;
  std::int32_t device_index;
  std::int32_t rank;
  ElementType type;
  std::int64_t* shape;
  std::int64_t* strides;  ///< In elements. Null means row-major.
  std::uint64_t offset_bytes;
};

struct Managed {
  static constexpr const char* name = "dltensor";
  static constexpr const char* used_name = "used_dltensor";

  Tensor tensor;
  void* context;
  void (*release)(Managed*);
};

struct Versioned {
  static constexpr const char* name = "dltensor_versioned";
  static constexpr const char* used_name = "used_dltensor_versioned";
  static constexpr std::uint64_t copied_flag = 2;

  std::uint32_t major;
  std::uint32_t minor;
  void* context;
  void (*release)(Versioned*);
  std::uint64_t flags;
  Tensor tensor;
};

inline bool is_offered_by(nb::handle object) { return nb::hasattr(object, "__dlpack__"); }

/// With no word on `copy`, CUDA memory is shared and host memory is copied. Without a dtype,
/// float64 narrows to float32.
Array take(nb::handle object, std::optional<Dtype> dtype, std::optional<bool> copy);

}  // namespace ferrule::python::dlpack
