// Numbers in few bits, in MLX's layouts.
#pragma once

#include <cstdint>
#include <optional>

#include "ferrule/ops/arguments.h"

namespace ferrule {

/// The nearest E4M3 float, as uint8. It saturates at 448.
Array to_fp8(const Array& a, StreamOrDevice where = {});
Array from_fp8(const Array& codes, Dtype dtype = Dtype::BFloat16, StreamOrDevice where = {});

enum class QuantizationMode : std::uint8_t {
  Affine,  ///< scale * code + bias. 2 to 6 or 8 bits (4), in groups of 32, 64 or 128 (64).
  Mxfp4,   ///< E2M1 codes in groups of 32, with a power of two as their scale.
  Mxfp8,   ///< The same with E4M3 codes.
  Nvfp4,   ///< E2M1 codes in groups of 16, with an E4M3 scale.
};

struct Quantization {
  QuantizationMode mode = QuantizationMode::Affine;
  std::optional<int> group_size = {};
  std::optional<int> bits = {};
};

/// Groups run along the last axis.
struct QuantizedArray {
  Array codes;  ///< uint32: a little-endian stream of bits along each row.
  Array scales;
  std::optional<Array> biases = {};        ///< For Affine.
  std::optional<Array> global_scale = {};  ///< Optional for Nvfp4: the largest magnitude.
};

/// `global_scale` is for Nvfp4.
QuantizedArray quantize(const Array& w, const Quantization& quantization = {},
                        const std::optional<Array>& global_scale = {}, StreamOrDevice where = {});

/// By default in the dtype of the scales and biases, or else in bfloat16.
Array dequantize(const QuantizedArray& w, const Quantization& quantization = {},
                 std::optional<Dtype> dtype = {}, StreamOrDevice where = {});

/// Which axis of the weights a product sums over.
enum class Contraction : std::uint8_t {
  AlongGroups,   ///< x @ w.T, which reads the codes as they are.
  AcrossGroups,  ///< x @ w, which unpacks them first.
};

/// Flat indices along the leading axes of the operands, as for `gather_mm`.
struct MatrixIndices {
  std::optional<Array> left = {};
  std::optional<Array> right = {};
};

Array quantized_matmul(const Array& x, const QuantizedArray& w,
                       const Quantization& quantization = {},
                       Contraction contraction = Contraction::AlongGroups,
                       StreamOrDevice where = {});
/// Here a global scale may also have a number for each matrix.
Array gather_qmm(const Array& x, const QuantizedArray& w, const MatrixIndices& indices,
                 const Quantization& quantization = {},
                 Contraction contraction = Contraction::AlongGroups, StreamOrDevice where = {});

/// The nearest values that the format holds. Gradients pass straight through.
Array fake_quantize(const Array& x, const Quantization& quantization,
                    const std::optional<Array>& global_scale = {}, StreamOrDevice where = {});

}  // namespace ferrule
