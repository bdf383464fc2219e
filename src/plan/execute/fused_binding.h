// Binding the steps that run as fused programs, copies, gathers, scatters and scans.
#pragma once

#include "kernels/launches/fused.h"
#include "plan/execute/binding.h"

namespace ferrule::detail {

/// A fused step's launch, with the operands and scalars that it points to.
class BoundLaunch : public FusedLaunch {
 public:
  BoundLaunch(const Binding& binding, const FusedStep& fused);
  BoundLaunch(const BoundLaunch&) = delete;
  BoundLaunch& operator=(const BoundLaunch&) = delete;

 private:
  SmallVector<FusedOperand, max_program_operands> operands_;
  SmallVector<std::uint64_t, 16> scalars_;
};

void encode_fused(const Binding& binding, const FusedStep& fused);
/// An update starts from its array, unless it has taken that array's place.
void encode_base_of_update(const Binding& binding, EntryId update);
void encode_concatenate(const Binding& binding, EntryId id);
void encode_indexed(const Binding& binding, EntryId id);
void encode_arg_reduce(const Binding& binding, EntryId id);
void encode_scan(const Binding& binding, EntryId id);

}  // namespace ferrule::detail
