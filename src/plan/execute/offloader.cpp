#include "plan/execute/offloader.h"

namespace ferrule::detail {

Offloader::Offloader(const Tape& tape, const Plan& plan)
    : uses_(tape, plan),
      stays_on_host_(tape.size()),
      transfers_(tape, plan, uses_, stays_on_host_) {
  uses_.note_start();
}

void Offloader::note_launches(StepId first, StepId end) {
  for (StepId id = first; id < end; ++id) {
    uses_.note_launch(id);
    transfers_.note_launch(id);
  }
}

}  // namespace ferrule::detail
