// Remembering executables by the keys of their tapes.
#pragma once

#include <optional>

#include "plan/executable/executable.h"

namespace ferrule::detail {

/// One eval's use of the cache.
class ExecutableLookup {
 public:
  /// `tape` has not been rewritten.
  explicit ExecutableLookup(Tape& tape) : tape_(tape) {}

  /// Whether an executable has evaluated the tape.
  bool run(Commit mode);
  /// Otherwise, once the tape has its plan: makes one, if the tape keeps coming and fits as it is.
  void learn(const FittedPlan& fitted);

 private:
  Tape& tape_;
  PlanKey key_;
  std::optional<Origins> origins_;
};

/// Frees the host's memory that they take.
void forget_executables();

}  // namespace ferrule::detail
