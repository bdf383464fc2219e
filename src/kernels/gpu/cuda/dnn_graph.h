// Graphs of cuDNN's operations, and the plans that run them.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/convolution_shape.h"
#include "kernels/gpu/cuda/dnn.h"
#include "kernels/launches/convolution.h"

namespace ferrule::detail::cuda {

using DnnDescriptor = std::shared_ptr<void>;
using Four = std::array<std::int64_t, 4>;

inline Four dense_strides(const Four& sizes) {
  return {sizes[1] * sizes[2] * sizes[3], sizes[2] * sizes[3], sizes[3], 1};
}
inline Four transposed(const Four& axes) { return {axes[0], axes[1], axes[3], axes[2]}; }

struct DnnLayout {
  Four sizes;
  cudnnDataType_t type = cudnnDataType_t::Float32;
  Four strides = dense_strides(sizes);

  [[nodiscard]] DnnLayout transpose() const {
    return {transposed(sizes), type, transposed(strides)};
  }
};

struct DnnTensor {
  DnnDescriptor descriptor;
  DnnLayout layout;
};

class DnnPlan {
 public:
  [[nodiscard]] std::size_t workspace_bytes() const { return workspace_bytes_; }
  /// `slots` leads to each stored tensor on the device, and each scalar on the host.
  void run(CUstream stream, std::span<void* const> slots, void* workspace) const;

 private:
  friend class DnnGraph;

  DnnHandle handle_;
  std::vector<DnnDescriptor> parts_;  ///< All that the plan may refer to.
  DnnDescriptor plan_;
  std::vector<std::int64_t> slots_;
  std::size_t workspace_bytes_ = 0;
};

/// Its members throw BackendError for what the library refuses.
class DnnGraph {
 public:
  enum class Pointwise : int {
    Add = 0,
    Multiply = 1,
    Divide = 6,
    Subtract = 9,
    Exp = 13,
    Log = 15,
    Identity = 21,
    NotLess = 303,
    Index = 501,
    Select = 601
  };
  enum class Reduction : int { Sum = 0, Max = 3 };
  /// cudnnBackendNumericalNote_t: what the library says of an engine's arithmetic.
  enum class NumericalNote : int {
    TensorCores,
    DownConvertInputs,
    ReducedPrecisionReduction,
    Fft,
    Nondeterministic,
    Winograd,
    WinogradTile4x4,
    WinogradTile6x6,
    WinogradTile13x13
  };

  /// In memory, aligned to 16.
  DnnTensor stored(int slot, const DnnLayout& layout);
  DnnTensor scalar(int slot, cudnnDataType_t type = cudnnDataType_t::Float32);
  /// It exists only inside the kernel.
  DnnTensor virtual_tensor(const DnnLayout& layout);

  // Each gives `out`.
  DnnTensor map(Pointwise op, std::initializer_list<DnnTensor> inputs, const DnnTensor& out);
  DnnTensor index(const DnnTensor& x, std::int64_t axis, const DnnTensor& out);
  DnnTensor matmul(const DnnTensor& a, const DnnTensor& b, const DnnTensor& out);
  DnnTensor reduce(Reduction op, const DnnTensor& x, const DnnTensor& out);
  DnnTensor view(const DnnTensor& x, const DnnTensor& out);

  /// A whole graph. Slots 0 and 1 are the operands of the pass, and slot 2 is its result.
  void convolve(const ConvolutionShape& shape);

  /// The result is virtual and like the first input, but of this type.
  DnnTensor map(Pointwise op, std::initializer_list<DnnTensor> inputs,
                cudnnDataType_t type = cudnnDataType_t::Float32) {
    return map(op, inputs, virtual_tensor({inputs.begin()->layout.sizes, type}));
  }

  /// The library's first choice among those that need no more workspace than this, and have none of
  /// these notes.
  DnnPlan plan(const DnnHandle& handle, std::size_t most_workspace_bytes,
               std::span<const NumericalNote> unwanted = {}) &&;

 private:
  enum class Storage : std::uint8_t { Device, Host, None };
  DnnTensor tensor(std::int64_t id, const DnnLayout& layout, Storage storage);
  DnnDescriptor tensor(std::int64_t id, cudnnDataType_t type, std::span<const std::int64_t> sizes,
                       std::span<const std::int64_t> strides, Storage storage);
  DnnTensor pointwise(Pointwise op, std::span<const DnnTensor> inputs,
                      std::optional<std::int64_t> axis, const DnnTensor& out);

  std::vector<DnnDescriptor> parts_;
  std::vector<cudnnBackendDescriptor_t> operations_;
  std::vector<std::int64_t> slots_;
};

}  // namespace ferrule::detail::cuda
