// Writes the code of an epilogue or a prologue, and lays out its arguments. See Note [Matrix
// programs].
#pragma once

#include <cstdint>
#include <string_view>

#include "kernels/gpu/codegen/definition.h"
#include "kernels/gpu/codegen/parameter_block.h"
#include "kernels/gpu/gemm/derived_programs.h"

namespace ferrule::detail {

/// A derived program's operands and scalars, over a domain.
struct BoundProgram {
  Shape shape;
  SmallVector<FusedOperand, 8> operands;
  SmallVector<std::uint64_t, 8> scalars;
};

/// The lanes of one piece of a chunk, and the most that a chunk may have.
struct ChunkWidth {
  int piece = 1;
  int most = 1;
};

class MatrixCode {
 public:
  /// The domain is as that of a `MatrixProgram`. Reductions go down the columns, or else along
  /// rows.
  MatrixCode(const DerivedProgram& derived, BoundProgram bound, ChunkWidth width,
             bool reduces_columns);

  /// Of all that its code depends on, beside the program.
  [[nodiscard]] std::uint64_t key() const;
  /// Adds the struct `type` and its arguments. The call may then use `NAME_buffers` and
  /// `NAME_parameters`.
  void define(KernelDefinition& definition, std::string_view type, std::string_view name) const;
  /// They point into this object.
  void append_arguments(SmallVector<Arg, max_arguments>& args) const;

 private:
  class Writer;
  /// As the kernels' Run, and Repeated, which is Adjacent and alike in every row.
  enum class Run : std::uint8_t { Same, Adjacent, Repeated, Strided };

  [[nodiscard]] bool is_aligned(const Instruction& operand) const;
  void add_pieces(int most_lanes);
  void fill_parameters();

  const DerivedProgram& derived_;
  BoundProgram bound_;
  int piece_;
  int lanes_;
  bool reduces_columns_;
  bool aligned_;
  int axes_;
  SmallVector<Run, max_program_operands> runs_;  ///< By slot.
  ParameterBlock parameters_;
};

}  // namespace ferrule::detail
