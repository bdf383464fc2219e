// What a plan needs, and what keeps it from fitting.
#pragma once

#include <string>

#include "plan/fit/dry_run.h"

namespace ferrule::detail {

struct Measure {
  /// What must be under the limit for the plan to run: with spilling on, only each step's own.
  [[nodiscard]] std::size_t least_need() const { return spills ? memory.stage_need : memory.need; }

  /// The one that is the furthest over its limit, or nearest to it.
  Forecast::Memory memory;
  bool spills = false;
  bool is_exact = false;  ///< Whether it counts the kernels' scratch space.
};

/// A generous guess at what a step's kernels ask for beside its arrays.
std::size_t scratch_guess(const Tape& tape, const Step& step);

/// It is exact where that may decide whether the plan fits, and with `is_exact`.
Measure measure(const Tape& tape, const Plan& plan, const Premises& premises,
                bool is_exact = false);

/// The op, its shape and its line.
std::string describe_step(const Tape& tape, const Step& step);

struct Obstacle {
  enum class Cause : std::uint8_t {
    Results,  ///< What must be there at the end.
    Step,     ///< The operands, the results and the scratch space of one op.
    Waiting,  ///< The values that are kept for later.
  };

  Cause cause;
  std::size_t size_bytes;  ///< Of the cause.
  std::string op;          ///< The one that needs the most.
  bool is_custom = false;
  bool spilling_helps = false;
};

/// Of a plan that passes the limit.
Obstacle find_obstacle(const Tape& tape, const Plan& plan, const Measure& measured);

}  // namespace ferrule::detail
