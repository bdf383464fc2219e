#include "graph/layout.h"

namespace ferrule::detail {

bool is_contiguous(const Shape& shape, const Strides& strides) {
  std::int64_t step = 1;
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] != 1 && strides[axis] != step) return false;
    step *= shape[axis];
  }
  return true;
}

Extent extent_of(const Shape& shape, const Layout& layout) {
  Extent extent{layout.offset, layout.offset};
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const std::int64_t span = (shape[axis] - 1) * layout.strides[axis];
    (span < 0 ? extent.first : extent.last) += span;
  }
  return extent;
}

std::optional<Strides> reshaped_strides(const Shape& shape, const Strides& strides,
                                        const Shape& new_shape) {
  // From the last axis on, new axes are cut from a run: old axes that step on from one another.
  Strides result(new_shape.size());
  std::size_t old_axis = shape.size();
  std::int64_t run_size = 1;
  std::int64_t run_stride = 1;
  for (std::size_t axis = new_shape.size(); axis-- > 0;) {
    const std::int64_t size = new_shape[axis];
    // Most reshapes only add or drop axes of size 1, and a division takes longer than the rest.
    while (size != 1 && size != run_size && (run_size < size || run_size % size != 0)) {
      --old_axis;
      if (shape[old_axis] == 1) continue;
      if (run_size == 1) run_stride = strides[old_axis];
      if (strides[old_axis] != run_stride * run_size) return std::nullopt;
      run_size *= shape[old_axis];
    }
    result[axis] = run_stride;
    run_stride *= size;
    if (size != 1) run_size = size == run_size ? 1 : run_size / size;
  }
  return result;
}

Strides broadcast_strides(const Shape& shape, const Strides& strides, std::size_t new_rank) {
  Strides result(new_rank - shape.size(), 0);
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    result.push_back(shape[axis] == 1 ? 0 : strides[axis]);
  }
  return result;
}

std::optional<MatrixStrides> matrix_strides(const Shape& shape, const Strides& strides) {
  const std::size_t last = shape.size() - 1;
  const std::int64_t rows = shape[last - 1];
  const std::int64_t columns = shape[last];
  const MatrixStrides given{strides[last - 1], strides[last]};
  if ((columns == 1 || given.column == 1) && (rows == 1 || given.row >= columns)) {
    return MatrixStrides{rows == 1 ? columns : given.row, 1};
  }
  if ((rows == 1 || given.row == 1) && (columns == 1 || given.column >= rows)) {
    return MatrixStrides{1, columns == 1 ? rows : given.column};
  }
  return std::nullopt;
}

}  // namespace ferrule::detail
