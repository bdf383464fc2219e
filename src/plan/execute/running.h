// Running a plan, stage by stage.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "plan/execute/stages.h"

namespace ferrule::detail {

/// For a tape that is run again and again. It takes over what a run would do to the tape's nodes.
class Repetition {
 public:
  virtual void encode(const Binding& binding, StepId first, StepId end) = 0;
  virtual void set_evaluated(EntryId id, std::shared_ptr<Storage> storage) = 0;
  /// Once the steps before this one are done with.
  virtual void release(StepId end) = 0;

  /// For `IndexChecks`.
  [[nodiscard]] virtual std::vector<EntryId> suspects_of_checks() const = 0;

  Stager::Memory stages;

 protected:
  ~Repetition() = default;
};

void run_plan(Tape& tape, const Plan& plan, Commit mode, Repetition* repetition = nullptr);

}  // namespace ferrule::detail
