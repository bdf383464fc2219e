// Exchanging arrays by DLPack: its types and capsules, and taking another library's tensor.
#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>
#include <optional>
#include <type_traits>

#include "array/array_object.h"

namespace ferrule::python::dlpack {

constexpr DLDataType element_type(Dtype dtype) {
  // In the order of DtypeKind.
  constexpr DLDataTypeCode codes[] = {kDLBool, kDLUInt, kDLInt, kDLFloat, kDLComplex};
  const DLDataTypeCode code =
      dtype == Dtype::BFloat16 ? kDLBfloat : codes[static_cast<std::size_t>(kind_of(dtype))];
  return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(8 * size_of(dtype)), 1};
}

template <typename Managed>
inline constexpr bool is_versioned = std::is_same_v<Managed, DLManagedTensorVersioned>;
template <typename Managed>
inline constexpr const char* capsule_name =
    is_versioned<Managed> ? "dltensor_versioned" : "dltensor";
template <typename Managed>
inline constexpr const char* used_capsule_name =
    is_versioned<Managed> ? "used_dltensor_versioned" : "used_dltensor";

inline bool is_offered_by(nb::handle object) { return nb::hasattr(object, "__dlpack__"); }

/// With no word on `copy`, CUDA memory is shared and host memory is copied. Without a dtype,
/// float64 narrows to float32.
Array take(nb::handle object, std::optional<Dtype> dtype, std::optional<bool> copy);

}  // namespace ferrule::python::dlpack
