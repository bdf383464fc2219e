#include "plan/execute/matmul_binding.h"

#include <algorithm>

#include "graph/nodes.h"
#include "kernels/kernel_set.h"
#include "kernels/launches/matmul.h"
#include "plan/execute/fused_binding.h"

namespace ferrule::detail {
namespace {

MatrixOperand matrix_operand(const Binding& binding, EntryId entry, std::size_t rank) {
  const Node& node = binding.tape.node(entry);
  const MatrixStrides strides = *matrix_strides(node.shape, node.layout.strides);
  MatrixOperand operand{binding.locate(entry), strides.row, strides.column,
                        broadcast_strides(node.shape, node.layout.strides, rank)};
  operand.batch_strides.resize(rank - 2);
  return operand;
}

/// Matmuls that share b, and whose rows of a follow on from one another, are one taller matmul.
bool merge_last_batch_axis(MatmulLaunch& launch) {
  MatrixOperand& a = launch.a;
  const std::int64_t count = launch.batch.back();
  const std::int64_t step = a.batch_strides.back();
  if (count != 1) {
    if (launch.b.batch_strides.back() != 0 || a.column_stride != 1) return false;
    if (launch.m == 1 && step >= launch.k) a.row_stride = step;
    if (step != launch.m * a.row_stride) return false;
  }
  launch.m *= count;
  launch.batch.pop_back();
  a.batch_strides.pop_back();
  launch.b.batch_strides.pop_back();
  return true;
}

MatmulLaunch matmul_launch(const Binding& binding, EntryId id) {
  const Node& node = binding.tape.node(id);
  const std::span<const EntryId> inputs = binding.tape.inputs(id);
  const std::size_t rank = node.shape.size();
  const Dtype dtype = binding.tape.node(inputs[0]).dtype;
  MatmulLaunch launch{dtype,
                      {node.shape.begin(), node.shape.end() - 2},
                      node.shape[rank - 2],
                      node.shape[rank - 1],
                      binding.tape.node(inputs[0]).shape.back(),
                      matrix_operand(binding, inputs[0], rank),
                      matrix_operand(binding, inputs[1], rank),
                      binding.locate(id),
                      node.dtype != dtype};
  Strides* const strides[] = {&launch.a.batch_strides, &launch.b.batch_strides};
  merge_axes(launch.batch, strides, launch.batch.size());
  while (!launch.batch.empty() && merge_last_batch_axis(launch)) {
  }
  return launch;
}

}  // namespace

void encode_matmul(const Binding& binding, EntryId id) {
  binding.kernels.matmul(binding.encoder, matmul_launch(binding, id));
}

bool encode_with_epilogue(const Binding& binding, EntryId matmul, const FusedStep& fused) {
  const auto is_matmul = [&](const ProgramOperand& access) {
    return access.opcode == Opcode::Load && binding.plan.value_of[access.entry] == matmul;
  };
  const auto found = std::find_if(fused.operands.begin(), fused.operands.end(), is_matmul);
  const Node& node = binding.tape.node(matmul);
  if (std::any_of(found + 1, fused.operands.end(), is_matmul) ||
      binding.tape.node(found->entry).dtype != node.dtype ||
      binding.tape.node(fused.domain).size != node.size)
    return false;
  const auto slot = static_cast<int>(found - fused.operands.begin());
  const BoundLaunch launch(binding, fused);
  return is_contiguous(launch.shape, launch.operands[slot].strides) &&
         binding.kernels.matmul_with_epilogue(binding.encoder, matmul_launch(binding, matmul),
                                              {*fused.kernel, launch, slot});
}

}  // namespace ferrule::detail
