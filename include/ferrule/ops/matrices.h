// Diagonals, grids, windows and other ops that are made of the basic ones.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ferrule/ops/arguments.h"

namespace ferrule {

/// The elements at (i, i + offset) of two axes, along a new last axis.
Array diagonal(const Array& a, std::int64_t offset = 0, int first = 0, int second = 1,
               StreamOrDevice where = {});
/// Diagonal `k` of a matrix, or the square matrix that has a vector on that diagonal.
Array diag(const Array& a, std::int64_t k = 0, StreamOrDevice where = {});
/// The sum of that diagonal, in `dtype` if there is one.
Array trace(const Array& a, std::int64_t offset = 0, int first = 0, int second = 1,
            std::optional<Dtype> dtype = {}, StreamOrDevice where = {});
/// Swaps the last two axes.
Array matrix_transpose(const Array& a, StreamOrDevice where = {});

/// The Kronecker product: a copy of `b` for each element of `a`, scaled by it.
Array kron(const Array& a, const Array& b, StreamOrDevice where = {});
/// The sum of conjugate(a) * b along an axis of their common shape.
Array vecdot(const Array& a, const Array& b, int axis = -1, StreamOrDevice where = {});

enum class GridOrder : std::uint8_t {
  Cartesian,  ///< The first array lies along the second axis, and the second along the first.
  Matrix,
};

/// Lays each flattened array along an axis of its own. Unless `sparse`, they are broadcast.
std::vector<Array> meshgrid(const std::vector<Array>& arrays, bool sparse = false,
                            GridOrder order = GridOrder::Cartesian, StreamOrDevice where = {});

// Symmetric windows for signals, in float32. They are empty for a length below 1.
Array bartlett(std::int64_t length, StreamOrDevice where = {});
Array blackman(std::int64_t length, StreamOrDevice where = {});
Array hamming(std::int64_t length, StreamOrDevice where = {});
Array hanning(std::int64_t length, StreamOrDevice where = {});

}  // namespace ferrule
