// Running a plan, stage by stage.
#pragma once

#include <memory>
#include <span>

#include "plan/execute/stages.h"

namespace ferrule::detail {

/// For a tape that is run again and again. It takes over what a run would do to the tape's nodes.
class Repetition {
 public:
  virtual void encode(const Binding& binding, StepId first, StepId end) = 0;
  virtual void set_evaluated(EntryId id, std::shared_ptr<Storage> storage) = 0;
  virtual void release(std::span<const EntryId> entries) = 0;

  Stager::Layouts stage_layouts;

 protected:
  ~Repetition() = default;
};

void run_plan(Tape& tape, const Plan& plan, Commit mode, Repetition* repetition = nullptr);

}  // namespace ferrule::detail
