#include "ops/reduce/selection.h"

#include "ferrule/ops.h"
#include "ops/composites.h"
#include "ops/indexing/windows.h"
#include "runtime/device_scope.h"

namespace ferrule::detail {
namespace {

Array decompose(std::span<const Array> inputs, const CompositeParameters& parameters,
                DeviceId device) {
  const DeviceScope scope(device);
  const Array& a = inputs.front();
  const SelectionShape shape = selection_shape(a, std::get<SelectionParameters>(parameters));
  if (shape.kind == SelectionKind::Partition) {
    const Array places = argsort(argsort(a));
    return argsort(astype(places >= shape.kth, Dtype::UInt8) + (places > shape.kth));
  }
  const Slice wanted{shape.first(), shape.end()};
  if (shape.kind == SelectionKind::Element) return slice_axis(argsort(a), a.ndim() - 1, wanted);
  // Equal elements lie in their order there, so a stable sort of these few is that of the row.
  const Array chosen = slice_axis(select_along_rows(a, SelectionKind::Partition, shape.kth, device),
                                  a.ndim() - 1, wanted);
  return take_along_axis(chosen, argsort(take_along_axis(a, chosen, -1)), -1);
}

}  // namespace

SelectionShape selection_shape(const Array& a, const SelectionParameters& parameters) {
  return {parameters.kind, a.dtype(), a.size() / a.shape(-1), a.shape(-1), parameters.kth};
}

Array select_along_rows(const Array& a, SelectionKind kind, std::int64_t kth, DeviceId device) {
  if (a.ndim() == 1) return squeeze(select_along_rows(expand_dims(a, 0), kind, kth, device), 0);
  const SelectionParameters parameters{kind, kth};
  Shape shape = a.shape();
  shape.back() = selection_shape(a, parameters).count();
  const Array input = make_contiguous(a, device);
  return make_composite(parameters, decompose, {&input, 1}, shape, device, Dtype::UInt32);
}

Array composite_of(std::span<const Array> inputs, const SelectionParameters& parameters) {
  return select_along_rows(inputs[0], parameters.kind, parameters.kth, default_device());
}

}  // namespace ferrule::detail
