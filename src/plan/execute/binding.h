// Giving a step its sizes, strides and addresses, and recording its dispatches.
#pragma once

#include <span>

#include "kernels/encoder.h"
#include "kernels/launches/operand.h"
#include "plan/plan.h"

namespace ferrule::detail {

class IndexChecks;
class KernelSet;

/// What steps need to record themselves into one stage.
struct Binding {
  /// Of the element at index (0, ..., 0) of an entry with this layout.
  [[nodiscard]] Location locate(EntryId entry, std::int64_t offset) const {
    return places[plan.value_of[entry]] +
           static_cast<std::size_t>(offset) * size_of(tape.node(entry).dtype);
  }
  [[nodiscard]] Location locate(EntryId entry) const {
    return locate(entry, tape.node(entry).layout.offset);
  }
  [[nodiscard]] Operand operand(EntryId entry) const {
    return {locate(entry), tape.node(entry).layout.strides};
  }

  const Tape& tape;
  const Plan& plan;
  const KernelSet& kernels;
  Encoder& encoder;
  std::span<const Location> places;     ///< Where each of the stage's values starts.
  IndexChecks* index_checks = nullptr;  ///< None in a dry run.
};

/// Those from `first` up to `end`.
void encode_steps(const Binding& binding, StepId first, StepId end);

}  // namespace ferrule::detail
