// NumPy's `a[...]`, for reading and for assignment.
//
// Integers, slices and new axes make a view. Index arrays then choose from that view.
#include <algorithm>
#include <array>

#include "ferrule/ops.h"
#include "graph/file_parts.h"
#include "graph/trace.h"
#include "ops/checks.h"
#include "ops/indexing/gathers.h"
#include "ops/indexing/windows.h"

namespace ferrule {

using namespace detail;

namespace {

/// A view of a few columns would keep all of an array that need never exist. One that is updated in
/// place is there anyway.
bool is_better_copied(const Array& view, const Array& whole) {
  constexpr std::size_t fewest_bytes = std::size_t{16} << 20;
  constexpr std::int64_t least_ratio = 16;
  const Node& node = *whole.node();
  if (node.size_bytes() < fewest_bytes || view.node()->size > node.size / least_ratio) return false;
  if (node.is_evaluated()) return is_in_file(node);
  return node.kind != Kind::SliceUpdate && node.kind != Kind::Scatter &&
         node.kind != Kind::Placeholder && node.kind != Kind::Mark;
}

constexpr std::string_view op = "index";

const Array* as_mask(const Index& index) {
  const Array* array = std::get_if<Array>(&index);
  return array != nullptr && array->dtype() == Dtype::Bool ? array : nullptr;
}

/// How many axes the ellipsis, written or implied, stands for.
int spare_axes(const Shape& shape, std::span<const Index> indices) {
  int taken = 0;
  int ellipses = 0;
  for (const Index& index : indices) {
    if (std::holds_alternative<Ellipsis>(index)) {
      ++ellipses;
    } else if (const Array* mask = as_mask(index)) {
      taken += mask->ndim();
    } else if (!std::holds_alternative<NewAxis>(index)) {
      ++taken;
    }
  }
  if (ellipses > 1) refuse(op, "an index can only have a single ellipsis (...).");
  if (taken > static_cast<int>(shape.size())) {
    refuse(op, "too many indices: {} for the shape {}.", taken, shape);
  }
  return static_cast<int>(shape.size()) - taken;
}

void check_mask(const Array& mask, const Shape& shape, int axis) {
  if (mask.shape().size() + axis > shape.size() ||
      !std::equal(mask.shape().begin(), mask.shape().end(), shape.begin() + axis)) {
    refuse(op, "a mask of shape {} does not match the shape {} from axis {} on.", mask.shape(),
           shape, axis);
  }
}

Array index_array(const std::vector<std::int64_t>& values) {
  return Array::from_host(values.data(), {static_cast<std::int64_t>(values.size())}, Dtype::Int64);
}

/// In the order of `Update`.
constexpr std::array<Array (*)(ArrayOrScalar, ArrayOrScalar, StreamOrDevice), 6> update_ops{
    add, subtract, multiply, divide, maximum, minimum};

/// A subscript, resolved against a shape.
class Subscript {
 public:
  Subscript(const Shape& shape, std::span<const Index> indices, DeviceId device)
      : shape_(shape), device_(device), window_(whole_window(shape)) {
    const int spare = spare_axes(shape, indices);
    for (const Index& index : indices) {
      if (const auto* slice = std::get_if<Slice>(&index)) {
        if (slice->step == 0) refuse(op, "a slice's step must not be 0.");
        narrow(window_, axis_, *slice);
        keep_axes(1);
      } else if (std::holds_alternative<Ellipsis>(index)) {
        keep_axes(spare);
      } else if (std::holds_alternative<NewAxis>(index)) {
        add_view_axis(1, -1);
        after_gap_ = place_ >= 0;
      } else {
        choose(index);
      }
    }
    keep_axes(static_cast<int>(shape.size()) - axis_);
  }

  [[nodiscard]] Array read(const Array& a) const {
    Array view = view_of(a);
    if (arrays_.empty() && is_better_copied(view, a)) return make_contiguous(view, device_);
    return arrays_.empty() ? std::move(view) : selection().read(view);
  }

  [[nodiscard]] Array write(const Array& a, const ArrayOrScalar& value) const {
    if (arrays_.empty()) {
      const Array update = update_for(op, value, a.dtype(), view_shape_, device_);
      return make_slice_update(a, over_window(update), window_, device_);
    }
    return with_view(a, needs_count(value) ? selection().write(view_of(a), value)
                                           : write_masked(view_of(a), value));
  }

  [[nodiscard]] Array update(const Array& a, Update update, const ArrayOrScalar& value) const {
    if (!arrays_.empty()) return with_view(a, selection().update(view_of(a), update, value));
    const Array items = update_for(op, value, a.dtype(), view_shape_, device_);
    return write(a, update_ops[static_cast<std::size_t>(update)](view_of(a), items, device_));
  }

 private:
  /// The axis of a value that goes along the elements that one mask chooses; -1 if it broadcasts.
  [[nodiscard]] int counted_axis(const Shape& value) const {
    const int axis = static_cast<int>(value.size()) - static_cast<int>(view_shape_.size()) + place_;
    return axis >= 0 && value[axis] != 1 ? axis : -1;
  }

  /// A traced mask may have no value, so there the count of values goes unchecked.
  [[nodiscard]] bool needs_count(const ArrayOrScalar& value) const {
    if (arrays_.size() > 1 || arrays_[0].dtype() != Dtype::Bool) return true;
    return counted_axis(shape_of(value)) >= 0 && !is_traced(*arrays_[0].node());
  }

