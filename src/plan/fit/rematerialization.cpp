// Rematerialization: computing values again instead of keeping them. It is checkpointing, with
// nothing asked of the user.
//
// The steps before the peak are cut into *segments*, at places that few bytes cross. What crosses
// is kept as a checkpoint. Any other value of a segment is let go, and its later users get a clone
// that is computed from the checkpoints. A clone is nowhere in the order, so the tape lists it just
// before its first user.
#include <fmt/format.h>

#include <algorithm>

#include "base/environment.h"
#include "graph/trace.h"
#include "plan/fit/remedies.h"

namespace ferrule::detail {
namespace {

constexpr int most_segments = 64;

/// For each value, the first step that computes it. One that is duplicated then has a clone for its
/// late users, like any other.
std::vector<StepId> first_steps(const Round& round) {
  const Plan& plan = round.plan;
  std::vector<StepId> steps = plan.step_of;
  for (EntryId id = round.tape.size(); id-- > 0;) {
    if (plan.value_of[id] != id || steps[id] < 0) continue;
    for (const EntryId input : round.tape.inputs(id)) {
      const EntryId value = plan.value_of[input];
      steps[value] = std::min(steps[value], steps[id]);
    }
  }
  return steps;
}

class Rematerializer {
 public:
  Rematerializer(Round& round, StepId peak)
      : round_(round),
        tape_(round.tape),
        plan_(round.plan),
        peak_(peak),
        step_of_(first_steps(round)),
        last_early_use_(step_of_),
        is_total_(tape_.size()),
        crossing_(peak + 1),
        waiting_(peak + 1) {
    for (EntryId id = 0; id < tape_.size(); ++id) {
      const Kind kind = tape_[id].kind;
      if (kind == Kind::Alias || kind == Kind::SliceUpdate) is_total_[plan_.value_of[id]] = true;
    }
    for (StepId id = 0; id <= peak; ++id) {
      for (const EntryId value : plan_.steps[id].reads) last_early_use_[value] = id;
    }
    for (StepId id = 0; id < peak; ++id) {
      waiting_[id + 1] = waiting_[id];
      for (const EntryId value : plan_.steps[id].writes) {
        const auto bytes = static_cast<std::int64_t>(round.stored_bytes(value));
        if (can_repeat(value) && waits(value)) waiting_[id + 1] += bytes;
        crossing_[id + 1] += bytes;
        if (last_early_use_[value] < peak) crossing_[last_early_use_[value] + 1] -= bytes;
      }
      crossing_[id + 1] += crossing_[id];
    }
  }

  bool run() {
    std::vector<Segment> best;
    std::int64_t best_gain = 0;
    for (int count = 1; count <= most_segments; count *= 2) {
      std::vector<Segment> segments = cut_into(count);
      // One of them is there again while it is computed.
      std::int64_t gain = 0;
      std::int64_t largest = 0;
      for (const Segment& segment : segments) {
        gain += segment.saved;
        largest = std::max(largest, segment.saved);
      }
      gain -= largest - largest / 4;
      if (gain <= best_gain) continue;
      best_gain = gain;
      best = std::move(segments);
    }
    if (best.empty()) return false;

    // The earliest wait the longest.
    const auto excess = static_cast<std::int64_t>(round_.needs[peak_] - round_.limit);
    segment_of_.assign(peak_, nullptr);
    std::int64_t saved = 0;
    for (const Segment& segment : best) {
      if (saved > excess + excess / 8) break;
      saved += segment.saved;
      std::fill(segment_of_.begin() + segment.first, segment_of_.begin() + segment.end, &segment);
    }
    return rewire();
  }

 private:
  struct Segment {
    StepId first;
    StepId end;
    std::int64_t saved = 0;
  };

  [[nodiscard]] bool waits(EntryId value) const { return plan_.values[value].last_use > peak_; }
  [[nodiscard]] bool can_repeat(EntryId value) const {
    return !plan_.values[value].is_kept && tape_[value].kind != Kind::Result && !is_total_[value] &&
           last_early_use_[value] < peak_;
  }
  /// Whether the clones of this segment read a clone of the value.
  [[nodiscard]] bool is_repeated(EntryId value, const Segment& segment) const {
    return step_of_[value] >= segment.first && last_early_use_[value] < segment.end &&
           can_repeat(value);
  }

  /// Those that save anything.
  [[nodiscard]] std::vector<Segment> cut_into(int count) const {
    const auto step_at = [&](std::int64_t bytes) {
      return static_cast<StepId>(std::lower_bound(waiting_.begin(), waiting_.end(), bytes) -
                                 waiting_.begin());
    };
    const std::int64_t share = waiting_.back() / count;
    std::vector<Segment> segments;
    std::vector<bool> is_charged(tape_.size());
    StepId first = 0;
    for (int i = 1; i <= count && first < peak_; ++i) {
      StepId end = peak_;
      if (i < count) {
        const StepId low = std::clamp(step_at(i * share - share / 2), first + 1, peak_);
        const StepId high = std::clamp(step_at(i * share + share / 2), low, peak_);
        end = std::min_element(crossing_.begin() + low, crossing_.begin() + high + 1) -
              crossing_.begin();
      }
      Segment segment{std::exchange(first, end), end};
      segment.saved = saving_of(segment, is_charged);
      if (segment.saved > 0) segments.push_back(segment);
    }
    return segments;
  }

