// The instructions of one fused kernel. A program has dtypes but no sizes, strides or values.
//
// Note [Domains and levels]
// A program runs over a domain of kept axes followed by reduced axes. A *row* is one index of the
// kept axes. An Element value exists at every point of the domain; a Row value exists once a row.
// An Element instruction may use Row values, and a Row instruction uses Element values only through
// Reduce. A program with no reduced axes has only Element instructions.
//
// A program has several *passes* when an Element instruction depends on a Reduce (a softmax has
// three). The planner makes such programs only where `KernelSet::takes_whole_rows` says so. A
// program of one pass may have rows of any length and any strides.
//
// An output may share its memory with an input that has the same strides, so a kernel stores an
// element only after its last load of that element, in whichever pass that is.
//
// Note [Online reductions]
// Two sums need not wait for the Row value c that they subtract. The sum of exp(x - c) is
// s * exp(m - c), where m is the running maximum of x and s the running sum of exp(x - m). The sum
// of (x - c)^2 is q + n * (m - c)^2, where m is the mean of x and q the sum of (x - m)^2, and parts
// of a row merge by Chan's formula. So c is needed only when the row is finished, and a logsumexp
// or a variance takes one pass. Infinities and NaN give what the sum as written does, for a c that
// is the row's maximum or mean, or a finite stand-in for it.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "base/indexing.h"
#include "base/map_ops.h"
#include "ferrule/dtype.h"

namespace ferrule::detail {

/// Operands are the instructions that `is_operand` names. With these limits a kernel's arguments
/// fit, where a Gather or a Scatter counts as two operands.
inline constexpr int max_program_operands = 24;
inline constexpr int max_program_instructions = 160;
/// Of one Gather or Scatter.
inline constexpr int max_program_indices = 3;

enum class Level : std::uint8_t { Element, Row };

enum class Opcode : std::uint8_t {
  Load,    ///< Reads operand `slot`.
  Index,   ///< The element offset that a Load of operand `slot` would read. int32 or int64.
  Scalar,  ///< Scalar `slot` of the launch. It has level Element, yet any instruction may use it.
  Map,     ///< `map_op` of `args`.
  Reduce,  ///< `reduce_op` of the Element value `args[0]` over the row. Level Row.
  Store,  ///< Writes `args[0]`, which has this dtype and level (or is a Scalar), to operand `slot`.
  /// A Load whose place is also moved by the indices in `args`: see `FusedOperand::indexed_axes`.
  /// They are int32, uint32 or int64, and are taken as a Map takes its arguments.
  Gather,
  /// Combines `args[0]` by `scatter_op` with an element of operand `slot`, which the other `args`
  /// choose as for a Gather. One that combines has a dtype of 4 or 8 bytes, and on a GPU floats
  /// meet in no fixed order. A program has at most one, and then has no rows.
  Scatter,
  /// `arg_reduce_op` of the Element value `args[0]` over the row, which is one axis. Level Row, and
  /// uint32.
  ArgReduce,
  /// The sum over the row of exp(args[0] - args[1]), for an Element and a Row value of float32 or
  /// float64. Level Row. See Note [Online reductions].
  SumOfExponentials,
  SumOfSquares,  ///< The same for the square of args[0] - args[1].
};

constexpr bool is_operand(Opcode opcode) {
  return opcode == Opcode::Load || opcode == Opcode::Index || opcode == Opcode::Store ||
         opcode == Opcode::Gather || opcode == Opcode::Scatter;
}
constexpr bool is_online(Opcode opcode) { return opcode >= Opcode::SumOfExponentials; }
constexpr bool is_reduction(Opcode opcode) {
  return opcode == Opcode::Reduce || opcode >= Opcode::ArgReduce;
}

using InstructionId = std::int16_t;

/// Earlier instructions; -1 where unused.
struct Arguments : std::array<InstructionId, 1 + max_program_indices> {
  // NOLINTNEXTLINE(google-explicit-constructor)
  constexpr Arguments(InstructionId a = -1, InstructionId b = -1, InstructionId c = -1,
                      InstructionId d = -1)
      : array{a, b, c, d} {}
};

struct Instruction {
  Opcode opcode = Opcode::Load;
  Dtype dtype = Dtype::Float32;  ///< Of the result.
  Level level = Level::Element;
  MapOp map_op = MapOp::Cast;
  ReduceOp reduce_op = ReduceOp::Sum;
  ArgReduceOp arg_reduce_op = ArgReduceOp::ArgMax;
  ScatterOp scatter_op = ScatterOp::Sum;
  OutOfBounds out_of_bounds = OutOfBounds::Ignore;
  std::int16_t slot = -1;
  Arguments args = {};
};

struct Program {
  /// Every value is used, and every slot belongs to exactly one instruction.
  std::vector<Instruction> code;
  int operand_count = 0;
  int scalar_count = 0;

  /// Whether it has any Row instruction, and so is launched with reduced axes.
  [[nodiscard]] bool has_rows() const;
  /// For each instruction, the most reductions on a path to it, itself included, but for an online
  /// one on a path through its Row value. An Element instruction can run in that pass (counted from
  /// 0) or later; a Row one after that many passes, in the program's order.
  [[nodiscard]] std::vector<int> depths() const;
  /// Equal exactly for equal programs. Letters and digits only.
  [[nodiscard]] std::string signature() const;
  /// A short identifier for profiles, such as "max_subtract_exp_sum_divide_float32".
  [[nodiscard]] std::string name() const;
};

/// With every sum online that can be, and the same slots. See Note [Online reductions].
Program with_online_reductions(const Program& program);

}  // namespace ferrule::detail
