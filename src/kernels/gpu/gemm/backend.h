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

class GemmEncoding;

/// A back end's GEMM, which the cost model calls its library.
class GemmBackend {
 public:
  virtual ~GemmBackend() = default;
  /// Whether it should have a plain matmul, whatever the other kernels promise.
  [[nodiscard]] virtual bool prefers(const MatmulLaunch& /*launch*/) const { return false; }
  /// How many launches it would take, or 0 if it is known to refuse.
  [[nodiscard]] virtual std::int64_t calls_for(const MatmulLaunch& layout, bool adds) const = 0;
  /// False, with nothing recorded, if it cannot take this one.
  virtual bool encode(Encoder& encoder, const MatmulLaunch& launch, const Addend& addend) const = 0;
  /// For the engines that the cost model chooses only on sm_90.
  virtual void encode_wgmma(Encoder& /*encoder*/, const GemmEncoding& /*gemm*/) const {}
};

/// The least that a matmul reads, writes and computes.
Work work_of(const MatmulLaunch& launch);

// Each back end defines its own of these.
std::unique_ptr<GemmBackend> make_cuda_gemm(const Device& device);
std::unique_ptr<GemmBackend> make_metal_gemm();

}  // namespace ferrule::detail
