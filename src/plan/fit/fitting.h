// Finding a plan that stays under the limit. See Note [Fitting].
#pragma once

#include <memory>

#include "plan/fit/dry_run.h"

namespace ferrule::detail {

/// The quick test of a plan against the limit, which nearly every eval passes.
class RoughNeed {
 public:
  RoughNeed(const Tape& tape, const Plan& plan);
  /// `inputs` are the tape's.
  [[nodiscard]] bool surely_fits(const Tape& tape, std::span<const EntryId> inputs) const {
    return has_room(tape, inputs, bytes_);
  }
  /// Whether each device has room for so much, and for the inputs that it lacks.
  [[nodiscard]] bool has_room(const Tape& tape, std::span<const EntryId> inputs,
                              std::size_t size_bytes) const;

 private:
  std::size_t bytes_ = 0;  ///< As if nothing were ever freed.
  SmallVector<DeviceId, 2> devices_;
};

struct FittedPlan {
  std::shared_ptr<const Plan> plan;
  bool is_rewritten = false;
  bool surely_fits = false;
  /// Otherwise, if it fits as it is written: the room that a dry run found it to need.
  std::optional<std::size_t> measured_bytes = {};
};

/// The tape's plan, after rewriting its graph if that would not fit. It may still not fit.
FittedPlan fit(Tape& tape, const Premises& premises = {});

}  // namespace ferrule::detail
