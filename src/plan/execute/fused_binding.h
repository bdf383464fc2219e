// Binding the steps that run as fused programs, copies, gathers, scatters and scans.
#pragma once

#include "kernels/launches/fused.h"
#include "plan/execute/binding.h"
#include "plan/step_layout.h"

namespace ferrule::detail {

/// A fused step's launch, with the operands and scalars that it points to.
class BoundLaunch : public FusedLaunch {
 public:
  /// Of a step that is not piecewise.
  BoundLaunch(const Binding& binding, const FusedStep& fused);
  /// Of the cell that has the shape `cell`, and begins at `corner`.
  BoundLaunch(const Binding& binding, const FusedStep& fused, const StepLayout& layout,
              const Shape& corner, const Shape& cell);
  BoundLaunch(const BoundLaunch&) = delete;
  BoundLaunch& operator=(const BoundLaunch&) = delete;

 private:
  void bind(const Binding& binding, const FusedStep& fused, const StepLayout& layout,
            const Shape& corner);

  SmallVector<FusedOperand, max_program_operands> operands_;
  SmallVector<IndexedAxis, max_program_operands / 2 * max_program_indices> indexed_axes_;
  SmallVector<std::uint64_t, 16> scalars_;
};

void encode_fused(const Binding& binding, const FusedStep& fused);
/// An update starts from its array, unless it has taken that array's place.
void encode_base_of_update(const Binding& binding, const Step& update);
void encode_concatenate(const Binding& binding, const Step& step);
/// With the device's own kernel, for a Gather or a Scatter that is in no program.
void encode_indexed(const Binding& binding, EntryId id);
void encode_scan(const Binding& binding, const Step& step);

}  // namespace ferrule::detail
