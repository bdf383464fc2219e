#include "plan/offload/uses.h"

#include <algorithm>

#include "plan/offload/partial_fetch.h"
#include "storage/eviction.h"

namespace ferrule::detail {

Uses::Uses(const Tape& tape, const Plan& plan) : tape_(tape), plan_(plan), readers_(tape.size()) {
  for (StepId id = 0; id < std::ssize(plan.steps); ++id) {
    for (const EntryId value : plan.steps[id].reads) readers_[value].push_back(id);
  }
}

StepId Uses::next(EntryId value, StepId first) const {
  const auto found = std::ranges::lower_bound(readers_[value], first);
  return found != readers_[value].end() ? *found : never;
}

void Uses::note_start() const {
  foresee_steps(plan_.steps.size());
  for (EntryId id = 0; id < tape_.size(); ++id) {
    if (tape_[id].kind == Kind::Input) foresee(id, 0);
  }
}

void Uses::note_launch(StepId id) const {
  const Step& step = plan_.steps[id];
  const std::uint64_t now = step_clock.fetch_add(1, std::memory_order_relaxed);
  for (const EntryId value : step.reads) {
    if (Storage* const storage = tape_.node(value).storage.get())
      storage->history.note_use(now, sparsity(tape_, step.root, value));
    foresee(value, id + 1);
  }
  for (const EntryId value : step.writes) foresee(value, id + 1);
}

/// The clock is at step `first`.
void Uses::foresee(EntryId value, StepId first) const {
  Storage* const storage = tape_.node(value).storage.get();
  if (storage == nullptr) return;
  if (const StepId use = next(value, first); use != never)
    storage->history.foresee_use(step_clock + use - first);
  reconsider(*storage);
}

}  // namespace ferrule::detail
