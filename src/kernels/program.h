// The instructions of one fused kernel. A program has dtypes but no sizes, strides or values.
//
// Note [Domains and levels]
// A program runs over a domain of kept axes followed by reduced axes. A *row* is one index of the
// kept axes. An Element value exists at every point of the domain; a Row value exists once a row.
// An Element instruction may use Row values, and a Row instruction uses Element values only through
// Reduce. A program with no reduced axes has only Element instructions.
//
// A program has several *passes* when an Element instruction depends on a Reduce (a softmax has
// three). The planner makes such programs only for rows that one thread or threadgroup can take
// whole. A program of one pass may have rows of any length and any strides.
//
// An output may share its memory with an input that has the same strides, so a kernel stores an
// element only after its last load of that element, in whichever pass that is.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "base/map_ops.h"
#include "ferrule/dtype.h"

namespace ferrule::detail {

/// Operands are Load, Index and Store instructions. With these limits a kernel's arguments fit.
inline constexpr int max_program_operands = 24;
inline constexpr int max_program_instructions = 160;

enum class Level : std::uint8_t { Element, Row };

enum class Opcode : std::uint8_t {
  Load,    ///< Reads operand `slot`.
  Index,   ///< The element offset that a Load of operand `slot` would read. int32 or int64.
  Scalar,  ///< Scalar `slot` of the launch. It has level Element, yet any instruction may use it.
  Map,     ///< `map_op` of `args`.
  Reduce,  ///< `reduce_op` of the Element value `args[0]` over the row. Level Row.
  Store,  ///< Writes `args[0]`, which has this dtype and level (or is a Scalar), to operand `slot`.
};

struct Instruction {
  Opcode opcode = Opcode::Load;
  Dtype dtype = Dtype::Float32;  ///< Of the result.
  Level level = Level::Element;
  MapOp map_op = MapOp::Cast;
  ReduceOp reduce_op = ReduceOp::Sum;
  std::int16_t slot = -1;
  std::array<std::int16_t, 3> args{-1, -1, -1};  ///< Earlier instructions; -1 where unused.
};

struct Program {
  /// Every value is used, and every slot belongs to exactly one instruction.
  std::vector<Instruction> code;
  int operand_count = 0;
  int scalar_count = 0;

  /// Whether it has any Row instruction, and so is launched with reduced axes.
  [[nodiscard]] bool has_rows() const;
  /// For each instruction, the most Reduces on a path to it, itself included. An Element
  /// instruction can run in that pass (counted from 0) or later; a Row one after that many passes.
  [[nodiscard]] std::vector<int> depths() const;
  /// Equal exactly for equal programs. Letters and digits only.
  [[nodiscard]] std::string signature() const;
  /// A short identifier for profiles, such as "max_subtract_exp_sum_divide_float32".
  [[nodiscard]] std::string name() const;
};

}  // namespace ferrule::detail
