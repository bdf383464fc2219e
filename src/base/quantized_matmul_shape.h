// The sizes of a matmul whose weights are quantized, or gathered from a stack, or both.
#pragma once

#include <cstdint>

#include "ferrule/dtype.h"

namespace ferrule::detail {

/// In the order of QuantizationMode. Plain elements have the matmul's dtype.
enum class Coding : std::uint8_t { Affine, Mxfp4, Mxfp8, Nvfp4, Plain };

struct QuantizedFormat {
  Coding coding = Coding::Plain;
  int bits = 0;
  int group_size = 0;

  [[nodiscard]] bool has_scales() const { return coding != Coding::Plain; }
  [[nodiscard]] bool has_biases() const { return coding == Coding::Affine; }
  /// How many arrays hold the weights.
  [[nodiscard]] int parts() const { return 1 + has_scales() + has_biases(); }
};

/// For each pair, an m by k matrix times the transpose of an n by k one.
struct QuantizedMatmulShape {
  Dtype dtype = Dtype::Float32;
  QuantizedFormat format;
  bool has_indices = false;  ///< Without them there is one of everything.
  std::int64_t pairs = 1;
  std::int64_t lefts = 1;
  std::int64_t rights = 1;
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  /// The weights are then k by n, and are not transposed. So the sums go across their groups.
  bool across_groups = false;

  // Of a matrix of the weights, as it is stored.
  [[nodiscard]] std::int64_t rows() const { return across_groups ? k : n; }
  [[nodiscard]] std::int64_t row_length() const { return across_groups ? n : k; }
  [[nodiscard]] std::int64_t row_bytes() const {
    return format.has_scales() ? row_length() * format.bits / 8
                               : row_length() * static_cast<std::int64_t>(size_of(dtype));
  }
  [[nodiscard]] std::int64_t groups() const {
    return format.has_scales() ? row_length() / format.group_size : 0;
  }
};

}  // namespace ferrule::detail
