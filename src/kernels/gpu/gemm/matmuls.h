// Chooses the kernel for each matmul on a GPU.
#pragma once

#include <memory>

#include "kernels/kernel_set.h"

namespace ferrule::detail {

/// As the matmuls of a `KernelSet`.
class GpuMatmuls {
 public:
  explicit GpuMatmuls(const Device& device);
  ~GpuMatmuls();

  [[nodiscard]] bool takes(const MatmulLaunch& layout, const MatmulFusion& outline) const;
  void encode(Encoder& encoder, const MatmulLaunch& launch, const MatmulFusion& fusion) const;
  void encode(Encoder& encoder, const MaskedMatmulLaunch& launch) const;
  /// See implicit_gemm.h.
  void encode(Encoder& encoder, const ConvolutionLaunch& launch) const;

  [[nodiscard]] bool takes(const QuantizedMatmulShape& shape) const;
  [[nodiscard]] bool takes(const QuantizedMatmulShape& shape, const MatmulFusion& outline) const;
  void encode(Encoder& encoder, const QuantizedMatmulLaunch& launch,
              const MatmulFusion& fusion) const;

 private:
  class Kernels;
  std::unique_ptr<const Kernels> kernels_;
};

}  // namespace ferrule::detail
