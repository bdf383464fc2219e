// Convolutions by cuDNN and Fourier transforms by cuFFT, made ready for one shape each.
#pragma once

#include <optional>

#include "kernels/gpu/cuda/dnn.h"
#include "kernels/kernel_set.h"
#include "kernels/launches/convolution.h"
#include "kernels/launches/fft.h"

namespace ferrule::detail::cuda {

/// Its pipeline takes the inputs, the output, and then the workspace if it needs one.
struct LibraryCall {
  Pipeline pipeline;
  std::size_t workspace_bytes;
};

// These give none if the library is missing or has no way to do it.

/// It makes the handle if that is null.
std::optional<LibraryCall> prepare_convolution(const Device& device, DnnHandle& handle,
                                               const ConvolutionShape& shape);
/// A RealInverse writes over its input.
std::optional<LibraryCall> prepare_fft(const Device& device, const FftShape& shape);

}  // namespace ferrule::detail::cuda
