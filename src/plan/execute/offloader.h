// All that a running plan does for spilling, once memory has been short.
#pragma once

#include <vector>

#include "plan/offload/transfers.h"

namespace ferrule::detail {

class Offloader {
 public:
  Offloader(const Tape& tape, const Plan& plan);

  /// Once the steps' results have their storage, and before their inputs are let go.
  void note_launches(StepId first, StepId end);
  Transfers& transfers() { return transfers_; }
  [[nodiscard]] const Transfers& transfers() const { return transfers_; }

 private:
  Uses uses_;
  std::vector<bool> stays_on_host_;
  Transfers transfers_;
};

}  // namespace ferrule::detail
