// Ways to rewrite a claimed graph so that it needs less memory at once.
//
// Note [Fitting]
// A plan that would pass the limit is rewritten in rounds, before anything runs. A remedy changes
// the inputs of nodes, or makes nodes stand for others, and never a node's value, but for rounding.
// It also says in which order the tape is to list them, and a plan keeps its tape's order unless it
// finds a better one. The result is an ordinary graph, with an ordinary cached plan. Ops with
// effects are never repeated, and keep their order.
#pragma once

#include <vector>

#include "graph/file_parts.h"
#include "plan/plan.h"

namespace ferrule::detail {

/// A value that is held but not asked for is usually kept. One this large is not, if it is chunked.
inline bool may_stay_unevaluated(const Node& node, std::size_t limit) {
  return node.size_bytes() > limit / 2;
}

/// Whether it is an array in a file that is worth reading in chunks. It then stays in its file.
inline bool may_stay_in_file(const Tape& tape, EntryId id, std::size_t limit) {
  return tape[id].kind == Kind::Input && tape.node(id).size_bytes() > limit / 8 &&
         is_in_file(tape.node(id));
}

/// What one round knows, and what it has decided.
struct Round {
  Round(const Tape& its_tape, const Plan& its_plan, DeviceId its_memory,
        std::vector<std::size_t> its_needs, std::size_t its_limit);

  /// Of a computed value, or a large one that is read from a file, in the memory that is short.
  /// Otherwise 0.
  [[nodiscard]] std::size_t stored_bytes(EntryId id) const { return stored_bytes_[id]; }
  [[nodiscard]] StepId first_step(EntryId value) const { return first_steps_[value]; }
  [[nodiscard]] StepId last_step(EntryId value) const {
    const bool stays =
        plan.values[value].is_kept || (tape[value].kind == Kind::Input && tape[value].is_held);
    return stays ? static_cast<StepId>(plan.steps.size()) - 1 : plan.values[value].last_use;
  }
  [[nodiscard]] bool is_alive(EntryId id, StepId step) const {
    return stored_bytes_[id] != 0 && first_step(id) <= step && step <= last_step(id);
  }

  const Tape& tape;
  const Plan& plan;
  const std::size_t limit;
  std::vector<std::size_t> needs;  ///< For each step, less what remedies expect to save.

  /// For each entry: whether a remedy has taken it out of the order, or off the tape.
  std::vector<bool> is_replaced;
  /// For each step: the nodes that now come before it.
  std::vector<std::vector<Array>> inserted;
  /// Replaced nodes that must be evaluated all the same.
  std::vector<Array> anchors;
  std::size_t nodes_left = 0;  ///< That remedies may still add.

 private:
  std::vector<std::size_t> stored_bytes_;
  std::vector<StepId> first_steps_;
};

enum class Chunking : std::uint8_t { IfGood, AsLastResort };
/// Runs the ops around a large value that is alive at `step` one chunk after another.
bool chunk_around(Round& round, StepId step, Chunking when);

/// Lets go of values that wait at `step` for a later use, and computes them again for that. Nothing
/// else may have been done in this round.
bool rematerialize_after(Round& round, StepId step);

}  // namespace ferrule::detail
