// One round of the search for a graph that fits: what it knows of a plan, and what it has decided.
// See Note [Fitting].
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "plan/fit/dry_run.h"

namespace ferrule::detail {

class Draft;

/// Signed, as estimates add and take away.
using Bytes = std::int64_t;

inline bool is_scalar(const Tape& tape, EntryId id) {
  return tape[id].kind == Kind::Constant && tape.node(id).size == 1;
}
/// Whether it is a scalar, or a view of an input. Those may differ from one eval to the next, so
/// no remedy copies one.
inline bool is_leaf(const Tape& tape, EntryId id) {
  return tape[tape.base_of(id)].kind == Kind::Input || is_scalar(tape, id);
}

/// Whether it runs code that may do more than give its results, and so runs once and in its turn.
bool has_effects(const Tape& tape, EntryId id);

/// As a node has them: an Output's is its Custom, not the Result.
inline std::span<const EntryId> node_inputs(const Tape& tape, EntryId id) {
  return tape.inputs(tape[id].kind == Kind::Output ? tape.inputs(id).front() : id);
}

/// Whether it is an input that is not in that memory, and is worth reading in chunks. It then stays
/// where it is.
bool may_stay_away(const Tape& tape, EntryId id, std::size_t room);

/// What the rounds of one attempt hand on.
struct Attempt {
  Draft* draft;
  bool may_chunk = true;
  bool may_roll = true;
  Bytes caution = 1;        ///< Chunks take so many times less than is spare.
  bool has_clones = false;  ///< Whether any has rematerialized.
  /// By how much that has missed the limit so far.
  Bytes overshoot = 0;
  std::size_t nodes_left = 0;    ///< That remedies may still add.
  std::int64_t effort_left = 0;  ///< In members of regions, each of which takes about 2 µs.
};

class Round {
 public:
  Round(const Tape& its_tape, const Plan& its_plan, const Forecast::Memory& memory,
        const Attempt& so_far);

  /// Of a computed value, or a large input that is fetched, in the memory that is short, with its
  /// share of the margin. Otherwise 0.
  [[nodiscard]] Bytes stored_bytes(EntryId id) const { return stored_bytes_[id]; }
  /// What a buffer of that size adds to a need.
  [[nodiscard]] Bytes with_margin(Bytes size) const { return size + std::min(size, granule_) / 2; }
  [[nodiscard]] StepId step_count() const { return static_cast<StepId>(plan.steps.size()); }
  [[nodiscard]] StepId first_step(EntryId value) const { return first_steps_[value]; }
  [[nodiscard]] StepId last_step(EntryId value) const;
  [[nodiscard]] bool is_alive(EntryId value, StepId step) const {
    return stored_bytes_[value] != 0 && first_step(value) <= step && step <= last_step(value);
  }
  /// The step that computes it, or -1 for an input.
  [[nodiscard]] StepId step_of(EntryId id) const { return plan.step_of[plan.value_of[id]]; }
  [[nodiscard]] StepId hungriest() const;

  /// Records the tape again, in the order that the remedies have given.
  void finish(Tape& own_tape) &&;

  const Tape& tape;
  const Plan& plan;
  const Bytes limit;
  const Bytes room;  ///< What the limit leaves when the eval starts.
  /// For each entry. An Output is the consumer of its Custom.
  std::vector<SmallVector<EntryId, 2>> consumers;
  // For each step.
  std::vector<Bytes> needs;  ///< Less what remedies expect to save.
  std::vector<Bytes> scratch;
  std::vector<double> costs;
  double total_cost = 0;
  bool has_any_effects = false;

  /// For each entry: whether a remedy has taken it out of the order, or off the tape.
  std::vector<bool> is_replaced;
  /// For each entry: whether its node has other inputs than the tape says.
  std::vector<bool> is_rewired;
  /// For each step: the nodes that now come before it.
  std::vector<Arrays> inserted;
  /// The first and the last step that each new loop stands for.
  std::vector<std::pair<StepId, StepId>> loops;
  Attempt attempt;

 private:
  Bytes granule_;
  std::vector<Bytes> stored_bytes_;
  std::vector<StepId> first_steps_;
};

}  // namespace ferrule::detail
