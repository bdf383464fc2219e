#include "runtime/cuda/tensor_map.h"

#include "base/sizes.h"
#include "runtime/cuda/driver_api.h"
#include "runtime/process/shared_library.h"

namespace ferrule::detail::cuda {
namespace {

struct TensorMapApi {
  static constexpr int uint16_elements = 1;
  static constexpr int not_interleaved = 0;
  static constexpr int swizzle_128_bytes = 3;
  static constexpr int fetch_128_bytes = 2;
  static constexpr int fill_with_zeros = 0;

  TensorMapApi() {
    SharedLibrary({api().path}).bind(cuTensorMapEncodeTiled, "cuTensorMapEncodeTiled");
  }

  CUresult (*cuTensorMapEncodeTiled)(CUtensorMap*, int type, std::uint32_t rank, void* address,
                                     const std::uint64_t* sizes, const std::uint64_t* stride_bytes,
                                     const std::uint32_t* box, const std::uint32_t* steps,
                                     int interleave, int swizzle, int promotion,
                                     int fill) = nullptr;
};

}  // namespace

CUtensorMap make_tensor_map(const BoxedTensor& tensor, void* address) {
  constexpr std::array<std::uint32_t, 3> steps{1, 1, 1};
  CUtensorMap map{};
  check(Loaded<TensorMapApi>::get().cuTensorMapEncodeTiled(
            &map, TensorMapApi::uint16_elements, steps.size(), address, tensor.sizes.data(),
            tensor.stride_bytes.data(), tensor.box.data(), steps.data(),
            TensorMapApi::not_interleaved,
            tensor.is_swizzled != 0 ? TensorMapApi::swizzle_128_bytes : 0,
            TensorMapApi::fetch_128_bytes, TensorMapApi::fill_with_zeros),
        "describe an array for TMA");
  // Drivers up to 13.1 may set this bit for an array of under 128 KiB, and TMA then reads past its
  // end. NVIDIA's own libraries clear it too.
  const std::uint64_t size_bytes = 2 * tensor.sizes[0] +
                                   (tensor.sizes[1] - 1) * tensor.stride_bytes[0] +
                                   (tensor.sizes[2] - 1) * tensor.stride_bytes[1];
  if (api().version <= 13010 && size_bytes < 128 * kibibyte)
    map.opaque[1] &= ~(std::uint64_t{1} << 21);
  return map;
}

}  // namespace ferrule::detail::cuda
