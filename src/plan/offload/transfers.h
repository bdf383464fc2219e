// Moving arrays between the host and a discrete GPU while its kernels run.
//
// Note [Transfers under the compute]
// Copies at the end of a stage run beside its kernels. Each stage takes as many bytes each way as
// its kernels can hide, so a large array travels in pieces over several stages, and whatever is
// left goes with the last stage before it is due. A *prefetch* brings what a coming step reads. A
// *write-back* gives the host a copy of an array that the plan foresees will have to leave, so that
// evicting it then costs nothing.
#pragma once

#include <list>
#include <map>
#include <optional>
#include <vector>

#include "kernels/encoder.h"
#include "plan/offload/uses.h"

namespace ferrule::detail {

class Transfers {
 public:
  /// `stays_on_host` tells of each entry whether it is never fetched.
  Transfers(const Tape& tape, const Plan& plan, const Uses& uses,
            const std::vector<bool>& stays_on_host);

  /// Whether a value has been computed, and would have to be fetched.
  [[nodiscard]] bool is_away(const Device& device, EntryId value) const;

  /// At the end of a stage whose last step is before `end`. From a file, the system reads ahead.
  void record(Encoder& encoder, StepId end);
  /// For the work that has what was last recorded.
  void note_commit(const Submitted& work);
  /// Of a step whose results have their storage.
  void note_launch(StepId id);

  /// A prefetched value is held, so that it is not evicted, until its step takes it.
  void let_go(EntryId value);
  /// Gives up prefetching, and tells whether that has freed anything.
  bool make_way();

 private:
  /// A value is unused from step `first` up to `end`, and has to leave before step `due`.
  struct Eviction {
    EntryId value;
    StepId first;
    StepId due;
    StepId end;
    bool is_backed;
  };

  struct Transfer {
    std::weak_ptr<Storage> storage;
    EntryId value;
    StepId next_use;
    Buffer target = {};
    std::size_t sent_bytes = 0;
    bool is_aboard = false;  ///< Of the stage at hand.
    /// It waits for the source and for every piece, and so has any error of theirs.
    std::optional<CommandBuffer> arrival = {};
  };

  void foresee_evictions(const Device& device);
  [[nodiscard]] bool may_prefetch(const Device& device, std::size_t size_bytes, StepId now,
                                  StepId use) const;
  void record_prefetches(Encoder& encoder, StepId end, std::size_t budget);
  void record_write_backs(Encoder& encoder, StepId end, std::size_t budget);
  /// Returns how many bytes it has sent.
  static std::size_t send(Encoder& encoder, Transfer& transfer, const Storage::Copy& from,
                          std::size_t most_bytes);
  /// Whether it has ended.
  static bool arrive(Transfer& transfer, const Submitted& work);

  const Tape& tape_;
  const Plan& plan_;
  const Uses& uses_;
  const std::vector<bool>& stays_on_host_;
  bool prefetches_ = true;
  std::list<Transfer> uploads_;
  std::vector<StepId> shortages_;                ///< The steps before which any is due.
  std::vector<Eviction> evictions_;              ///< The first to fall idle is last.
  std::multimap<StepId, Transfer> write_backs_;  ///< Of those that are idle, by when they are due.
};

}  // namespace ferrule::detail
