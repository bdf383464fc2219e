// A plan: which kernels compute a tape, and in what order. It holds no size, address or value, so
// it serves every tape that has the same key and passes its guards.
//
// A *value* is an entry that has, or could have, storage of its own. Every other entry is a view of
// one, or repeats one.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "kernels/program.h"
#include "plan/access.h"
#include "plan/tape.h"

namespace ferrule::detail {

struct Anchor;
class FusedKernel;
struct FusedStep;

using StepId = std::int32_t;

/// An assumption about sizes or scalars.
struct Guard {
  enum class Test : std::uint8_t {
    SameShape,    ///< `entry` and `other` have the same squeezed shape.
    SameValue,    ///< They have the same shape, and as Constants the same bits.
    WholeRows,    ///< The device takes whole rows of the reduction `entry`.
    LaidOut,      ///< The operands of `step` have axes in common: see step_layout.h.
    SameWindow,   ///< `other` lies where the SliceUpdate `entry` writes.
    LargeWindow,  ///< The SliceUpdate `entry` writes at least half of its array.
    Small,        ///< `entry` is within `most_bytes_of_small_step`.
    Fusible,      ///< The matmul `entry` can run with the programs of `anchor`.
  };

  [[nodiscard]] bool evaluate(const Tape& tape) const;

  Test test;
  EntryId entry;
  EntryId other = no_entry;
  bool expected = true;
  std::shared_ptr<const FusedStep> step = {};
  std::shared_ptr<const Anchor> anchor = {};
};

/// See Note [Piecewise loads].
struct Piece {
  EntryId entry;
  Path path;
};

/// How a fused program reaches one of its operands.
struct ProgramOperand {
  Opcode opcode;
  Level level;
  EntryId entry;  ///< Whose layout it starts from, or the Gather or Scatter.
  Path path;
  int part =
      -1;  ///< For a Store to a Concatenate or a SliceUpdate: the input whose window it fills.
  std::vector<Piece> pieces = {};  ///< For a Load of one of those.
};

struct FusedStep {
  std::shared_ptr<const FusedKernel> kernel;
  EntryId domain = no_entry;  ///< Has the shape of the Element values.
  AxisMask reduced = 0;       ///< Of the domain's squeezed axes.
  std::vector<ProgramOperand> operands;
  std::vector<EntryId> scalars;
  bool is_piecewise = false;  ///< It may take several launches.
  bool has_arg_reduce = false;
};

/// An output that can take the place of an input, if that input dies here and turns out to be
/// dense.
struct Donation {
  EntryId output;
  EntryId input;
};

struct Step {
  /// To the step before: see Note [Linked steps].
  enum class Link : std::uint8_t {
    None,
    Horizontal,  ///< It is like that one, and needs nothing from the run so far.
    SideOutput,  ///< That one's kernel can give its result too.
  };

  EntryId root = no_entry;
  DeviceId device;
  SmallVector<EntryId, 4> reads;  ///< Values, each once.
  SmallVector<EntryId, 2> writes;
  SmallVector<Donation, 2> donations;
  std::optional<FusedStep> fused;
  std::vector<FusedStep>
      parts;                ///< In its place, for a Concatenate whose parts have several shapes.
  bool fills_base = false;  ///< The array that it updates is a constant, which it does not read.
  std::shared_ptr<const Anchor> anchor;  ///< For a matmul that has taken in fused steps.
  std::vector<EntryId> releases;         ///< Entries that no later step looks at.
  Link link = Link::None;
  int run_length = 1;
  StepId last_of_run = 0;
};

struct ValuePlan {
  StepId last_use = -1;
  /// It, or a view of it, is held, so it gets storage and is never overwritten.
  bool is_kept = false;
  /// Other nodes make it again, and so are no steps that read it. Once it is evaluated they would
  /// read it after all, in a later eval, so from then on it is never overwritten.
  bool is_inlined = false;
  /// Entries that become evaluated with it: its held views, and all that repeat it.
  std::vector<EntryId> aliases;
};

struct Plan {
  std::vector<Guard> guards;
  std::vector<Step> steps;
  std::vector<EntryId> value_of;     ///< For each entry.
  std::vector<EntryId> original_of;  ///< For each entry: itself, or the one that it repeats.
  /// For each entry: the step that computes it, even in passing, or -1. If several do, the last.
  std::vector<StepId> step_of;
  std::vector<ValuePlan> values;  ///< For each entry; used where that is a value.
  std::vector<EntryId> aliased_inputs;
  mutable std::atomic<bool> is_prepared{false};  ///< See preparing.h.
};

/// Whether entries may be merged for scalars and shapes that are equal now, under guards.
enum class Speculation : std::uint8_t { Off, On };

/// Of a tape that no rule rewrites.
std::shared_ptr<const Plan> make_plan(const Tape& tape, Speculation speculation = Speculation::On);

}  // namespace ferrule::detail
