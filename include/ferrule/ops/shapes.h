// Ops that rearrange elements. Where strides can express the result, it shares the input's memory.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "ferrule/ops/arguments.h"

namespace ferrule {

/// One size may be -1, and is then worked out.
Array reshape(const Array& a, const Shape& shape, StreamOrDevice where = {});
/// Merges the axes from `first` to `last`, both included.
Array flatten(const Array& a, int first = 0, int last = -1, StreamOrDevice where = {});
/// Splits an axis into several, of which one may be -1.
Array unflatten(const Array& a, int axis, const Shape& sizes, StreamOrDevice where = {});
/// Drops axes of size 1: by default, all of them.
Array squeeze(const Array& a, const AxisChoice& axes = {}, StreamOrDevice where = {});
/// Adds axes of size 1, at these places of the result.
Array expand_dims(const Array& a, const Axes& axes, StreamOrDevice where = {});
Array expand_dims(const Array& a, int axis, StreamOrDevice where = {});

// These add axes of size 1. A vector of n becomes (1, n), or (1, n, 1); a matrix gets a last axis.
Array atleast_1d(const Array& a, StreamOrDevice where = {});
Array atleast_2d(const Array& a, StreamOrDevice where = {});
Array atleast_3d(const Array& a, StreamOrDevice where = {});

/// Axis i of the result is axis `order[i]` of `a`. By default the axes are reversed.
Array transpose(const Array& a, const AxisChoice& order = {}, StreamOrDevice where = {});
Array swapaxes(const Array& a, int first, int second, StreamOrDevice where = {});
Array moveaxis(const Array& a, int source, int destination, StreamOrDevice where = {});
/// Reverses the order of the elements along the axes.
Array flip(const Array& a, const AxisChoice& axes = {}, StreamOrDevice where = {});

Shape broadcast_shapes(const Shape& a, const Shape& b);
Array broadcast_to(const Array& a, const Shape& shape, StreamOrDevice where = {});
std::vector<Array> broadcast_arrays(const std::vector<Array>& arrays, StreamOrDevice where = {});
/// `a` if it is dense and row-major (or column-major, if that is allowed), and otherwise a copy.
Array contiguous(const Array& a, bool allow_column_major = false, StreamOrDevice where = {});

/// The same bytes as another dtype. If its size differs, the last axis grows or shrinks.
Array view(const Array& a, Dtype dtype, StreamOrDevice where = {});
/// The elements at `offset` plus multiples of `strides` in the flat array, which must all exist.
Array as_strided(const Array& a, const Shape& shape, const Strides& strides,
                 std::int64_t offset = 0, StreamOrDevice where = {});

/// Joins arrays along an axis that they have. With no axis they are flattened first.
Array concatenate(const std::vector<Array>& arrays, std::optional<int> axis = 0,
                  StreamOrDevice where = {});
/// Joins arrays of one shape along a new axis.
Array stack(const std::vector<Array>& arrays, int axis = 0, StreamOrDevice where = {});
/// Cuts an axis into `count` equal parts.
std::vector<Array> split(const Array& a, std::int64_t count, int axis = 0,
                         StreamOrDevice where = {});
/// Cuts an axis before each of `places`, which count as the bounds of slices do.
std::vector<Array> split_at(const Array& a, const Shape& places, int axis = 0,
                            StreamOrDevice where = {});

/// The inverse of `stack`.
std::vector<Array> unstack(const Array& a, int axis = 0, StreamOrDevice where = {});
/// Moves elements on along axes, and around their ends; by default in the flat array. The shifts
/// and the axes pair up, and a single one of either serves all of the other.
Array roll(const Array& a, const Shape& shifts, const AxisChoice& axes = {},
           StreamOrDevice where = {});

/// Repeats each element along an axis. With no axis `a` is flattened first.
Array repeat(const Array& a, std::int64_t count, std::optional<int> axis = {},
             StreamOrDevice where = {});
/// Repeats the whole array. The counts are matched to the last axes.
Array tile(const Array& a, const Shape& counts, StreamOrDevice where = {});

enum class PadMode : std::uint8_t {
  Constant,
  Edge,       ///< 1 1 | 1 2 3
  Reflect,    ///< 3 2 | 1 2 3
  Symmetric,  ///< 2 1 | 1 2 3
};

/// How many elements to add before and after an axis.
using PadWidth = std::pair<std::int64_t, std::int64_t>;

/// `widths` has an entry for each axis, or one for all. `value` is cast to the dtype of `a`.
Array pad(const Array& a, const std::vector<PadWidth>& widths, PadMode mode = PadMode::Constant,
          ArrayOrScalar value = 0, StreamOrDevice where = {});

}  // namespace ferrule
