// Convolutions by cuDNN and Fourier transforms by cuFFT, made ready for one shape each.
#pragma once

#include <memory>
#include <optional>

#include "kernels/kernel_set.h"
#include "runtime/cuda/dnn_api.h"

namespace ferrule::detail::cuda {

/// Its pipeline takes the inputs, the output, and then the workspace if it needs one.
struct LibraryCall {
  Pipeline pipeline;
  std::size_t workspace_bytes;
};

using DnnHandle = std::shared_ptr<std::remove_pointer_t<DnnApi::Handle>>;

// These give none if the library is missing or has no way to do it.

/// It makes the handle if that is null.
std::optional<LibraryCall> prepare_convolution(const Device& device, DnnHandle& handle,
                                               const ConvolutionShape& shape);
/// A RealInverse writes over its input.
std::optional<LibraryCall> prepare_fft(const Device& device, const FftShape& shape);

}  // namespace ferrule::detail::cuda
