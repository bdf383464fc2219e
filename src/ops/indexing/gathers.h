// Gather and Scatter nodes from the user's index arrays.
#pragma once

#include <string_view>
#include <vector>

#include "ferrule/ops/indexing.h"
#include "graph/nodes.h"

namespace ferrule::detail {

/// The elements of a table that index arrays choose. The members mean what `Indexing`'s do.
class Selection {
 public:
  /// NumPy's rule: `indices[j]` indexes `axes[j]`, and their common shape comes after the first
  /// `place` of the table's other axes.
  Selection(std::string_view op, const Shape& table, const std::vector<Array>& indices, Axes axes,
            int place, DeviceId device);
  /// One array of the table's rank indexes `axis`, and is walked with the table along the others.
  Selection(std::string_view op, const Shape& table, const Array& indices, int axis,
            DeviceId device);

  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] Array read(const Array& table) const;
  [[nodiscard]] Array write(const Array& table, const ArrayOrScalar& value) const;
  [[nodiscard]] Array update(const Array& table, Update update, const ArrayOrScalar& value) const;

 private:
  [[nodiscard]] Array combine(const Array& table, ReduceOp op, const Array& updates) const;
  [[nodiscard]] Indexing indexing(OutOfBounds out_of_bounds) const;
  /// In `a[arange(n), b]` the rows need no index, and are then plainly independent.
  void walk_counted_axis(const Shape& table, const std::vector<Array>& indices, int last);
  void check_axes_have_elements(const Shape& table) const;

  std::string_view op_;
  DeviceId device_;
  Shape shape_;
  std::vector<Array> indices_;
  Axes indexed_axes_;
  Axes walked_axes_;
};

/// As int32, uint32 or int64. None that is out of range comes into range.
Array as_indices(std::string_view op, const Array& indices, DeviceId device);

/// Whether all the indices of a point are in range. It broadcasts to the domain.
Array are_in_range(const Shape& table, const Indexing& indexing);

/// What a Gather from `astype(table, dtype)` gives, with only the chosen elements converted.
Array gather_as(const Array& table, Dtype dtype, Indexing indexing, DeviceId device);

/// `value` in `dtype`, checked to broadcast to `shape`. As in NumPy, it may have further leading
/// axes of size 1, which are dropped.
Array update_for(std::string_view op, const ArrayOrScalar& value, Dtype dtype, const Shape& shape,
                 DeviceId device);

/// The index counted from the front.
std::int64_t checked_index(std::string_view op, std::int64_t index, const Shape& shape, int axis);

}  // namespace ferrule::detail
