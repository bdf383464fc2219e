// All that a running plan does for spilling.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "plan/execute/binding.h"
#include "plan/offload/transfers.h"

namespace ferrule::detail {

class Offloader {
 public:
  /// Its cost is spared until memory has been short, or may be.
  static bool is_needed(const Tape& tape, const Plan& plan);
  Offloader(const Tape& tape, const Plan& plan);

  /// The device's view of a value that stays on the host. See Note [Where the weights lie].
  std::optional<Storage::Copy> view_on_host(const Device& device, EntryId value);
  /// Records the matmuls whose weights stay there, and has `encode_others` do the steps between.
  void encode(const Binding& binding, StepId first, StepId end,
              const std::function<void(StepId, StepId)>& encode_others);

  /// Once the steps' results have their storage, and before their inputs are let go.
  void note_launches(StepId first, StepId end);
  Transfers& transfers() { return transfers_; }
  [[nodiscard]] const Transfers& transfers() const { return transfers_; }

 private:
  [[nodiscard]] bool is_hybrid(const Step& step) const;
  void encode_apart(const Binding& binding, const Step& step);
  void encode_hybrid(const Binding& binding, EntryId matmul);

  const Tape& tape_;
  const Plan& plan_;
  Uses uses_;
  std::vector<bool> stays_on_host_;
  Transfers transfers_;
  Buffer cpu_scratch_;
  std::vector<Location> places_;
};

}  // namespace ferrule::detail
