// Fused programs and launches written by hand, for tests that have no planner and no GPU.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "kernels/gpu/elementwise/fused_layout.h"
#include "kernels/launches/fused.h"

namespace ferrule::detail::testing {

class ProgramBuilder {
 public:
  using Value = std::int16_t;

  Value load(Dtype dtype, Level level = Level::Element) {
    return add({.opcode = Opcode::Load, .dtype = dtype, .level = level, .slot = operand()});
  }
  Value index(Dtype dtype, Level level = Level::Element) {
    return add({.opcode = Opcode::Index, .dtype = dtype, .level = level, .slot = operand()});
  }
  Value scalar(Dtype dtype) {
    return add({.opcode = Opcode::Scalar,
                .dtype = dtype,
                .slot = static_cast<std::int16_t>(program_.scalar_count++)});
  }
  Value map(MapOp op, Dtype dtype, Value a, Value b = -1, Value c = -1) {
    Level level = Level::Row;
    for (const Value arg : {a, b, c}) {
      if (arg < 0 || program_.code[arg].opcode == Opcode::Scalar) continue;
      if (program_.code[arg].level == Level::Element) level = Level::Element;
    }
    return add(
        {.opcode = Opcode::Map, .dtype = dtype, .level = level, .map_op = op, .args = {a, b, c}});
  }
  Value reduce(ReduceOp op, Value value) {
    return add({.opcode = Opcode::Reduce,
                .dtype = program_.code[value].dtype,
                .level = Level::Row,
                .reduce_op = op,
                .args = {value}});
  }
  Value reduce(Opcode opcode, Dtype dtype, Value value, Value centre = -1) {
    return add({.opcode = opcode, .dtype = dtype, .level = Level::Row, .args = {value, centre}});
  }
  Value gather(Dtype dtype, OutOfBounds out_of_bounds, Value index) {
    return add({.opcode = Opcode::Gather,
                .dtype = dtype,
                .level = program_.code[index].level,
                .out_of_bounds = out_of_bounds,
                .slot = operand(),
                .args = {index}});
  }
  void scatter(ScatterOp op, Value value, Value index) {
    add({.opcode = Opcode::Scatter,
         .dtype = program_.code[value].dtype,
         .scatter_op = op,
         .out_of_bounds = OutOfBounds::Raise,
         .slot = operand(),
         .args = {value, index}});
  }
  void store(Value value) {
    add({.opcode = Opcode::Store,
         .dtype = program_.code[value].dtype,
         .level = program_.code[value].level,
         .slot = operand(),
         .args = {value}});
  }

  [[nodiscard]] ProgramTraits traits() const { return ProgramTraits(program_); }

 private:
  std::int16_t operand() { return static_cast<std::int16_t>(program_.operand_count++); }
  Value add(const Instruction& instruction) {
    program_.code.push_back(instruction);
    return static_cast<Value>(program_.code.size() - 1);
  }

  Program program_;
};

inline ProgramTraits sum_of_two(Dtype dtype) {
  ProgramBuilder builder;
  const auto a = builder.load(dtype);
  builder.store(builder.map(MapOp::Add, dtype, a, builder.load(dtype)));
  return builder.traits();
}

inline ProgramTraits row_sum(Dtype dtype) {
  ProgramBuilder builder;
  builder.store(builder.reduce(ReduceOp::Sum, builder.load(dtype)));
  return builder.traits();
}

inline ProgramTraits softmax(Dtype dtype) {
  ProgramBuilder builder;
  const auto x = builder.load(dtype);
  const auto shifted = builder.map(MapOp::Subtract, dtype, x, builder.reduce(ReduceOp::Max, x));
  const auto power = builder.map(MapOp::Exp, dtype, shifted);
  builder.store(builder.map(MapOp::Divide, dtype, power, builder.reduce(ReduceOp::Sum, power)));
  return builder.traits();
}

/// The variant for operands with these strides.
inline FusedVariant variant_for(const ProgramTraits& traits, const Shape& shape, int reduced_rank,
                                const std::vector<Strides>& strides) {
  std::vector<FusedOperand> operands;
  operands.reserve(strides.size());
  for (const Strides& each : strides) operands.push_back({.data = {}, .strides = each});
  return choose_layout(traits, {shape, reduced_rank, operands, {}}).variant;
}

}  // namespace ferrule::detail::testing
