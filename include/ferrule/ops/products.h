// Matrix products. But for `outer` and `einsum`, the operands must promote to a floating or complex
// dtype.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ferrule/ops/arguments.h"

namespace ferrule {

/// Multiplies the last two axes and broadcasts the others. A vector is a row on the left and a
/// column on the right, and the result lacks that axis.
Array matmul(const Array& a, const Array& b, StreamOrDevice where = {});
/// alpha * matmul(a, b) + beta * c, where `c` broadcasts to the product's shape.
Array addmm(const Array& c, const Array& a, const Array& b, double alpha = 1, double beta = 1,
            StreamOrDevice where = {});
/// Every element of `a` times every element of `b`, as a matrix.
Array outer(const Array& a, const Array& b, StreamOrDevice where = {});
/// Sums products over the last axis of both.
Array inner(const Array& a, const Array& b, StreamOrDevice where = {});
/// Sums products over pairs of axes. The other axes of `a` come before those of `b`.
Array tensordot(const Array& a, const Array& b, const Axes& a_axes, const Axes& b_axes,
                StreamOrDevice where = {});
/// Pairs the last `count` axes of `a` with the first `count` of `b`.
Array tensordot(const Array& a, const Array& b, int count = 2, StreamOrDevice where = {});

/// Each mask has an element for every square block of its matrix, which it keeps, zeroes or scales.
struct BlockMasks {
  std::optional<Array> out = {};
  std::optional<Array> a = {};
  std::optional<Array> b = {};
};
/// The blocks have a side of 32 or 64.
Array block_masked_mm(const Array& a, const Array& b, std::int64_t block_size = 64,
                      const BlockMasks& masks = {}, StreamOrDevice where = {});
/// The products of the matrices that the indices pick from the flattened leading axes. The indices
/// broadcast, and by default pick each matrix in its place.
Array gather_mm(const Array& a, const Array& b, const std::optional<Array>& a_indices = {},
                const std::optional<Array>& b_indices = {}, StreamOrDevice where = {});
/// For each pair (start, stop) on the last axis of `segments`, a[:, start:stop] @ b[start:stop].
Array segmented_mm(const Array& a, const Array& b, const Array& segments,
                   StreamOrDevice where = {});
/// The last axis times a Hadamard matrix, scaled by default to be orthogonal. Its length is a power
/// of two times 1, 12, 20 or 28.
Array hadamard_transform(const Array& a, std::optional<double> scale = {},
                         StreamOrDevice where = {});

/// Sums of products in Einstein's notation, as NumPy reads it: "bij,bjk->bik", "ii", "...i,...i".
Array einsum(const std::string& subscripts, const std::vector<Array>& operands,
             StreamOrDevice where = {});

struct EinsumPath {
  /// Each step takes two terms out of the list, and puts their product at its end.
  std::vector<std::pair<int, int>> pairs;
  double multiplications = 0;
  double naive_multiplications = 0;  ///< For one loop over all the letters.
};
/// The order that `einsum` takes.
EinsumPath einsum_path(const std::string& subscripts, const std::vector<Array>& operands);

}  // namespace ferrule
