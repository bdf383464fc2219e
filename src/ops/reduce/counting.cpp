#include "ferrule/ops/counting.h"

#include <algorithm>
#include <tuple>

#include "ferrule/ops.h"
#include "ops/checks.h"
#include "ops/indexing/gathers.h"
#include "ops/indexing/windows.h"
#include "runtime/device_scope.h"
#include "runtime/device_traits.h"

namespace ferrule {

using namespace detail;

namespace {

/// The true elements of a vector.
class Marks {
 public:
  explicit Marks(const Array& mask)
      : mask_(mask), totals_(cumsum(astype(mask, index_dtype(mask.size())))) {}

  /// Evaluates it.
  [[nodiscard]] std::int64_t count() const {
    return mask_.size() == 0 ? 0 : take(totals_, -1).item<std::int64_t>();
  }
  /// For each element, the number of the last mark up to it.
  [[nodiscard]] Array numbers() const { return totals_ - 1; }
  /// Where the first `count` are; the vector's length for those that it lacks.
  [[nodiscard]] Array places(std::int64_t count) const {
    const Dtype dtype = totals_.dtype();
    Array missing = full({count}, mask_.size(), dtype);
    if (count == 0) return missing;
    const Array slots = where(mask_, numbers(), count);
    return make_scatter(missing, arange(mask_.size(), dtype),
                        {mask_.shape(), {&slots, 1}, {0}, {-1}, true}, default_device());
  }

 private:
  Array mask_;
  Array totals_;
};

/// Many additions to few bins go to several copies of them, so that threads do not meet. On the CPU
/// a copy takes a range of the elements, and on a GPU neighbouring elements go to different ones.
Array add_to_bins(const Array& bins, const Array& added, std::int64_t length) {
  const std::int64_t copies =
      std::min<std::int64_t>(bins.size() / std::max<std::int64_t>(16 * length, 16384), 32);
  if (copies < 2) return update_items(zeros({length}, added.dtype()), {bins}, Update::Add, added);
  const int axis = traits_of(default_device()).is_simt ? 0 : 1;
  const std::int64_t cut = bins.size() / copies * copies;
  const auto oriented = [&](std::int64_t size) {
    return axis == 1 ? Shape{copies, size} : Shape{size, copies};
  };
  const auto head = [&](const Array& a) {
    return a.ndim() == 0 ? a : reshape(slice_axis(a, 0, {0, cut}), oriented(-1));
  };
  const auto tail = [&](const Array& a) { return a.ndim() == 0 ? a : slice_axis(a, 0, {cut}); };
  const Array partial =
      Selection("bincount", oriented(length), head(bins), axis, default_device())
          .update(zeros(oriented(length), added.dtype()), Update::Add, head(added));
  return update_items(sum(partial, 1 - axis), {tail(bins)}, Update::Add, tail(added));
}

}  // namespace

std::vector<Array> nonzero(const Array& a, StreamOrDevice where) {
  const DeviceScope scope(where);
  if (a.ndim() == 0) refuse("nonzero", "the array has no axes. Use atleast_1d.");
  const Marks marks(flatten(astype(a, Dtype::Bool)));
  std::vector<Array> indices(a.ndim(), marks.places(marks.count()));
  for (int axis = a.ndim() - 1; axis > 0; --axis)
    std::tie(indices.front(), indices[axis]) = divmod(indices.front(), a.shape(axis));
  return indices;
}

Unique unique(const Array& a, std::optional<std::int64_t> size, std::optional<ArrayOrScalar> fill,
              StreamOrDevice stream) {
  constexpr std::string_view op = "unique";
  const DeviceScope scope(stream);
  if (size && *size < 0) refuse(op, "the size must not be negative, but is {}.", *size);
  if (fill && element_count(shape_of(*fill)) != 1)
    refuse(op, "the fill value must be one element, but has shape {}.", shape_of(*fill));
  const Array filler = reshape(operand_as(fill.value_or(0), a.dtype(), stream.device()), {});
  if (a.size() == 0) {
    const Shape shape{size.value_or(0)};
    if (shape[0] != 0 && !fill) refuse(op, "an empty array needs a fill value for that size.");
    return {full(shape, filler), zeros(shape, Dtype::UInt32), zeros_like(a, Dtype::UInt32),
            zeros(shape, Dtype::Int32)};
  }
  const Array order = argsort(a, std::nullopt);
  const Array sorted = take(a, order);
  const Marks runs(concatenate(
      {ones({1}, Dtype::Bool), slice_axis(sorted, 0, {1}) != slice_axis(sorted, 0, {0, -1})}));
  const std::int64_t count = size ? *size : runs.count();
  const Array bounds = runs.places(checked_sum(op, count, 1));
  const Array counts = astype(diff(bounds), Dtype::Int32);
  const Array starts = where(counts > 0, slice_axis(bounds, 0, {0, -1}), 0);
  const Array values = take(sorted, starts);
  const Array inverse = put_along_axis(
      zeros_like(order), order, clip(runs.numbers(), 0, std::max<std::int64_t>(count - 1, 0)));
  return {fill ? where(counts > 0, values, filler) : values, take(order, starts),
          reshape(inverse, a.shape()), counts};
}

Array bincount(const Array& a, const std::optional<Array>& weights, std::int64_t least_length,
               StreamOrDevice where) {
  constexpr std::string_view op = "bincount";
  const DeviceScope scope(where);
  if (a.ndim() != 1 || (is_inexact(a.dtype()) && a.size() != 0))
    refuse(op, "it needs a vector of integers, not {} of shape {}.", name_of(a.dtype()), a.shape());
  if (weights && weights->shape() != a.shape())
    refuse(op, "the weights have shape {}, and the array {}.", weights->shape(), a.shape());
  if (least_length < 0) refuse(op, "the least length, {}, is negative.", least_length);
  const Array bins = is_integer(a.dtype()) ? a : astype(a, Dtype::Int32);
  std::int64_t length = least_length;
  if (a.size() != 0) {
    const auto range =
        astype(stack({min(bins), max(bins)}), Dtype::Int64).to_vector<std::int64_t>();
    if (range[0] < 0 || range[1] < 0)
      refuse(op, "the numbers must lie from 0 to 2^63, but one is {}.",
             std::min(range[0], range[1]));
    length = std::max(length, checked_sum(op, range[1], 1));
  }
  const Array added = weights.value_or(Array(1));
  const Dtype dtype =
      is_inexact(added.dtype()) || added.itemsize() >= 4 ? added.dtype() : Dtype::Int32;
  return astype(add_to_bins(bins, astype(added, is_half(dtype) ? Dtype::Float32 : dtype), length),
                dtype);
}

}  // namespace ferrule
