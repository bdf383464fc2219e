#include "plan/loops/rows_last.h"

#include <algorithm>

#include "ferrule/ops.h"
#include "ops/checks.h"
#include "ops/control/bodies.h"
#include "ops/remaking.h"
#include "plan/loops/turns.h"
#include "runtime/device_scope.h"

namespace ferrule::detail {
namespace {

using Instruction = TracedGraph::Instruction;

Shape with_last(Shape shape, std::int64_t size) {
  shape.push_back(size);
  return shape;
}

/// Each operand has one more axis, of the rows or of size 1.
Array matmul_along_rows(const Array& a, const Array& b, const Shape& shape) {
  const auto plain = [](const Array& x) { return squeeze(x, -1); };
  if (b.shape(-1) == 1 && a.shape(-1) != 1)
    return matmul(expand_dims(matrix_transpose(plain(b)), -3), a);
  if (a.shape(-1) == 1) return reshape(matmul(plain(a), flatten(b, -2, -1)), shape);
  const Dtype working = working_dtype(a.dtype());
  const Array terms = astype(expand_dims(a, -2), working) * astype(expand_dims(b, -4), working);
  return astype(sum(terms, -3), a.dtype());
}

/// An op of one row, for values with a last axis of `count`.
Array apply_along_rows(Op op, std::span<const Array> operands, std::int64_t count) {
  const auto last = static_cast<int>(op.shape.size());
  if (op.kind == Kind::Iota) return expand_dims(apply_one(op, operands), last);
  op.shape.push_back(count);
  switch (op.kind) {
    case Kind::Matmul: return matmul_along_rows(operands[0], operands[1], op.shape);
    case Kind::Transpose: op.as<TransposeAttributes>().order.push_back(last); break;
    case Kind::Slice:
    case Kind::SliceUpdate: op.as<SliceAttributes>().axes.push_back({0, 1}); break;
    case Kind::Gather:
      op.as<GatherAttributes>().walked_axes.push_back(operands[0].ndim() - 1);
      break;
    case Kind::Scatter:
      op.as<ScatterAttributes>().walked_axes.push_back(operands[0].ndim() - 1);
      break;
    default: break;
  }
  return apply_one(op, operands);
}

/// Its rows of stacked results are laid out as before.
TracedGraph body_with_rows_last(const Loop& loop, const RowAxis& axis, std::int64_t rows) {
  const DeviceScope scope(loop.subgraph.device);
  const TracedGraph row = with_rows(loop.body, axis, 1);
  const auto count_of = [&](std::size_t id) {
    return axis.of_value[id] != RowAxis::none ? rows : 1;
  };
  const Trace trace;
  Arrays inputs;
  for (const auto& [shape, dtype] : row.inputs)
    inputs.push_back(trace.placeholder({with_last(shape, count_of(inputs.size())), dtype}));
  const auto along_rows = [&](const Instruction& instruction, const Operands& operands) {
    return Arrays{apply_along_rows(instruction.op, operands, count_of(instruction.result))};
  };
  Arrays outputs = outputs_among(row, values_of(row, inputs, along_rows));
  for (std::size_t i = loop.subgraph.state_count; i < outputs.size(); ++i) {
    const int own = axis.of_value[row.outputs[i]];
    outputs[i] = squeeze(own != RowAxis::none ? swapaxes(outputs[i], own, -1) : outputs[i], -1);
  }
  return closed_graph(trace, inputs, outputs, Coverage::AllMade);
}

}  // namespace

bool suits_rows_last(const Loop& loop, const RowAxis& axis, std::int64_t rows) {
  // Measured on Zen 5.
  constexpr std::int64_t fewest_rows = 32;
  constexpr std::int64_t longest_short_row = 24;
  constexpr std::int64_t longest_row = 512;

  const std::vector<ArraySpec> specs = specs_of(loop.body);
  bool has_short_rows = false;
  for (const auto& [op, inputs, result, result_count] : loop.body.code) {
    if (op.kind == Kind::Alias || op.kind == Kind::ArgSort || op.kind == Kind::Sort ||
        op.kind == Kind::Composite || op.kind == Kind::Custom || op.shape.size() + 2 > max_rank)
      return false;
    if (axis.of_value[result] == RowAxis::none) continue;
    if (element_count(op.shape) / axis.size > longest_row) return false;
    for (const ValueId id : inputs) {
      // Maps of whole arrays see no rows.
      const std::int64_t size = element_count(specs[id].shape);
      const std::int64_t length = std::max(size, element_count(op.shape)) / axis.size;
      has_short_rows |= size != 1 && specs[id].shape != op.shape && length > 1 &&
                        std::min(size / axis.size, length) <= longest_short_row &&
                        axis.of_value[id] != RowAxis::none && length <= 2 * longest_short_row;
    }
  }
  const auto is_empty = [](const ArraySpec& spec) { return element_count(spec.shape) == 0; };
  return rows >= fewest_rows && has_short_rows && std::ranges::none_of(specs, is_empty);
}

void encode_with_rows_last(RoutineEncoder& encoder, const Loop& loop, const Frame& frame,
                           const RowAxis& axis, std::int64_t rows) {
  const Loop turned(loop.subgraph, body_with_rows_last(loop, axis, rows));
  Frame inner = frame;
  for (std::size_t i = 0; i < frame.input_count; ++i) {
    const int own = axis.of_value[i];
    const int first = loop.is_stacked(i) ? 1 : 0;
    inner.strides[i].push_back(own != RowAxis::none ? frame.strides[i][first + own] : 0);
    if (own != RowAxis::none && !loop.is_stacked(i)) make_dense(encoder, turned, i, inner);
  }
  const std::size_t state_count = loop.subgraph.state_count;
  for (std::size_t i = 0; i < state_count; ++i)
    inner.places[frame.input_count + i] = encoder.reserve(turned.state_bytes(i));
  encode_planned_turns(encoder, turned, inner);
  for (std::size_t i = 0; i < state_count; ++i) {
    ArraySpec spec = turned.outputs[i];
    Strides strides = contiguous_strides(spec.shape);
    if (const int own = axis.of_value[i]; own != RowAxis::none) {
      std::swap(spec.shape[own], spec.shape.back());
      std::swap(strides[own], strides.back());
    }
    encode_dense_copy(encoder, spec, inner.results()[i], strides, frame.results()[i]);
  }
}

}  // namespace ferrule::detail