  [[nodiscard]] Array write_masked(const Array& view, const ArrayOrScalar& value) const {
    const Array& mask = arrays_[0];
    std::optional<Array> spread;
    if (const int axis = counted_axis(shape_of(value)); axis >= 0) {
      if (shape_of(value)[axis] == 0) return view;
      const Array places =
          cumsum(astype(mask, index_dtype(mask.size()), device_), {0, false, false}, device_);
      spread = take(*value.array(), where(mask, places, 0, device_), axis, device_);
    }
    const Array moved = moveaxis(view, array_axes_[0], place_, device_);
    Shape aligned(view_shape_.size(), 1);
    aligned[place_] = mask.size();
    const Array update = update_for(op, spread ? ArrayOrScalar(*spread) : value, view.dtype(),
                                    moved.shape(), device_);
    return moveaxis(where(with_shape(mask, aligned, device_), update, moved, device_), place_,
                    array_axes_[0], device_);
  }

  [[nodiscard]] Array with_view(const Array& a, const Array& view) const {
    Array updated = with_shape(view, window_.shape, device_);
    if (is_whole(window_, shape_)) return updated;
    return make_slice_update(a, updated, window_, device_);
  }

  void add_view_axis(std::int64_t size, int source) {
    view_shape_.push_back(size);
    view_sources_.push_back(source);
  }

  void keep_axes(int count) {
    for (; count > 0; --count, ++axis_) add_view_axis(window_.shape[axis_], axis_);
    after_gap_ = place_ >= 0;
  }

  /// An integer, a list or an array. The axes that these give stay where the first of them is,
  /// unless anything else stands between two of them: then they go to the front.
  void choose(const Index& index) {
    if (place_ < 0) place_ = static_cast<int>(view_shape_.size());
    if (after_gap_) place_ = 0;
    if (const auto* integer = std::get_if<std::int64_t>(&index)) {
      window_.starts[axis_] = checked_index(op, *integer, shape_, axis_);
      window_.shape[axis_++] = 1;
    } else if (const auto* list = std::get_if<std::vector<std::int64_t>>(&index)) {
      for (const std::int64_t item : *list) checked_index(op, item, shape_, axis_);
      add_array(index_array(*list), shape_[axis_], 1);
    } else if (const Array* mask = as_mask(index)) {
      check_mask(*mask, shape_, axis_);
      add_array(flatten(*mask, 0, -1, device_), mask->size(), mask->ndim());
    } else {
      add_array(std::get<Array>(index), shape_[axis_], 1);
    }
  }

  /// The array indexes the next `count` axes, merged into one of this size.
  void add_array(Array indices, std::int64_t size, int count) {
    arrays_.push_back(std::move(indices));
    array_axes_.push_back(static_cast<int>(view_shape_.size()));
    add_view_axis(size, axis_);
    axis_ += count;
  }

  [[nodiscard]] Array view_of(const Array& a) const {
    Array part = view_through(a, window_);
    return window_.shape == view_shape_ ? std::move(part)
                                        : make_reshape(part, view_shape_, device_);
  }

  [[nodiscard]] Selection selection() const {
    std::vector<Array> indices = arrays_;
    for (Array& index : indices) {
      if (index.dtype() == Dtype::Bool) index = nonzero(index, device_).front();
    }
    return {op, view_shape_, indices, array_axes_, place_, device_};
  }

  /// Moves the axes of an update from where they are in the view to where they are in the window.
  [[nodiscard]] Array over_window(const Array& update) const {
    if (update.ndim() == 0) return update;
    Shape shape(shape_.size(), 1);
    const int* source = view_sources_.end() - update.ndim();
    for (const std::int64_t size : update.shape()) {
      if (*source >= 0) shape[*source] = size;
      ++source;
    }
    return with_shape(update, shape, device_);
  }

  const Shape& shape_;
  DeviceId device_;
  Window window_;
  Shape view_shape_;
  Axes view_sources_;          ///< The window's axis for each of the view's; -1 for a new axis.
  std::vector<Array> arrays_;  ///< Integers, or flat masks.
  Axes array_axes_;            ///< Of the view.
  int place_ = -1;
  bool after_gap_ = false;
  int axis_ = 0;  ///< The next that an index takes.
};

/// `a[mask] = value` for one value, which needs no reshaping of `a`.
Array fill_masked(const Array& a, const Array& mask, const ArrayOrScalar& value, StreamOrDevice s) {
  check_mask(mask, a.shape(), 0);
  Shape aligned = mask.shape();
  aligned.resize(a.shape().size(), 1);
  const DeviceId device = s.device();
  return where(with_shape(mask, aligned, device), update_for(op, value, a.dtype(), {}, device), a,
               s);
}

}  // namespace

Array get_items(const Array& a, std::span<const Index> indices, StreamOrDevice where) {
  return Subscript(a.shape(), indices, where.device()).read(a);
}

Array Array::operator[](const Index& index) const { return get_items(*this, std::span(&index, 1)); }
Array Array::operator[](std::initializer_list<Index> indices) const {
  return get_items(*this, indices);
}

Array update_items(const Array& a, std::span<const Index> indices, Update update,
                   ArrayOrScalar value, StreamOrDevice where) {
  return Subscript(a.shape(), indices, where.device()).update(a, update, value);
}

Array set_items(const Array& a, std::span<const Index> indices, ArrayOrScalar value,
                StreamOrDevice where) {
  if (indices.size() == 1 && as_mask(indices[0]) != nullptr &&
      element_count(shape_of(value)) == 1) {
    return fill_masked(a, *as_mask(indices[0]), value, where);
  }
  return Subscript(a.shape(), indices, where.device()).write(a, value);
}

}  // namespace ferrule
