// A plan that is bound to sizes, for evals that come again.
//
// Note [Executables]
// An executable belongs to a tape as it is first recorded, the *source*. It has a copy of that
// graph as it was after all rewriting, the *shadow*, and what the shadow's steps recorded. A later
// tape with the same key is not rewritten or planned. It lends its inputs to the shadow, which runs
// in the plan's ordinary stages, and gives the held nodes their values.
//
// A size, an offset or a scalar that differs is copied into the shadow, and the steps that see it
// are bound again. The guards and the rules that declined are then asked anew. An entry near a
// rewrite that did apply is *fixed*: if it differs, the eval is rewritten after all, and the tape
// that this gives may be the source of another executable. The scalars that rolling has gathered
// into a sequence are not fixed, as a sampler's random keys and a solver's times change.
//
// An executable holds no buffer between runs. It allocates what the plan alone would, in the same
// order, so the limit and `predict` need not know of it. It runs only where its plan fits,
// and if that was fitted, only with about the room that it was fitted to. If it fails all the same,
// the rest of the shadow is cloned under the held nodes, so the graph is whole.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <vector>

#include "plan/executable/bound_steps.h"
#include "plan/executable/origins.h"
#include "plan/executable/skeleton.h"
#include "plan/execute/running.h"
#include "plan/fit/fitting.h"
#include "plan/rewrite/rewrite.h"

namespace ferrule::detail {

/// Unwinds an eval whose executable needed more than it had measured. The graph is whole.
struct NeedsFitting {};

/// For one thread at a time.
class Executable final : Repetition {
 public:
  /// `tape` has been rewritten for the plan, and has not run.
  Executable(Origins origins, const Tape& tape, const FittedPlan& fitted);

  [[nodiscard]] EntryId size() const { return shadow_.size(); }
  [[nodiscard]] std::size_t source_size() const { return origins_.is_fixed.size(); }
  /// Whether a traced graph that it was made for is gone, so that it can never run again.
  [[nodiscard]] bool is_obsolete() const;
  /// In how many entries a source with its key differs. None if any of those is fixed.
  std::optional<std::size_t> compare(const SourceGraph& source);
  /// The same for the graph of `targets`, which `source` gets if it has the skeleton.
  std::optional<std::size_t> match(const Skeleton& skeleton, std::span<const Array> targets,
                                   SourceGraph& source);

  /// After either. False, with the source as it was, if the plan no longer holds or has no room.
  bool run(const SourceGraph& source, Commit mode);

  /// Whether `run` declined only because an entry has changed for the first time, though a rule may
  /// have looked further than `reach_of_rules`. The eval then goes the long way, and shows it the
  /// result.
  [[nodiscard]] bool awaits_audit() const { return awaits_audit_; }
  /// Whether the planned tape is as the shadow has become.
  bool passes_audit(const Tape& planned);
  /// For an executable whose rules have failed an audit.
  void fix_all_entries() { std::ranges::fill(origins_.is_fixed, 1); }

 private:
  [[nodiscard]] bool has_measured_room() const;
  void run_shadow(Commit mode);
  [[nodiscard]] std::optional<Arrays> gather_scalars() const;
  void apply_changes();
  [[nodiscard]] bool is_still_planned(bool was_verified);
  void borrow(const Arrays& gathered);
  void give_back();
  void restore_graph();
  void clear();
  [[nodiscard]] Node* held_node(EntryId id) const;
  [[nodiscard]] std::shared_ptr<Storage> storage_of(EntryId id) const;

  void encode(const Binding& binding, StepId first, StepId end) override;
  void set_evaluated(EntryId id, std::shared_ptr<Storage> storage) override;
  void release(StepId end) override;
  [[nodiscard]] std::vector<EntryId> suspects_of_checks() const override;

  Origins origins_;
  Tape shadow_;
  const std::shared_ptr<const Plan> plan_;
  const std::vector<RuleMatch> declined_;
  BoundSteps steps_;
  std::vector<EntryId> inputs_;
  /// An input that the source lends.
  struct Loan {
    EntryId input;
    EntryId origin;
    const Storage* last = nullptr;  ///< What it borrowed last, if the source went on holding that.
  };
  std::vector<Loan> loans_;
  /// The entries that may have storage, each with the step after which it has none.
  std::vector<std::pair<StepId, EntryId>> releases_;
  std::vector<EntryId> checked_;  ///< Those that may have an index check of their own.
  std::vector<EntryId> held_;     ///< Of the source, but for its inputs.
  std::vector<EntryId> customs_;  ///< Those that come from the source.
  /// For each entry: whether the cut into stages may depend on its layout.
  std::vector<bool> shapes_stages_;
  std::optional<RoughNeed> need_;
  std::optional<std::size_t> measured_bytes_;  ///< Only while the sizes are the first ones.
  std::size_t measured_limit_;                 ///< With spilling on, all of it is room.
  /// If it was fitted: with this much room, a better plan would be found.
  const std::optional<std::size_t> ample_bytes_;
  bool is_verified_ = true;
  std::vector<std::uint8_t> is_audited_;  ///< For each entry of the source.
  bool needs_audit_ = false;
  bool awaits_audit_ = false;  ///< Since the last comparison.
  /// What is asked again after a change of these entries of the source.
  struct Questions {
    std::vector<EntryId> changed;
    std::vector<const Guard*> guards;
    std::vector<RuleMatch> matches;
  } questions_;

  // For one run.
  const SourceGraph* source_ = nullptr;
  std::vector<EntryId> changed_;  ///< Of the source.
  std::vector<std::uint8_t> owns_storage_;
  std::size_t released_ = 0;
};

}  // namespace ferrule::detail
