#include "ops/remaking.h"

#include "ferrule/error.h"
#include "ferrule/ops/shapes.h"
#include "graph/formula.h"
#include "graph/subgraph.h"
#include "ops/checks.h"
#include "ops/composites.h"
#include "runtime/device_scope.h"

namespace ferrule::detail {
namespace {

Array apply_alias(const Op& op, const Array& a) {
  if (op.dtype != a.dtype()) return view(a, op.dtype, op.device);
  const auto& [strides, offset_bytes] = op.as<AliasAttributes>();
  return make_alias(make_contiguous(a, op.device), op.dtype, op.shape, strides, offset_bytes);
}

Array apply_scatter(const Op& op, std::span<const Array> inputs) {
  const ScatterOp code = op.as<ScatterAttributes>().op;
  Indexing indexing = indexing_of(op, inputs);
  indexing.is_distinct = code == ScatterOp::OverwriteDistinct;
  return make_scatter(
      inputs[0], inputs[1], indexing, op.device,
      code < ScatterOp::Overwrite ? std::optional(static_cast<ReduceOp>(code)) : std::nullopt);
}

/// An op of an element-wise graph, at the sizes of its inputs.
Array apply_resized(Op op, std::span<const Array> inputs) {
  op.shape = {};
  for (const Array& input : inputs) op.shape = common_shape("compile", op.shape, input.shape());
  return apply_one(op, inputs);
}

}  // namespace

Array apply_one(const Op& op, std::span<const Array> in) {
  const DeviceId device = op.device;
  switch (op.kind) {
    case Kind::Constant:
      return make_constant(Scalar::load(&op.as<ConstantAttributes>().bits, op.dtype), op.shape,
                           device);
    case Kind::Iota: return make_iota(op.shape[0], op.dtype, device);
    case Kind::Map: return make_map(op.as<MapAttributes>().op, op.dtype, op.shape, in, device);
    case Kind::Reduce:
      return make_reduce(op.as<ReduceAttributes>().op, in[0], reduced_axes(op), device);
    case Kind::ArgReduce: {
      const auto& reduce = op.as<ArgReduceAttributes>();
      return make_arg_reduce(reduce.op, in[0], reduce.axis, device);
    }
    case Kind::Scan: {
      const auto& scan = op.as<ScanAttributes>();
      return make_scan(scan.op, in[0], scan.axis, scan.reverse, scan.inclusive, device);
    }
    case Kind::ArgSort: return make_arg_sort(in[0], device);
    case Kind::Sort: return make_sort(in[0], device);
    case Kind::Reshape: return make_reshape(in[0], op.shape, device);
    case Kind::Mark: return make_mark(in[0], op.as<MarkAttributes>().mark);
    case Kind::Replaced: return in[0];
    case Kind::Transpose: return make_transpose(in[0], op.as<TransposeAttributes>().order);
    case Kind::Broadcast: return make_broadcast(in[0], op.shape);
    case Kind::Slice: return make_slice(in[0], window_of(op, op.shape));
    case Kind::Alias: return apply_alias(op, in[0]);
    case Kind::SliceUpdate:
      return make_slice_update(in[0], in[1], window_of(op, in[1].shape()), device);
    case Kind::Concatenate:
      return make_concatenate(in, op.as<ConcatenateAttributes>().axis, device);
    case Kind::Gather: return make_gather(in[0], indexing_of(op, in), device);
    case Kind::Scatter: return apply_scatter(op, in);
    case Kind::Matmul: return make_matmul(in[0], in[1], op.dtype, op.shape, device);
    case Kind::Composite: {
      const DeviceScope scope(device);
      return std::visit([&](const auto& parameters) { return composite_of(in, parameters); },
                        op.as<CompositeAttributes>().parameters);
    }
    case Kind::Formula:
      return make_formula(op.as<FormulaAttributes>(), in, op.dtype, op.shape, device);
    case Kind::Input:
    case Kind::Custom:
    case Kind::Result:
    case Kind::Output:
    case Kind::Placeholder:
    case Kind::Capture:
    case Kind::CallResult:
    case Kind::Call: break;
  }
  throw Error("a traced graph has an op that gives no single array.");
}

Arrays apply_several(const Op& op, std::span<const Array> inputs) {
  if (op.kind == Kind::Call) {
    const auto& call = op.as<CallAttributes>();
    const auto results = inputs.begin() + static_cast<std::ptrdiff_t>(call.argument_count);
    return with_rules(Arrays(inputs.begin(), results), Arrays(results, inputs.end()), call.rules);
  }
  const auto& custom = op.as<CustomAttributes>();
  if (custom.subgraph) return make_subgraph_op(custom.subgraph, inputs);
  std::vector<ArraySpec> outputs;
  outputs.reserve(custom.results.size());
  for (const Array& result : custom.results) outputs.push_back({result.shape(), result.dtype()});
  return custom.may_fail ? make_fallible_op(custom.name, inputs, outputs, custom.record, op.device)
                         : custom_op(custom.name, inputs, outputs, custom.record, op.device);
}

Arrays run(const TracedGraph& graph, const Arrays& inputs, const Arrays& captured, bool resizes) {
  Arrays values;
  values.reserve(graph.value_count);
  values.assign(inputs.begin(), inputs.end());
  for (const TracedGraph::Instruction& instruction : graph.code) {
    const Op& op = instruction.op;
    const Operands operands = operands_of(instruction, values);
    if (op.kind == Kind::Capture) {
      values.push_back(captured[op.as<CaptureAttributes>().index]);
    } else if (op.has_several_results()) {
      for (Array& result : apply_several(op, operands)) values.push_back(std::move(result));
    } else {
      values.push_back(resizes ? apply_resized(op, operands) : apply_one(op, operands));
    }
  }
  Arrays outputs;
  outputs.reserve(graph.outputs.size());
  for (const ValueId id : graph.outputs) outputs.push_back(values[id]);
  return outputs;
}

}  // namespace ferrule::detail
