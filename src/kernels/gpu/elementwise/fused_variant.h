// What the GPU needs to know of a fused program, and the variants that it is compiled in.
//
// A variant depends on which axes are contiguous and which broadcast. It does not depend on
// alignment, or on sizes short of 2^30 elements.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "kernels/gpu/codegen/definition.h"
#include "kernels/gpu/codegen/parameter_block.h"
#include "kernels/kernel_set.h"
#include "kernels/launches/fused.h"

namespace ferrule::detail {

/// See Note [Generated programs].
struct ProgramTraits {
  explicit ProgramTraits(Program source);

  /// The Element instructions that a pass runs, in order. Unless `fresh`, it leaves out what
  /// earlier passes ran.
  [[nodiscard]] std::vector<int> steps(int pass, bool fresh) const;

  Program program;
  std::vector<int> depths;
  std::vector<Instruction> operands;  ///< By slot.
  int first_output = 0;               ///< A slot.
  bool has_rows = false;
  int passes = 1;
  int carried_bytes = 0;           ///< The most that one lane carries from a pass into later ones.
  std::uint32_t loaded_first = 0;  ///< A bit for each operand that the first pass loads.
  int reductions = 0;
  int element_ops = 0;
};

enum class FusedForm : std::uint8_t { Elements, Tiles, Rows, Columns };

/// As the kernels' Access, and two more kinds of input.
enum class OperandAccess : std::uint8_t {
  Adjacent,
  Same,
  Strided,
  Repeated,    ///< Adjacent, and alike in every line of the domain, so it stays in the cache.
  Transposed,  ///< It goes through a tile.
};

struct FusedVariant {
  FusedForm form = FusedForm::Elements;
  OffsetWidth width = OffsetWidth::Narrow;
  int outer_capacity = 1;
  int inner_capacity = 4;
  std::array<OperandAccess, max_program_operands> access{};

  [[nodiscard]] std::uint64_t key() const;
};

/// What one thread takes on. See Note [Generated programs].
struct ThreadShare {
  int lanes = 1;
  int held = 0;
  int unroll = 1;
};
ThreadShare share_for(const ProgramTraits& traits, const FusedVariant& variant);

/// A variant, and the axes of a launch in the order that it takes them, fastest first. The lanes
/// lie along the first outer axis for Columns, and otherwise along the first inner one. For Tiles
/// the inner axes are x and y.
struct FusedLayout {
  FusedVariant variant;
  Axes outer;
  Axes inner;
};

OffsetWidth offset_width(const FusedLaunch& launch);
FusedLayout choose_layout(const ProgramTraits& traits, const FusedLaunch& launch);

/// Its arguments are the buffers in the order of their slots, the partial results if there are
/// rows, and FusedParameters. The scalars there are the program's, then each Index operand's first
/// index, then a spare one.
KernelDefinition define_fused(const ProgramTraits& traits, const FusedVariant& variant);
/// A kernel of `define_gemv` for that many vectors, which then runs the program on its results.
/// It takes the program's arguments after its own.
KernelDefinition define_epilogue(KernelDefinition gemv, int vectors, const ProgramTraits& traits);

}  // namespace ferrule::detail
