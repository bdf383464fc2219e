// What `gather_mm` and the derivatives need of the quantized matmul.
#pragma once

#include <span>

#include "base/quantized_matmul_shape.h"
#include "ferrule/ops/quantized.h"

namespace ferrule::detail {

/// From the codes, and the scales and biases if the format has them. Throws if they do not fit it.
Array unpacked_weights(std::span<const Array> parts, QuantizedFormat format, Dtype dtype);

/// x @ w.T, or x @ w across the groups, for the matrices that the indices pick, or else for the
/// leading axes broadcast together. The operands have two axes or more, and fit.
Array quantized_matmul(std::string_view op, const Array& x, std::vector<Array> parts,
                       QuantizedFormat format, const MatrixIndices& indices,
                       Contraction contraction);

}  // namespace ferrule::detail
