// Tensor maps, by which the TMA of sm_90 and later copies boxes of an array to shared memory.
#pragma once

#include <array>
#include <cstdint>

namespace ferrule::detail::cuda {

struct alignas(64) CUtensorMap {
  std::array<std::uint64_t, 16> opaque;
};

/// Of 16-bit elements, from the fastest axis on. What a box has beyond the sizes is zeros.
struct BoxedTensor {
  std::array<std::uint64_t, 3> sizes;
  std::array<std::uint64_t, 2> stride_bytes;  ///< Of the later axes. Multiples of 16.
  std::array<std::uint32_t, 3> box;
  std::uint32_t is_swizzled = 1;  ///< The lines of a box then have 128 bytes.
};

/// The address is aligned to 16. Throws BackendError.
CUtensorMap make_tensor_map(const BoxedTensor& tensor, void* address);

}  // namespace ferrule::detail::cuda
