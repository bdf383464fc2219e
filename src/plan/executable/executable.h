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
// rewrite that did apply is *fixed*: if it differs, the eval goes the long way.
//
// An executable holds no buffer between runs. It allocates what the plan alone would, in the same
// order, so the limit and `predict` need not know of it. It runs only where its plan fits
// unchanged. If it fails all the same, the rest of the shadow is cloned under the held nodes, so
// the graph is whole.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "plan/executable/bound_steps.h"
#include "plan/executable/origins.h"
#include "plan/executable/signature.h"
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
  /// Whether a traced graph that it was made for is gone, so that it can never run again.
  [[nodiscard]] bool is_obsolete() const;
  /// In how many entries a tape with its key differs. None if any of those is fixed.
  std::optional<std::size_t> compare(const Tape& source);

  /// After `compare`. False, with the source as it was, if the plan no longer holds or has no room.
  bool run(const Tape& source, Commit mode);

 private:
  void run_shadow(Commit mode);
  void apply_changes();
  [[nodiscard]] bool is_still_planned(bool was_verified);
  void borrow();
  void give_back();
  void restore_graph();
  void clear();
  [[nodiscard]] const Array* held_node(EntryId id) const;
  [[nodiscard]] std::shared_ptr<Storage> storage_of(EntryId id) const;

  void encode(const Binding& binding, StepId first, StepId end) override;
  void set_evaluated(EntryId id, std::shared_ptr<Storage> storage) override;
  void release(StepId end) override;
  [[nodiscard]] bool has_index_checks() const override;

  Origins origins_;
  Tape shadow_;
  const std::shared_ptr<const Plan> plan_;
  const std::vector<RuleMatch> declined_;
  BoundSteps steps_;
  std::vector<EntryId> inputs_;
  /// For each of those, the storage that it borrowed last, if the source went on holding it.
  std::vector<const Storage*> borrowed_;
  /// The entries that may have storage, each with the step after which it has none.
  std::vector<std::pair<StepId, EntryId>> releases_;
  bool checks_indices_ = false;
  std::vector<EntryId> held_;     ///< Of the source, but for its inputs.
  std::vector<EntryId> customs_;  ///< Those that come from the source.
  /// For each entry: whether the cut into stages may depend on its layout.
  std::vector<bool> shapes_stages_;
  std::optional<RoughNeed> need_;
  std::optional<std::size_t> measured_bytes_;  ///< Only while the sizes are the first ones.
  bool is_verified_ = true;
  /// What is asked again after a change of these entries of the source.
  struct Questions {
    std::vector<EntryId> changed;
    std::vector<const Guard*> guards;
    std::vector<RuleMatch> matches;
  } questions_;

  // For one run.
  const Tape* source_ = nullptr;
  std::vector<EntryId> changed_;  ///< Of the source.
  std::vector<std::uint8_t> owns_storage_;
  std::size_t released_ = 0;
};

}  // namespace ferrule::detail
