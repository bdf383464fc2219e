// How the operands of a launch lie in memory, as far as the choice of its tiles goes.
#pragma once

#include <algorithm>
#include <cstdlib>

#include "kernels/cpu/elementwise/schedule.h"
#include "kernels/cpu/support.h"
#include "kernels/launches/fused.h"

namespace ferrule::detail::cpu {

class OperandLayouts {
 public:
  OperandLayouts(const CompiledProgram& program, const FusedLaunch& launch)
      : program_(program),
        launch_(launch),
        shape_(launch.shape),
        rank_(static_cast<int>(shape_.size())) {}

  /// Whether the operand's elements come or go as tiles.
  [[nodiscard]] bool is_tiled(std::size_t slot) const {
    const OperandUse& use = program_.operands[slot];
    return use.level == Level::Element && !use.is_only_index &&
           (use.opcode == Opcode::Load || use.opcode == Opcode::Store);
  }

  [[nodiscard]] bool is_broadcast(std::size_t slot) const {
    const FusedOperand& operand = launch_.operands[slot];
    for (int axis = 0; axis < rank_; ++axis) {
      if (operand.strides[axis] == 0 && shape_[axis] > 1) return true;
    }
    return false;
  }

  [[nodiscard]] bool skips_elements(std::size_t slot) const {
    const FusedOperand& operand = launch_.operands[slot];
    std::uint64_t last = 0;
    for (int axis = 0; axis < rank_; ++axis)
      last += product(shape_[axis] - 1, std::abs(operand.strides[axis]));
    return last >= distinct_elements(shape_, operand.strides);
  }

  /// The kept axis that follows this one in the memory of an operand that is not broadcast.
  [[nodiscard]] int axis_around(int inner) const {
    for (std::size_t i = 0; i < launch_.operands.size(); ++i) {
      const Strides& strides = launch_.operands[i].strides;
      const bool is_large = program_.operands[i].is_table() || (is_tiled(i) && !is_broadcast(i));
      if (!is_large || strides[inner] != 1) continue;
      for (int axis = 0; axis < rank_ - launch_.reduced_rank; ++axis) {
        if (axis != inner && strides[axis] == shape_[inner]) return axis;
      }
    }
    return -1;
  }

  /// The axis along which the most operands are contiguous; the last of equals.
  [[nodiscard]] int densest_axis(int begin, int end) const {
    int best = end - 1;
    int best_score = -1;
    for (int axis = begin; axis < end && end - begin > 1; ++axis) {
      const int score = density_of(axis);
      if (score >= best_score) best = axis, best_score = score;
    }
    return best;
  }

 private:
  [[nodiscard]] int density_of(int axis) const {
    if (shape_[axis] == 1) return 0;
    // A broadcast operand is small, and stays in the cache whichever way it is read. If there are
    // no others, as in the distances between all pairs, the columns should fill their vectors.
    const bool is_long = shape_[axis] >= granule;
    int score = is_long ? 6 : 1;
    for (std::size_t i = 0; i < launch_.operands.size(); ++i) {
      const OperandUse& use = program_.operands[i];
      const std::int64_t stride = std::abs(launch_.operands[i].strides[axis]);
      if (use.level == Level::Row || use.opcode == Opcode::Index || stride == 0) continue;
      if (!use.is_table() && is_broadcast(i)) {
        score += !is_long ? 0 : stride == 1 ? 2 : -1;
      } else if (stride == 1) {
        score += use.is_table() ? 128 : use.opcode == Opcode::Store ? 96 : 64;
      }
    }
    return std::max(score, 1);
  }

  const CompiledProgram& program_;
  const FusedLaunch& launch_;
  const Shape& shape_;
  const int rank_;
};

}  // namespace ferrule::detail::cpu
