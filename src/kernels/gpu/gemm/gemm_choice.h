// The cost model that chooses a GEMM: whose kernel, which tiles, and whether to split the depth.
#pragma once

#include <array>
#include <compare>
#include <cstdint>

#include "ferrule/device.h"
#include "kernels/launches/matmul.h"

namespace ferrule::detail {

/// For each element of its domain.
struct ProgramCost {
  int instructions = 0;
  int bits = 0;  ///< That it moves, other than the matrix. A guess, as some inputs are broadcast.

  // NOLINTNEXTLINE(modernize-use-nullptr): it mistakes the comparison with 0 for a pointer's.
  friend auto operator<=>(const ProgramCost&, const ProgramCost&) = default;
};
ProgramCost cost_of(const Program& program, int matrix_slot);
/// The same as an epilogue, where Row values are computed in every lane, and passes wait for one
/// another. See Note [Matrix programs].
ProgramCost cost_in_tile(const Program& program, int matrix_slot);

struct GemmOperand {
  /// As the kernels' sources. Whole lines are aligned to 16 bytes and hold whole vectors.
  enum class Source : std::uint8_t { Whole, Ragged, Program, Quantized };

  Source source = Source::Whole;
  bool along_depth = true;  ///< Which way its lines run.
  bool suits_tma = false;
  int alignment_bytes = 16;   ///< Of its lines.
  std::int64_t matrices = 1;  ///< How many differ.
  ProgramCost cost = {};      ///< Of fetching an element.

  // NOLINTNEXTLINE(modernize-use-nullptr): it mistakes the comparison with 0 for a pointer's.
  friend auto operator<=>(const GemmOperand&, const GemmOperand&) = default;
};

struct GemmProblem {
  Dtype dtype = Dtype::Float32;
  Dtype out_dtype = Dtype::Float32;
  std::int64_t batch = 1;
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  std::array<GemmOperand, 2> operands = {};
  ProgramCost epilogue = {};  ///< With storing the product, if that is wanted.
  Reduced reduced = Reduced::Nothing;
  bool needs_whole_rows = false;
  bool has_groups = false;
  bool is_masked = false;  ///< Only `TiledGemm` takes it, and in one piece.
  int mask_block = 0;      ///< Unless it is 0, the side that a tile must have.
  bool may_band = false;   ///< Whether it may run as several smaller ones. See Note [Padding].
  std::int64_t library_calls = 0;  ///< 0 if the back end's GEMM cannot take it.

  // NOLINTNEXTLINE(modernize-use-nullptr): it mistakes the comparison with 0 for a pointer's.
  friend auto operator<=>(const GemmProblem&, const GemmProblem&) = default;
};

struct GemmChoice {
  /// Fma, Mma and Bf16x6 are the cores of `TiledGemm`.
  enum class Engine : std::uint8_t { None, Library, Fma, Mma, Wgmma, Bf16x6 };

  Engine engine = Engine::None;
  // Of a tile, and of the blocks that it is multiplied in.
  int rows = 0;
  int columns = 0;
  int depth = 0;
  // The template arguments of a core.
  int down = 1;
  int across = 1;
  int slices = 1;
  int cluster = 1;
  int stages = 2;  ///< Of a Bf16x6 core. They follow from its tile and its depth.
  std::int64_t splits = 1;
  std::int64_t span = 0;  ///< The depth of a split.
  double cycles = 1e30;
};

// Note [Padding]
// TMA needs aligned lines, and is worth a copy that has them. Such copies take scratch space, of
// which the planner expects no more than the product's size and a little. So a matmul with a larger
// operand runs in bands of its rows or columns, and a fused one does without TMA.
std::int64_t padded_length(std::int64_t length);
/// 0 for an operand that needs no copy.
std::size_t padded_bytes(const GemmProblem& problem, int side);
bool has_room_for_padding(const GemmProblem& problem);
/// Of the larger copy: how many rows of a, or columns of b, a band may have. 0 if bands do not
/// help.
std::int64_t band_size(const GemmProblem& problem, int side);

/// The engine is None only if the rows are too long for the epilogue.
GemmChoice choose_gemm(const GemmProblem& problem, const DeviceInfo& device);
/// Of a fused program in a kernel of its own, which moves `matrix_bits` too for each element.
double cycles_apart(ProgramCost cost, int matrix_bits, double elements, const DeviceInfo& device);

}  // namespace ferrule::detail
