// Finding indices that are out of range, without waiting for the device.
//
// Note [Index checks]
// Each Gather or Scatter that must raise gets a *slot* of host memory, which its kernel writes only
// if it meets such an index. The slot is read once the work is known to be done. Until then the
// check follows the edges of the tape: a storage carries one that covers all the ops that its value
// came from, and whoever has waited for the storage asks for the verdict. So a fault spoils exactly
// the arrays that depend on it, for good, and fails no command buffer. A
// factorization has a slot too, for a matrix that has none.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "kernels/encoder.h"
#include "plan/plan.h"

namespace ferrule::detail {

/// Throws OutOfRange if its value came from such an index. Its work must be done.
void verify_indices(const Storage& storage);
/// Whether that may throw, now or once the work is done.
bool may_have_bad_indices(const Storage& storage);

/// Whether the op has a check of its own.
bool has_index_check(const Tape& tape, EntryId id);

/// Those that have, and the inputs that have one pending.
std::vector<EntryId> entries_with_checks(const Tape& tape);

/// The checks of one run of a plan.
class IndexChecks {
 public:
  /// No entry but the `suspects`, in their order, may have a check of its own or one that is
  /// pending.
  IndexChecks(const Tape& tape, const Plan& plan, std::span<const EntryId> suspects);
  /// For the tape of a subgraph, whose ops all write to the slot of the node that holds it.
  IndexChecks(const Tape& tape, const Location& slot) : tape_(tape), shared_slot_(slot) {}
  IndexChecks(const IndexChecks&) = delete;
  IndexChecks& operator=(const IndexChecks&) = delete;
  ~IndexChecks();

  /// For `IndexedLaunch::faults`.
  Location slot_for(EntryId op, const Device& device);
  void note_commit(std::span<const Step> steps, const Submitted& work);
  /// Null if it needs none.
  [[nodiscard]] std::shared_ptr<IndexCheck> covering(EntryId value) const;

 private:
  IndexCheck* join(IndexCheck* a, IndexCheck* b);
  IndexCheck* add(IndexCheck* a, IndexCheck* b);

  const Tape& tape_;
  const Location shared_slot_ = {};
  std::vector<IndexCheck*> covering_;  ///< For each entry; empty if none needs one.
  std::vector<bool> has_own_;          ///< The same.
  std::vector<IndexCheck*> own_;       ///< Those of this tape's ops.
  std::vector<std::shared_ptr<IndexCheck>> held_;
};

}  // namespace ferrule::detail
