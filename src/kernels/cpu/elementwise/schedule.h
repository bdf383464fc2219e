// A fused program as the interpreter runs it: steps over registers, in sections.
//
// Note [Tiles and registers]
// The domain is cut into *tiles*, small matrices along two of its axes. An Element value is a dense
// tile and a Row value a vector, and each step makes one value with one call of a loop. A value
// lies in its *register*, a block of the thread's workspace, unless it can stay in an operand's own
// memory. A *uniform* value is the same all over the tile, and only one granule of it exists.
//
// The Element Maps between two steps that need a whole tile, such as Reduces, are a *strip*, and
// run together, a piece of the tile at a time: see strip.h. Those that can be assembled and those
// that cannot are strips of their own. A value that only its strip reads is *local*, and has a
// register for one piece.
//
// If a tile holds whole rows, the program runs straight through, and nothing is computed twice.
// Longer rows are *multipass*: each pass goes over all their tiles and recomputes what it needs.
//
// Note [Chunks]
// An online sum (see Note [Online reductions]) makes its pass go over a *chunk* of tiles twice, the
// second time from the cache. The first time gives the maximum or the mean of the row so far, which
// is the chunk's *centre*. The second gives the sums of its terms about that centre, with the steps
// of any other sum. Those are absorbed in the row's *moments*, which can move to another centre.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/cpu/copy/tables.h"
#include "kernels/cpu/elementwise/loops.h"
#include "kernels/cpu/reduce/locate_loops.h"
#include "kernels/cpu/tuning.h"
#include "kernels/program.h"

namespace ferrule::detail::cpu {

enum class Action : std::uint8_t {
  Scalar,
  Load,
  Index,
  Map,
  Spread,  ///< A Row value at every element of its rows.
  Reduce,
  Locate,  ///< The index in its first argument of the second, which is a Reduce of that.
  // See Note [Chunks].
  Centre,  ///< From a Reduce.
  Absorb,  ///< A centre, and the sum about it. For squares also the sum of the differences.
  Settle,  ///< The sum of an Absorb's terms about its second argument.
  Gather,
  Scatter,
  Store,
};

/// These steps have so many Row registers in a row: see reducer.h.
inline constexpr int reduce_registers = 5;
inline constexpr int locate_registers = 2;
inline constexpr int absorb_registers = 8;
inline constexpr int max_registers = 8 * max_program_instructions;

/// Where a step's result comes, after its arguments.
inline constexpr int result_position = 3;

/// What a Map's loop does.
struct Meaning {
  MapOp op = MapOp::Cast;
  Dtype operand = Dtype::Float32;  ///< The last.
  Dtype result = Dtype::Float32;
  Dtype precision = Dtype::Float32;  ///< What a cast rounds to.
  /// It rounds the result of arithmetic on 16-bit floats, where a NaN is one of those already.
  bool has_short_nans = false;
};

class AssembledStrip;

struct Step {
  Action action = Action::Map;
  Level level = Level::Element;
  std::uint8_t arity = 0;
  std::uint8_t size = 0;  ///< Of one element of the result, in bytes.
  std::array<std::uint8_t, 4> arg_sizes{};
  std::int16_t result = -1;  ///< A register, as the arguments are.
  std::array<std::int16_t, 4> args{-1, -1, -1, -1};
  std::int16_t slot = -1;
  /// The operand that the result is stored to, if any. A Map may write it there straight away,
  /// unless that would overwrite one of `unread`, the operands whose loads are still needed.
  std::int16_t destination = -1;
  std::uint32_t unread = 0;
  MapLoop loop = nullptr;  ///< For a Reduce, the op on two partial results.
  ReduceLoops reduce = {};
  ReduceLoop reduce_totals = nullptr;  ///< The same for rows of its own partial results.
  LocateLoops locate = {};

