#include "kernels/gpu/gemm/implicit_gemm.h"

#include <fmt/format.h>

#include <algorithm>

#include "kernels/gpu/codegen/definition.h"

namespace ferrule::detail {

bool suits_implicit_gemm(const ConvolutionShape& shape) {
  constexpr std::int64_t most = INT32_MAX / 2;
  return shape.groups == 1 && shape.elements() <= most &&
         std::ranges::all_of(shape.axes, [](const ConvolutionAxis& axis) {
           return std::max({axis.reach(), axis.padding, axis.stride, axis.dilation}) <= most;
         });
}

ImplicitGemm::ImplicitGemm(const ConvolutionLaunch& launch)
    : launch_(launch), shape_(launch.shape) {
  const auto spatial = [&](int axis) -> const ConvolutionAxis& { return shape_.axes[2 - axis]; };
  parameters_.append_walk(
      {OffsetWidth::Narrow, 1, 3}, 3, [&](int axis) { return spatial(axis).output; },
      [&](int axis, int) { return spatial(axis).stride; });
  parameters_.append_walk(
      {OffsetWidth::Narrow, 1, 4}, 4,
      [&](int axis) { return axis == 0 ? shape_.channels : spatial(axis - 1).taps; },
      [&](int axis, int) { return axis == 0 ? 1 : spatial(axis - 1).dilation; });
  for (const auto member : {&ConvolutionAxis::padding, &ConvolutionAxis::input}) {
    for (int axis = 0; axis < 3; ++axis)
      parameters_.append(static_cast<std::int32_t>(spatial(axis).*member));
  }
}

MatmulLaunch ImplicitGemm::matmul() const {
  const std::int64_t depth = shape_.depth();
  const MatrixOperand patches{launch_.input, depth, 1, {}};
  if (side() == 0) {
    const MatrixOperand weights{launch_.weights, 1, depth, {}};
    return {shape_.dtype, {},      shape_.pixels(), shape_.filters,
            depth,        patches, weights,         launch_.out};
  }
  const MatrixOperand cotangent{launch_.weights, 1, shape_.filters, {}};
  return {shape_.dtype,    {},        shape_.filters, depth,
          shape_.pixels(), cotangent, patches,        launch_.out};
}

void ImplicitGemm::describe(GemmOperand& operand) const {
  const auto element_bytes = static_cast<int>(size_of(shape_.dtype));
  const bool is_whole = shape_.channels * element_bytes % 16 == 0;
  operand.source = is_whole ? GemmOperand::Source::Whole : GemmOperand::Source::Ragged;
  operand.along_depth = side() == 0;
  operand.suits_tma = false;
  // Neighbouring lines share most of their elements, which are then in the cache.
  operand.cost = {(is_whole ? element_bytes : 16) * (1 + rank()) / 2 + 2, 4 * element_bytes};
}

int ImplicitGemm::rank() const {
  const auto is_unit = [](const ConvolutionAxis& axis) {
    return axis.input == 1 && axis.taps == 1 && axis.output == 1 && axis.padding == 0;
  };
  return !is_unit(shape_.axes[0]) ? 3 : !is_unit(shape_.axes[1]) ? 2 : 1;
}

std::string ImplicitGemm::source(const GemmOperand& operand, int lanes) const {
  return fmt::format("PatchSource<{}, {}, {}, {}>{{{}, &patches}}", kernel_type(shape_.dtype),
                     lanes, operand.source == GemmOperand::Source::Whole, rank(),
                     side() == 0 ? 'a' : 'b');
}

}  // namespace ferrule::detail
