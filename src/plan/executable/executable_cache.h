// Remembering executables by the keys of their tapes.
#pragma once

#include <memory>
#include <optional>

#include "plan/executable/origins.h"
#include "plan/plan.h"

namespace ferrule::detail {

/// One eval's use of the cache.
class ExecutableLookup {
 public:
  /// `tape` has not been rewritten.
  explicit ExecutableLookup(Tape& tape) : tape_(tape) {}

  /// Whether an executable has evaluated the tape.
  bool run(Commit mode);
  /// Otherwise, once the tape has been rewritten for `plan`: makes one, if the tape keeps coming.
  void learn(const std::shared_ptr<const Plan>& plan);

 private:
  Tape& tape_;
  PlanKey key_;
  std::optional<Origins> origins_;
};

/// Frees the host's memory that they take.
void forget_executables();

}  // namespace ferrule::detail