  /// Where its partial results start, in Row registers: see `Schedule::partial_registers`.
  std::int16_t partial = 0;
  /// Of a Reduce, the op is that of its `loop`. Of an online sum's steps it is Exp or Multiply.
  Meaning meaning = {};
  const AssembledStrip* assembled = nullptr;  ///< Of the strip that starts here.
  bool is_in_strip = false;
  bool closes_strip = false;
  bool suits_assembler = false;  ///< So do the other steps of its strip.
  /// After its strip, nothing but the store to `destination` reads it.
  bool ends_with_strip = false;
  /// The sixteenths of the next tile that the strip which starts here prefetches.
  std::uint8_t prefetch_from = 0;
  std::uint8_t prefetch_to = 0;

  [[nodiscard]] bool is_local() const { return ends_with_strip && destination < 0; }
};

using Section = std::vector<Step>;

/// The sections of one pass, in their order. The last three are for online sums.
enum Phase : std::uint8_t { row_phase, element_phase, centre_phase, centred_phase, absorb_phase };
inline constexpr int phase_count = 5;

struct Schedule {
  Section constants;  ///< Runs once.
  /// One section for whole rows. For multipass rows, the phases of each pass and a last Row
  /// section.
  std::vector<Section> sections;
  /// Registers are numbered in this order. The last Element register is for temporaries.
  int constant_registers = 0;
  int row_registers = 0;
  int element_registers = 0;
  /// These count down from `max_registers - 1`.
  int local_registers = 0;
  /// The size of what a part of the only pass leaves, in Row registers.
  int partial_registers = 0;
  std::int64_t piece = 0;  ///< In elements.
};

constexpr Dtype computed_as(Dtype dtype) { return is_half(dtype) ? Dtype::Float32 : dtype; }

/// With 0 passes, for tiles that hold whole rows.
Schedule schedule_of(const Program& program, int passes);

/// How a Gather or a Scatter finds its elements.
struct Indexing {
  struct Index {
    Dtype dtype;
    /// The operand that it is read from where it lies, or -1 if it is the step's next argument.
    int slot;
    /// A bit for each Element operand that it depends on.
    std::uint32_t sources;
    bool uses_rows;
  };
  std::vector<Index> indices;
  std::uint64_t fill = 0;  ///< As `IndexedLaunch::fill`.
  bool raises = false;
  ScatterOp op = ScatterOp::Overwrite;
  ScatterLoops loops;
};

struct OperandUse {
  Opcode opcode = Opcode::Load;
  Level level = Level::Element;
  Dtype dtype = Dtype::Float32;
  std::uint8_t size = 0;
  bool is_only_index = false;  ///< A Load that is read only where it lies, as an index.
  Indexing indexing = {};

  [[nodiscard]] bool is_table() const {
    return opcode == Opcode::Gather || opcode == Opcode::Scatter;
  }
};

struct CompiledProgram {
  explicit CompiledProgram(const Program& program);
  CompiledProgram(const CompiledProgram&) = delete;
  CompiledProgram& operator=(const CompiledProgram&) = delete;
  ~CompiledProgram();

  /// Whether it goes over a row's elements more than once.
  [[nodiscard]] bool rereads_rows() const { return passes > 1 || has_online_sums; }

  int most_prefetched = tuning().most_prefetched_operands;
  Schedule whole;
  Schedule multipass;  ///< Empty for a program without rows.
  std::vector<std::unique_ptr<AssembledStrip>> assembled_strips;
  std::vector<OperandUse> operands;
  std::uint32_t outputs = 0;        ///< A bit for each operand that is stored to.
  int scattered = -1;               ///< The operand of the Scatter.
  std::uint32_t read_by_index = 0;  ///< A bit for each table, and each index that is read in place.
  int scalar_count = 0;
  int reduce_count = 0;
  int passes = 1;  ///< With every sum online that can be.
  bool has_online_sums = false;
  bool has_assembled_strips = false;
  bool only_copies = false;           ///< One operand to another, bit for bit.
  bool only_reduces_loads = false;    ///< And has a loop for the columns of each.
  std::size_t widest_bytes = 1;       ///< The largest element in any register.
  std::int64_t ops_per_element = 0;   ///< For the profile.
  std::int64_t cost_per_element = 0;  ///< In additions, roughly.
};

}  // namespace ferrule::detail::cpu
