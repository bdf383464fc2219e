// When a plan reads each value.
#pragma once

#include <limits>
#include <vector>

#include "plan/plan.h"

namespace ferrule::detail {

class Uses {
 public:
  static constexpr StepId never = std::numeric_limits<StepId>::max();

  Uses(const Tape& tape, const Plan& plan);

  /// The first step from `first` on that reads it, or `never`.
  [[nodiscard]] StepId next(EntryId value, StepId first) const;

  /// These tell each storage of its uses, past and next. See Note [Coldness].
  void note_start() const;
  void note_launch(StepId id) const;

 private:
  void foresee(EntryId value, StepId first) const;

  const Tape& tape_;
  const Plan& plan_;
  std::vector<SmallVector<StepId, 2>> readers_;  ///< For each entry.
};

}  // namespace ferrule::detail
