// Remembering executables by the keys of their tapes.
#pragma once

#include <optional>

#include "plan/executable/executable.h"

namespace ferrule::detail {

/// Whether the executable that came next the last time has evaluated them. See Note [Matching].
bool run_expected_executable(std::span<const Array> targets, Fusion fusion, Commit mode);

/// One eval's use of the cache.
class ExecutableLookup {
 public:
  /// `tape` has just been recorded for `targets`. With none, it has been rewritten.
  ExecutableLookup(Tape& tape, std::span<const Array> targets) : tape_(tape), targets_(targets) {}

  /// Whether an executable has evaluated the tape.
  bool run(Commit mode);
  /// Otherwise, once the tape has its plan: makes one, if the tape keeps coming and fits as it is.
  /// Gives whether one for the rewritten tape has then evaluated it.
  bool learn_or_run(const FittedPlan& fitted, Commit mode);

 private:
  void learn(const FittedPlan& fitted);
  void audit();

  Tape& tape_;
  const std::span<const Array> targets_;
  PlanKey key_;
  bool has_missed_before_ = false;
  bool is_audit_ = false;
  // While it learns.
  std::optional<Skeleton> skeleton_;
  std::optional<Origins> origins_;
  std::optional<ScalarLog> scalars_;
};

/// Frees the host's memory that they take.
void forget_executables();

}  // namespace ferrule::detail
