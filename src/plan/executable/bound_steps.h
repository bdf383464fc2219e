// What the steps of a plan recorded, so that they need not be bound again.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "plan/executable/signature.h"
#include "plan/execute/binding.h"
#include "runtime/queue/excerpt.h"

namespace ferrule::detail {

/// A *part* is a step with those that are linked to it. It is bound again only if its entries have
/// changed, or what a kernel can see of its operands' places. Even then it takes the launches of a
/// *twin* that has just been bound: a part whose graph is the same, as in a model's other layers.
class BoundSteps {
 public:
  BoundSteps(const Tape& tape, const Plan& plan);

  /// Before the changes that the next run will meet.
  void begin_run() { ++now_; }
  void note_change(EntryId entry, bool of_layout);

  /// As `encode_steps`.
  void encode(const Binding& binding, StepId first, StepId end);

 private:
  /// An entry that binding looks at. Of a value that is only read, it sees just the layout.
  struct Seen {
    EntryId entry;
    bool is_read;
  };

  struct Recorded {
    std::shared_ptr<const Excerpt> excerpt;
    Words places;
    Words signature;  ///< Only for twins.
    std::size_t scratch_bytes = 0;
    std::uint64_t update_copies = 0;
  };

  struct Twins {
    int count = 0;
    std::shared_ptr<const Recorded> latest;
  };

  struct Part {
    StepId end = 0;
    bool is_repeatable = false;
    std::vector<Seen> seen;
    std::vector<EntryId> operands;
    std::vector<Donation> donations;  ///< Between values.
    Twins* twins = nullptr;
    std::shared_ptr<const Recorded> recorded;
    std::uint64_t recorded_at = 0;
  };

  /// Leaves each entry's place in the result in `numbers_`.
  std::vector<Seen> survey(StepId first, StepId end);
  Part make_part(StepId first, StepId end);
  void encode_part(const Binding& binding, StepId first, Part& part);
  void describe_places(const Binding& binding, const Part& part);
  std::span<const Arg> operands_of(const Binding& binding, const Part& part,
                                   std::size_t scratch_bytes);
  void bind_and_keep(const Binding& binding, StepId first, Part& part);

  const Tape& tape_;
  const Plan& plan_;
  std::uint64_t now_ = 1;
  std::vector<std::uint64_t> changed_at_;  ///< For each step.
  std::vector<Part> parts_;                ///< By their first steps.
  /// For each entry, the steps that see it, and whether as `Seen::is_read`.
  std::vector<SmallVector<std::pair<StepId, bool>, 2>> viewers_;
  std::map<std::vector<std::int32_t>, Twins> twins_;  ///< By their graphs.

  // Working memory.
  std::vector<std::int32_t> numbers_;
  Words places_;
  Words signature_;
  std::vector<Arg> args_;
};

}  // namespace ferrule::detail
