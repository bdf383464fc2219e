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

  /// For each entry, whether a step that sees any of these sees it too.
  [[nodiscard]] std::vector<bool> surroundings(std::span<const EntryId> entries);

  /// As `encode_steps`.
  void encode(const Binding& binding, StepId first, StepId end);

 private:
  /// An entry that binding looks at. Of a value that is only read, it sees just the layout.
  struct Seen {
    EntryId entry;
    bool is_read;
  };

  /// What a kernel can tell of an operand's place.
  struct Place {
    bool operator==(const Place&) const = default;

    std::size_t size_bytes = 0;
    std::uint8_t misalignment = 0;  ///< No kernel gains from more than 256.
    bool is_settled = false;
    bool is_cold = false;
  };

  struct Recorded {
    Excerpt excerpt;
    std::vector<Place> places;
    std::vector<bool> donations;
    Words signature;
    std::size_t scratch_bytes = 0;
    std::uint64_t update_copies = 0;
    mutable std::uint64_t held_by = 0;  ///< The last stage to hold it.
  };

  struct Twins {
    int count = 0;
    std::shared_ptr<const Recorded> latest;
  };

  struct Part {
    StepId first;
    StepId end;
    bool is_repeatable = true;
    std::uint64_t recorded_at = 0;
    std::shared_ptr<const Recorded> recorded = {};
    SmallVector<std::int32_t, 8> operands = {};  ///< Among the stage's values.
    Twins* twins = nullptr;
    std::vector<Seen> seen = {};
    std::vector<Donation> donations = {};  ///< Between values.
  };

  struct Stage {
    StepId end = 0;
    std::vector<Part> parts;
    std::vector<EntryId> values;
    std::vector<Place> places;  ///< Of each value, in the last run.
  };

  /// Leaves each entry's place in the result in `numbers_`.
  std::vector<Seen> survey(StepId first, StepId end);
  Stage make_stage(StepId first, StepId end);
  Twins& twins_of(const Part& part);
  bool bind_values(const Binding& binding, Stage& stage);
  [[nodiscard]] bool suits(const Recorded& recorded, const Binding& binding, const Stage& stage,
                           const Part& part) const;
  void encode_part(const Binding& binding, const Stage& stage, Part& part,
                   bool have_places_changed);
  Excerpt::Operands operands_of(Encoder& encoder, const Part& part, std::size_t scratch_bytes);
  void bind_and_keep(const Binding& binding, const Stage& stage, Part& part);

  const Tape& tape_;
  const Plan& plan_;
  std::uint64_t now_ = 1;
  std::uint64_t stages_encoded_ = 0;
  std::vector<std::uint64_t> changed_at_;  ///< For each step.
  std::map<StepId, Stage> stages_;         ///< By their first steps.
  /// For each entry, the steps that see it, and whether as `Seen::is_read`.
  std::vector<SmallVector<std::pair<StepId, bool>, 2>> viewers_;
  std::map<std::vector<std::int32_t>, Twins> twins_;  ///< By their graphs.

  // Working memory.
  std::vector<std::int32_t> numbers_;
  Words signature_;
  std::vector<BoundArg> bases_;  ///< Of the stage's values, and then of the scratch space.
  std::vector<const BoundArg*> operands_;
};

}  // namespace ferrule::detail
