// Cutting a plan into stages, and giving each its memory: for a run, or for a dry run.
//
// Note [Stages]
// A stage is a run of steps on one device, in one command buffer. It gets its inputs onto the
// device, all its memory and all its kernels before anything runs, or fails with nothing run and
// nothing overwritten. Once committed, its outputs are evaluated and let go of their inputs. An
// input is overwritten only by its last reader. So a failed eval leaves a smaller graph that is
// still whole, and trying again plans only the rest.
#pragma once

#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "plan/execute/binding.h"
#include "plan/plan.h"
#include "runtime/memory/allocator.h"

namespace ferrule::detail {

class Stager {
  struct Layout;

 public:
  /// What one run of a plan can leave to the next.
  struct Memory {
    /// How the stages were laid out, by their first steps. They hold only for the same sizes.
    std::unordered_map<StepId, std::shared_ptr<const Layout>> layouts;
    // For each entry. They are only spared from being made again.
    std::vector<std::int32_t> slot_of;
    std::vector<Location> places;
  };

  Stager(const Tape& tape, const Plan& plan, Memory* memory = nullptr);
  Stager(const Stager&) = delete;
  Stager& operator=(const Stager&) = delete;
  virtual ~Stager() = default;

  enum class Length : std::uint8_t { OneStep, ManySteps };
  void run(Length length);

 protected:
  /// Memory that one value has after another, as steps work in place.
  struct Slot {
    Storage::Copy copy;  ///< It has a buffer from the start only if it is an input's.
    std::size_t size_bytes;
    bool may_overwrite;
    bool is_input = true;
    EntryId value = no_entry;  ///< The last to have it.
    StepId first_step = 0;
    bool has_changed_hands = false;
    // The rest is set once the steps are chosen.
    bool is_temporary = false;
    bool is_cold = false;
  };

  /// Before any input is asked for.
  virtual void begin_stage(const Device& /*device*/) {}
  /// Whether an evaluated value would have to be fetched.
  [[nodiscard]] virtual bool is_away(const Device& device, EntryId value) const = 0;
  virtual Slot bring(const Device& device, EntryId value) = 0;
  virtual Buffer allocate(const Device& device, const Request& request) = 0;
  /// Gives the stage's outputs their storage. If it throws OutOfMemory, nothing has run.
  virtual void launch(const Device& device) = 0;
  /// Once the stage has let go of its memory. It has no steps if it is to be tried again.
  virtual void end_stage() = 0;
  /// Whether a single step that has failed may be tried again.
  virtual bool make_way() { return false; }

  /// Calls `visit(value, slot)` for each value that leaves the stage with memory of its own.
  template <typename Visit>
  void for_each_output(const Step& step, Visit visit) {
    for (const EntryId value : step.writes) {
      Slot& slot = slots_[slot_of_[value]];
      if (slot.value == value && !slot.is_temporary && outlives_stage(value)) visit(value, slot);
    }
  }
  [[nodiscard]] bool may_fail(StepId id) const;
  [[nodiscard]] Binding binding(Encoder& encoder) const;
  [[nodiscard]] std::span<const Slot> slots() const { return slots_; }

  const Tape& tape_;
  const Plan& plan_;
  // The stage at hand has the steps from `first_` up to `end_`.
  StepId first_ = 0;
  StepId end_ = 0;

 private:
  static constexpr std::int32_t none = -1;

  [[nodiscard]] bool keeps_layouts() const { return &memory_ != &own_memory_; }
  [[nodiscard]] bool runs_alone(StepId id) const;
  bool reuse_layout(const Device& device);
  void keep_layout();
  Slot bring_input(const Device& device, EntryId value);
  void choose_steps(const Device& device, StepId limit);
  [[nodiscard]] SmallVector<Donation, 2> choose_donations(StepId id) const;
  void add_slot(Slot slot, EntryId value, StepId step);
  void occupy(std::int32_t slot, EntryId value);
  [[nodiscard]] bool outlives_stage(EntryId value) const;
  void lay_out_arena();
  void allocate_slots(const Device& device);
  bool is_cold(const Slot& slot);
  void clear_stage();

  struct Brought {
    EntryId value;
    bool may_overwrite;
  };

  Memory own_memory_;
  Memory& memory_;
  std::vector<Slot> slots_;
  std::vector<Brought> brought_;  ///< For each slot of an input. Only if layouts are kept.
  std::size_t arena_bytes_ = 0;
  std::vector<EntryId> placed_;

  std::optional<bool> writes_much_;  ///< Whether the results outgrow the caches, once that matters.
  std::vector<std::int32_t>& slot_of_ = memory_.slot_of;
  std::vector<Location>& places_ = memory_.places;
};

}  // namespace ferrule::detail
