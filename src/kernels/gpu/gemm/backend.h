// What a GPU's back end adds to the portable matmuls.
#pragma once

#include <cstdint>
#include <memory>

#include "ferrule/device.h"
#include "kernels/launches/matmul.h"

namespace ferrule::detail {

/// The one epilogue that a library takes: what it adds to the product, before that is rounded. It
/// is dense.
struct Addend {
  enum class Form : std::uint8_t { None, Row, Matrix };

  Form form = Form::None;
  Location data;
};

/// A back end's GEMM.
class GemmBackend {
 public:
  virtual ~GemmBackend() = default;
  /// Whether it is quicker even for a matmul that suits the GEMV kernels.
  [[nodiscard]] virtual bool prefers(const MatmulLaunch& /*launch*/) const { return false; }
  /// False, with nothing recorded, if it cannot take this one.
  virtual bool encode(Encoder& encoder, const MatmulLaunch& launch, const Addend& addend) const = 0;
};

/// The least that a matmul reads, writes and computes.
Work work_of(const MatmulLaunch& launch);

// Each back end defines its own of these.
std::unique_ptr<GemmBackend> make_cuda_gemm(const Device& device);
std::unique_ptr<GemmBackend> make_metal_gemm();

}  // namespace ferrule::detail
