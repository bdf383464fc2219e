// The variants that a fused program is compiled in.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/gpu/codegen/definition.h"
#include "kernels/gpu/codegen/parameter_block.h"
#include "kernels/gpu/elementwise/program_traits.h"
#include "kernels/kernel_set.h"
#include "kernels/launches/fused.h"

namespace ferrule::detail {

/// Each is a kernel of its own: see `define_fused`.
enum class FusedForm : std::uint8_t {
  Elements,
  Tiles,
  Rows,
  OddRows,  ///< See Note [Peeling].
  ShortRows,
  Columns,
  Merge,  ///< Of the parts of Columns.
  Scatter,
  PrivateScatter,
  CachedScatter,
  Prologue,  ///< Of a scan.
};

/// As the kernels' Access, and two more kinds of input.
enum class OperandAccess : std::uint8_t {
  Adjacent,
  Same,
  Strided,  ///< Or Folded, in a variant that folds.
  /// Adjacent, and alike in every line of the domain, so it stays in the cache. For ShortRows it is
  /// Strided, and alike all along a row.
  Repeated,
  Transposed,  ///< It goes through a tile.
};

struct FusedVariant {
  FusedForm form = FusedForm::Elements;
  OffsetWidth width = OffsetWidth::Narrow;
  int outer_capacity = 1;
  int inner_capacity = 4;
  std::array<OperandAccess, max_program_operands> access{};
  int folded_axes = 0;  ///< 0, 2 or 3. See Note [Folding].
  int lane_axis = 0;    ///< Of the walk that has the lanes: 0 or 1.
  /// A team keeps all of its row in registers, so the kernel has no loops. It compiles sooner.
  bool holds_rows = false;

  [[nodiscard]] std::uint64_t key() const;
  [[nodiscard]] bool has_row_lanes() const {
    return form == FusedForm::ShortRows || form == FusedForm::Columns;
  }
  [[nodiscard]] bool has_outer_walk() const {
    return form >= FusedForm::Tiles && form <= FusedForm::Merge;
  }
};

/// The instructions whose value is the same in all the lanes of a chunk.
InstructionSet uniform_values(const ProgramTraits& traits, const FusedVariant& variant);
bool has_uniform_indices(const Instruction& instruction, const InstructionSet& uniform);

/// The slot whose alignment decides the head of a row, or -1. See Note [Peeling].
int peeled_operand(const ProgramTraits& traits, const FusedVariant& variant);

/// What one thread takes on. See Note [Generated programs].
struct ThreadShare {
  int lanes = 1;
  int held = 0;
  int unroll = 1;
};
ThreadShare share_for(const ProgramTraits& traits, const FusedVariant& variant);

/// Whether each of these axes carries on where the one before it ends.
bool is_continuous(const Shape& shape, const Strides& strides, const Axes& axes);
/// Sets the variant's accesses, for lanes that lie along these axes.
void classify_operands(const ProgramTraits& traits, const FusedLaunch& launch,
                       const Axes& lane_axes, FusedVariant& variant);

/// Its arguments are those of FusedArguments, with the partial results before the last if there are
/// rows.
KernelDefinition define_fused(const ProgramTraits& traits, const FusedVariant& variant);
/// A kernel of `define_scan` that computes its input. It takes the program's arguments in place of
/// its last.
KernelDefinition define_prologue(KernelDefinition scan, const ProgramTraits& traits,
                                 const FusedVariant& variant);

}  // namespace ferrule::detail
