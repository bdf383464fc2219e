// Finding a plan that stays under the limit.
//
// Note [Fitting]
// A plan that would pass the limit is improved in rounds, on a *draft* of its graph, by chunking
// and by rematerialization. A remedy changes the inputs of nodes, or makes nodes stand for others,
// and never a node's value, but for rounding. It also says in which order the tape is to list them,
// and a plan keeps its tape's order unless it finds a better one. Ops with effects are never
// repeated, and keep their order. Only a draft that fits is given to the real graph, which then has
// an ordinary cached plan, and can get an executable.
//
// The search aims not at the room itself but at the *rungs* below it, the highest first. Those are
// the same for every limit, and so is what is found for each. So findings are remembered by their
// rungs, and a higher limit tries all that a lower one does, within a bound on the effort.
#pragma once

#include <memory>

#include "ferrule/error.h"
#include "plan/fit/measuring.h"

namespace ferrule::detail {

/// The quick test of a plan against the limit, which nearly every eval passes.
class RoughNeed {
 public:
  RoughNeed(const Tape& tape, const Plan& plan);
  /// `inputs` are the tape's.
  [[nodiscard]] bool surely_fits(const Tape& tape, std::span<const EntryId> inputs) const {
    return has_room(tape, inputs, bytes_);
  }
  /// Whether each device has room for so much, and for the inputs that it lacks.
  [[nodiscard]] bool has_room(const Tape& tape, std::span<const EntryId> inputs,
                              std::size_t size_bytes) const;
  /// Whether it surely fits if only each step's own inputs need be there.
  [[nodiscard]] bool surely_streams(const Tape& tape, const Plan& plan) const;

 private:
  std::size_t bytes_ = 0;  ///< As if nothing were ever freed.
  SmallVector<DeviceId, 2> devices_;
};

struct FittedPlan {
  std::shared_ptr<const Plan> plan;
  bool is_rewritten = false;
  bool surely_fits = false;
  /// Otherwise, if it fits: the room that a dry run found it to need.
  std::optional<std::size_t> measured_bytes = {};
  /// If it is rewritten: a room with which it would be less so.
  std::optional<std::size_t> ample_bytes = {};

  /// If it does not fit: of the best plan that was found.
  std::optional<Obstacle> obstacle = {};
  DeviceId short_memory = {};
  std::size_t least_need = 0;
  std::size_t added_bytes = 0;  ///< Of `plan`, at its peak, and with no margin.
};

/// The tape's plan, after rewriting its graph if only that makes it fit.
FittedPlan fit(Tape& tape, const Premises& premises = {});

/// Unwinds an eval, with nothing run.
struct RefusedEarly {
  OutOfMemory error;
};

/// For a plan that has an obstacle. Throws RefusedEarly if it could not get to its end, or else
/// NeedsPieces if that would help. Otherwise it may as well be tried.
void give_up_early(const Tape& tape, const FittedPlan& fitted);

}  // namespace ferrule::detail
