#include "ops/remaking.h"

#include "ferrule/error.h"
#include "ferrule/ops/shapes.h"
#include "graph/trace.h"
#include "ops/composites.h"
#include "runtime/device_scope.h"

namespace ferrule::detail {
namespace {

Array apply_alias(const Op& op, const Array& a) {
  if (op.dtype != a.dtype()) return view(a, op.dtype, op.device);
  return make_alias(make_contiguous(a, op.device), op.dtype, op.shape,
                    Strides(op.attributes.begin(), op.attributes.end() - 1), op.attributes.back());
}

Array apply_scatter(const Op& op, std::span<const Array> inputs) {
  const auto code = static_cast<ScatterOp>(op.code);
  Indexing indexing = op.indexing(inputs[1].shape(), inputs.subspan(2));
  indexing.is_distinct = code == ScatterOp::OverwriteDistinct;
  return make_scatter(
      inputs[0], inputs[1], indexing, op.device,
      code < ScatterOp::Overwrite ? std::optional(static_cast<ReduceOp>(code)) : std::nullopt);
}

}  // namespace

Axes Op::reduced_axes() const {
  Axes axes;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (has_axis(static_cast<AxisMask>(attributes[0]), axis))
      axes.push_back(static_cast<int>(axis));
  }
  return axes;
}

Window Op::window(const Shape& window_shape) const {
  const std::int64_t* middle = attributes.begin() + window_shape.size();
  return {Shape(attributes.begin(), middle), Shape(middle, attributes.end()), window_shape};
}

Indexing Op::indexing(const Shape& domain, std::span<const Array> indices) const {
  const std::int64_t* middle = attributes.begin() + indices.size();
  return {domain, indices, Axes(attributes.begin(), middle), Axes(middle, attributes.end())};
}

Op op_of(const Node& node) {
  if (node.decomposed) return {Kind::Reshape, 0, node.dtype, node.device, node.shape};
  return {node.kind, node.op, node.dtype, node.device, node.shape, node.attributes, node.payload};
}

Array apply_one(const Op& op, std::span<const Array> in) {
  const DeviceId device = op.device;
  const auto axis = [&] { return static_cast<int>(op.attributes[0]); };
  switch (op.kind) {
    case Kind::Constant:
      return make_constant(Scalar::load(op.attributes.data(), op.dtype), op.shape, device);
    case Kind::Iota: return make_iota(op.shape[0], op.dtype, device);
    case Kind::Map: return make_map(static_cast<MapOp>(op.code), op.dtype, op.shape, in, device);
    case Kind::Reduce:
      return make_reduce(static_cast<ReduceOp>(op.code), in[0], op.reduced_axes(), device);
    case Kind::ArgReduce:
      return make_arg_reduce(static_cast<ArgReduceOp>(op.code), in[0], axis(), device);
    case Kind::Scan:
      return make_scan(static_cast<ScanOp>(op.code), in[0], axis(), op.attributes[1] != 0,
                       op.attributes[2] != 0, device);
    case Kind::ArgSort: return make_arg_sort(in[0], device);
    case Kind::Reshape:
      return op.code != 0 ? make_mark(in[0], static_cast<Mark>(op.code))
                          : make_reshape(in[0], op.shape, device);
    case Kind::Transpose:
      return make_transpose(in[0], Axes(op.attributes.begin(), op.attributes.end()));
    case Kind::Broadcast: return make_broadcast(in[0], op.shape);
    case Kind::Slice: return make_slice(in[0], op.window(op.shape));
    case Kind::Alias: return apply_alias(op, in[0]);
    case Kind::SliceUpdate:
      return make_slice_update(in[0], in[1], op.window(in[1].shape()), device);
    case Kind::Concatenate: return make_concatenate(in, axis(), device);
    case Kind::Gather: return make_gather(in[0], op.indexing(op.shape, in.subspan(1)), device);
    case Kind::Scatter: return apply_scatter(op, in);
    case Kind::Matmul: return make_matmul(in[0], in[1], op.shape, device);
    case Kind::Composite: {
      const DeviceScope scope(device);
      return std::visit([&](const auto& parameters) { return composite_of(in, parameters); },
                        op.payload_as<CompositePayload>().parameters);
    }
    case Kind::Input:
    case Kind::Custom:
    case Kind::Result:
    case Kind::Output:
    case Kind::Placeholder:
    case Kind::Call: break;
  }
  throw Error("a recipe has an op that gives no single array.");
}

}  // namespace ferrule::detail