  /// Less the checkpoints that would not be alive at the peak anyway.
  std::int64_t saving_of(const Segment& segment, std::vector<bool>& is_charged) const {
    std::int64_t saved = 0;
    std::vector<bool> is_needed(segment.end - segment.first);
    for (StepId id = segment.end; id-- > segment.first;) {
      for (const EntryId value : plan_.steps[id].writes) {
        if (!waits(value) || !is_repeated(value, segment)) continue;
        saved += round_.stored_bytes(value);
        is_needed[id - segment.first] = true;
      }
      if (!is_needed[id - segment.first]) continue;
      for (const EntryId value : plan_.steps[id].reads) {
        if (is_repeated(value, segment)) {
          is_needed[step_of_[value] - segment.first] = true;
        } else if (!round_.is_alive(value, peak_) && !is_charged[value]) {
          is_charged[value] = true;
          saved -= round_.stored_bytes(value);
        }
      }
    }
    return saved;
  }

  /// The chosen segment that repeats this entry's value, if any does.
  [[nodiscard]] const Segment* home_of(EntryId id) const {
    const EntryId value = plan_.value_of[id];
    const StepId step = step_of_[value];
    const Segment* segment = step >= 0 && step < peak_ ? segment_of_[step] : nullptr;
    return segment != nullptr && is_repeated(value, *segment) ? segment : nullptr;
  }

  bool rewire() {
    std::vector<bool> is_needed(tape_.size());
    std::vector<std::pair<EntryId, std::size_t>> late_edges;
    for (EntryId id = tape_.size(); id-- > 0;) {
      const std::span<const EntryId> inputs = tape_.inputs(id);
      const Kind kind = tape_[id].kind;
      const bool is_late =
          !is_view(kind) && kind != Kind::Result && step_of_[plan_.value_of[id]] > peak_;
      if (is_needed[id] && plan_.original_of[id] != id) {
        is_needed[plan_.original_of[id]] = true;
        continue;
      }
      for (std::size_t i = 0; i < inputs.size() && (is_late || is_needed[id]); ++i) {
        const Segment* home = home_of(inputs[i]);
        if (home == nullptr || (!is_late && home != home_of(id))) continue;
        is_needed[inputs[i]] = true;
        if (is_late) late_edges.emplace_back(id, i);
      }
    }
    const std::size_t count = std::count(is_needed.begin(), is_needed.end(), true);
    if (count == 0 || 2 * count > round_.nodes_left) return false;
    round_.nodes_left -= 2 * count;
    if (debug_enabled())
      debug_log(fmt::format("to fit the limit, {} ops are rematerialized", count));

    std::vector<Array> clones(tape_.size(), Array(nullptr));
    std::vector<Array> marks(tape_.size(), Array(nullptr));
    for (EntryId id = 0; id < tape_.size(); ++id) {
      if (!is_needed[id]) continue;
      if (plan_.original_of[id] != id) {
        clones[id] = clones[plan_.original_of[id]];
        continue;
      }
      SmallVector<Array, 4> inputs;
      for (const EntryId input : tape_.inputs(id)) {
        const bool is_checkpoint = home_of(input) != home_of(id);
        // Or the planner would merge each clone with its original.
        if (is_checkpoint && marks[input].node() == nullptr)
          marks[input] = make_mark(tape_[input].array, Mark::Barrier);
        inputs.push_back(is_checkpoint ? marks[input] : clones[input]);
      }
      clones[id] = clone_of(tape_.node(id), inputs);
    }
    for (const auto& [id, index] : late_edges)
      tape_.node(id).inputs[index] = clones[tape_.inputs(id)[index]];
    return true;
  }

  Round& round_;
  const Tape& tape_;
  const Plan& plan_;
  const StepId peak_;
  const std::vector<StepId> step_of_;
  std::vector<StepId> last_early_use_;  ///< For each entry, up to the peak.
  /// For each entry: whether it may hold the results of chunks, all of which a clone would repeat.
  std::vector<bool> is_total_;
  std::vector<std::int64_t> crossing_;  ///< Into each step, for a use up to the peak.
  std::vector<std::int64_t>
      waiting_;  ///< For a use after the peak, of what is made before each step.
  std::vector<const Segment*> segment_of_;  ///< For each step before the peak.
};

}  // namespace

bool rematerialize_after(Round& round, StepId step) { return Rematerializer(round, step).run(); }

}  // namespace ferrule::detail
