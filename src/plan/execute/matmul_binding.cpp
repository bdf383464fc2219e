#include "plan/execute/matmul_binding.h"

#include <algorithm>
#include <functional>

#include "kernels/kernel_set.h"
#include "kernels/launches/masked_matmul.h"
#include "kernels/launches/quantized_matmul.h"
#include "plan/execute/fused_binding.h"
#include "plan/fusion/anchors.h"

namespace ferrule::detail {

MatmulLaunch matmul_launch(const Binding& binding, EntryId id) {
  const std::span<const EntryId> inputs = binding.tape.inputs(id);
  MatmulLaunch launch = matmul_layout(binding.tape, id);
  launch.a.data = binding.locate(inputs[0]);
  launch.b.data = binding.locate(inputs[1]);
  launch.out = binding.locate(id);
  return launch;
}

QuantizedMatmulLaunch quantized_launch(const Binding& binding, EntryId id) {
  const Node& node = binding.tape.node(id);
  const QuantizedMatmulParameters& product = *node.composite<QuantizedMatmulParameters>();
  const std::span<const EntryId> inputs = binding.tape.inputs(id);
  const auto input_if = [&](bool is_there, std::size_t index) {
    return is_there ? binding.locate(inputs[index]) : Location{};
  };
  return {quantized_matmul_shape(node.inputs, product),
          binding.locate(inputs[0]),
          binding.locate(inputs[1]),
          input_if(product.format.has_scales(), 2),
          input_if(product.format.has_biases(), 3),
          input_if(product.has_indices, inputs.size() - 2),
          input_if(product.has_indices, inputs.size() - 1),
          binding.locate(id)};
}

namespace {

/// Gives a `MatrixProgram` its sizes and operands, and holds what that points to.
class BoundPart {
 public:
  /// The matrix has that many columns.
  BoundPart(const Binding& binding, const Anchor::Part& part, std::int64_t columns,
            MatrixProgram& program)
      : launch_(binding, *part.step->fused),
        operands_(launch_.operands.begin(), launch_.operands.end()) {
    const Strides& own = launch_.operands[part.slot].strides;
    SmallVector<int, 8> order;
    for (int axis = 0; axis < std::ssize(own); ++axis) {
      if (launch_.shape[axis] != 1) order.push_back(axis);
    }
    std::ranges::sort(order, std::greater(), [&](int axis) { return own[axis]; });
    // The columns are part of the last axis, which may have been merged with rows.
    const bool splits =
        order.empty() || launch_.shape[order.back()] != columns || order.size() == 1;
    for (const int axis : order) program.shape.push_back(launch_.shape[axis]);
    if (order.empty()) program.shape.push_back(1);
    if (splits) {
      program.shape.back() /= columns;
      program.shape.push_back(columns);
    }
    for (FusedOperand& operand : operands_) {
      Strides strides;
      for (const int axis : order) strides.push_back(operand.strides[axis]);
      if (order.empty()) strides.push_back(0);
      if (splits) strides.push_back(std::exchange(strides.back(), strides.back() * columns));
      operand.strides = std::move(strides);
    }
    operands_[part.slot].data = {};
    program.operands = operands_;
    program.scalars = launch_.scalars;
  }

 private:
  BoundLaunch launch_;
  SmallVector<FusedOperand, 8> operands_;
};

}  // namespace

void encode_matmul(const Binding& binding, EntryId id) {
  binding.kernels.matmul(binding.encoder, matmul_launch(binding, id));
}

void encode_masked_matmul(const Binding& binding, EntryId id) {
  const Node& node = binding.tape.node(id);
  const std::span<const EntryId> inputs = binding.tape.inputs(id);
  const auto stack = [&](EntryId entry) {
    const Node& operand = binding.tape.node(entry);
    const auto [row, column] = *matrix_strides(operand.shape, operand.layout.strides);
    return MatrixOperand{binding.locate(entry), row, column, {operand.layout.strides[0]}};
  };
  const MatmulLaunch matmul{node.dtype,       {node.shape[0]},         node.shape[1],
                            node.shape[2],    node.inputs[0].shape(2), stack(inputs[0]),
                            stack(inputs[1]), binding.locate(id)};
  binding.kernels.masked_matmul(
      binding.encoder,
      {matmul, node.composite<MaskedMatmulParameters>()->block_size, binding.locate(inputs[2])});
}

void encode_quantized_matmul(const Binding& binding, EntryId id) {
  binding.kernels.quantized_matmul(binding.encoder, quantized_launch(binding, id));
}

void encode_anchor(const Binding& binding, const Anchor& anchor) {
  const Node& product = binding.tape.node(anchor.matmul);
  MatmulFusion fusion = anchor.outline();
  std::optional<BoundPart> epilogue;
  if (anchor.epilogue.step)
    epilogue.emplace(binding, anchor.epilogue, product.shape.back(), fusion.epilogue);
  if (product.kind == Kind::Composite) {
    QuantizedMatmulLaunch launch = quantized_launch(binding, anchor.matmul);
    if (!anchor.stores_product) launch.out = {};
    return binding.kernels.fused_quantized_matmul(binding.encoder, launch, fusion);
  }

  MatmulLaunch launch = matmul_launch(binding, anchor.matmul);
  if (!anchor.stores_product) launch.out = {};
  std::array<std::optional<BoundPart>, 2> prologues;
  for (const int side : {0, 1}) {
    if (!anchor.prologues[side].step) continue;
    MatrixOperand& operand = side == 0 ? launch.a : launch.b;
    operand.data = {};
    prologues[side].emplace(binding, anchor.prologues[side],
                            std::max(operand.row_stride, operand.column_stride),
                            fusion.prologues[side]);
  }
  binding.kernels.fused_matmul(binding.encoder, launch, fusion);
}

}  // namespace ferrule::detail
