#include "plan/fusion/horizontal.h"

#include <algorithm>
#include <array>

#include "base/recurrence_shape.h"
#include "plan/fusion/anchors.h"

namespace ferrule::detail {
namespace {

/// How many unlike steps a small one may pass.
constexpr std::size_t farthest_move = 8;
constexpr std::size_t longest_run = 64;

/// The kernels of what a matmul has taken in.
std::array<const FusedKernel*, 3> programs_of(const Step& step) {
  const MatmulFusion fusion = step.anchor ? step.anchor->outline() : MatmulFusion{};
  return {fusion.epilogue.kernel, fusion.prologues[0].kernel, fusion.prologues[1].kernel};
}

class HorizontalFusion {
 public:
  HorizontalFusion(const Tape& tape, const Values& values, std::vector<Step>& steps,
                   std::vector<Guard>& guards)
      : tape_(tape),
        values_(values),
        steps_(steps),
        guards_(guards),
        is_pending_(tape.size()),
        read_in_run_(tape.size(), SIZE_MAX),
        side_outputs_(tape.size(), no_entry) {
    for (const Step& step : steps) {
      if (is_composite<AttentionLogsumexpParameters>(step.root) ||
          is_composite<RecurrenceParameters>(step.root)) {
        const EntryId main = values[tape.inputs(step.root).back()].value;
        if (is_side_output(step.root, main)) side_outputs_[main] = step.root;
      }
      for (const EntryId value : step.writes) is_pending_[value] = true;
    }
  }

  void run() {
    for (std::size_t first = 0, end = 0; first < steps_.size(); first = end) {
      end = first + 1;
      note_reads(steps_[first], first);
      if (bring_side_output(first)) {
        link(steps_[end++], Step::Link::SideOutput, first);
      } else if (steps_[first].device != cpu || steps_[first].fused) {
        end = gather_like(first);
      }
      for (std::size_t id = first; id < end; ++id) {
        steps_[id].run_length = static_cast<int>(end - first);
        steps_[id].last_of_run = static_cast<StepId>(end - 1);
        for (const EntryId value : steps_[id].writes) is_pending_[value] = false;
      }
    }
  }

 private:
  [[nodiscard]] Kind kind_of(const Step& step) const { return tape_[step.root].kind; }

  template <typename Parameters>
  [[nodiscard]] bool is_composite(EntryId id) const {
    return tape_[id].kind == Kind::Composite && tape_.node(id).composite<Parameters>() != nullptr;
  }

  /// See Note [Attention's logsumexp] and Note [Recurrences].
  [[nodiscard]] bool is_side_output(EntryId id, EntryId main) const {
    const auto* recurrence = tape_.node(id).composite<RecurrenceParameters>();
    if (recurrence == nullptr) return is_composite<AttentionParameters>(main);
    return recurrence->part == RecurrencePart::Outputs && is_composite<RecurrenceParameters>(main);
  }

  /// Moves a step's side output to just after it.
  bool bring_side_output(std::size_t id) {
    const EntryId root = steps_[id].root;
    if (side_outputs_[root] == no_entry) return false;
    const auto next = steps_.begin() + id + 1;
    const auto found = std::find_if(
        next, steps_.end(), [&](const Step& step) { return step.root == side_outputs_[root]; });
    const auto must_wait = [&](EntryId value) { return value != root && is_pending_[value]; };
    if (found->device != steps_[id].device ||
        std::any_of(found->reads.begin(), found->reads.end(), must_wait))
      return false;
    std::rotate(next, found, found + 1);
    return true;
  }

  [[nodiscard]] bool is_one_launch(const Step& step) const {
    return step.fused && !step.fused->is_piecewise && kind_of(step) != Kind::Scan;
  }

  [[nodiscard]] bool are_alike(const Step& a, const Step& b) const {
    if (programs_of(a) != programs_of(b)) return false;
    if (a.fused || b.fused)
      return is_one_launch(a) && is_one_launch(b) && a.fused->kernel == b.fused->kernel;
    const Node& one = tape_.node(a.root);
    const Node& other = tape_.node(b.root);
    return (kind_of(a) == Kind::Matmul || kind_of(a) == Kind::Composite) &&
           kind_of(a) == kind_of(b) && a.device == b.device && op_name(one) == op_name(other) &&
           one.dtype == other.dtype;
  }

  /// Either answer is guarded: moving a large step could raise the peak.
  bool is_small(const Step& step) {
    Guard guard{Guard::Test::Small, step.fused ? step.fused->domain : step.root};
    guard.expected = guard.evaluate(tape_);
    if (guard.expected || !std::exchange(has_large_guard_, true)) guards_.push_back(guard);
    return guard.expected;
  }

  /// Whether it can go before the steps from `first` on, and still work in place if it must.
  [[nodiscard]] bool may_move(std::size_t id, std::size_t first) const {
    const Step& step = steps_[id];
    const auto is_pending = [&](EntryId value) { return is_pending_[value]; };
    if (std::any_of(step.reads.begin(), step.reads.end(), is_pending)) return false;
    if (kind_of(step) != Kind::SliceUpdate && kind_of(step) != Kind::Scatter)
      return side_outputs_[step.root] == no_entry;
    const EntryId updated = values_[tape_.inputs(step.root).front()].value;
    return std::none_of(&steps_[first], &steps_[id], [&](const Step& earlier) {
      return std::find(earlier.reads.begin(), earlier.reads.end(), updated) != earlier.reads.end();
    });
  }

  std::size_t gather_like(std::size_t first) {
    std::size_t end = first + 1;
    for (std::size_t id = end;
         id < steps_.size() && id - end <= farthest_move && end - first < longest_run; ++id) {
      if (!are_alike(steps_[first], steps_[id]) || !may_move(id, first)) continue;
      if (end == first + 1 && !is_small(steps_[first])) break;
      if (!is_small(steps_[id])) continue;
      std::rotate(&steps_[end], &steps_[id], &steps_[id] + 1);
      link(steps_[end++], Step::Link::Horizontal, first);
    }
    return end;
  }

  void link(Step& step, Step::Link link, std::size_t first) {
    step.link = link;
    const auto is_shared = [&](const Donation& donation) {
      return read_in_run_[values_[donation.input].value] == first;
    };
    step.donations.resize(std::remove_if(step.donations.begin(), step.donations.end(), is_shared) -
                          step.donations.begin());
    note_reads(step, first);
  }

  void note_reads(const Step& step, std::size_t first) {
    for (const EntryId value : step.reads) read_in_run_[value] = first;
  }

  const Tape& tape_;
  const Values& values_;
  std::vector<Step>& steps_;
  std::vector<Guard>& guards_;
  bool has_large_guard_ = false;
  // For each entry.
  std::vector<bool> is_pending_;          ///< No earlier run writes it.
  std::vector<std::size_t> read_in_run_;  ///< The first step of the latest such run.
  std::vector<EntryId> side_outputs_;
};

}  // namespace

void fuse_horizontally(const Tape& tape, const Values& values, std::vector<Step>& steps,
                       std::vector<Guard>& guards) {
  HorizontalFusion(tape, values, steps, guards).run();
}

}  // namespace ferrule::detail
