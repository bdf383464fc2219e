#include "plan/rolling.h"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_set>

#include "base/environment.h"
#include "base/recent_cache.h"
#include "base/sizes.h"
#include "kernels/program.h"
#include "plan/index_checks.h"
#include "plan/loops/roller.h"
#include "plan/loops/turns.h"
#include "runtime/device_scope.h"
#include "runtime/device_state.h"

namespace ferrule::detail {
namespace {

using Source = Repeat::Source;

/// What rolling may keep beyond the values that are used.
constexpr std::size_t most_wasted_bytes = mebibyte;
/// With more, planning every turn takes longer than any way of running them.
constexpr std::int64_t most_unrolled_entries = 50'000;

/// What can be said of a repeat before its body is made.
struct Survey {
  Survey(const Tape& tape, const Repeat& repeat) {
    for (int position = 0; position < repeat.period(); ++position) {
      const EntryId id = repeat.at(0, position);
      const Node& node = tape.node(id);
      const Repeat::Position& own = repeat.positions[position];
      size += node.size;
      size_bytes += 2 * node.size_bytes();
      if (own.first_use < repeat.turns - Repeat::reach) {
        size_bytes += 2 * node.size_bytes() * repeat.turns;
        wasted_bytes += node.size_bytes() * std::max(repeat.turns - 2 * own.use_count, 0);
      }
      fuses_across_turns &= node.kind == Kind::Map;
      for (std::size_t i = 0; i < own.sources.size(); ++i) {
        const Node& input = tape.node(tape.inputs(id)[i]);
        fuses_across_turns &= own.sources[i].is != Source::Is::Earlier || !is_view(input.kind);
      }
    }
  }

  std::int64_t size = 0;
  std::size_t size_bytes = 0;  ///< More than it will need.
  std::size_t wasted_bytes = 0;
  bool fuses_across_turns = true;
};

/// A loop has one index check, so a fault would spoil the arrays that are held from before it.
bool could_spoil_held_arrays(const Tape& tape, const Repeat& repeat) {
  const auto period = static_cast<std::size_t>(repeat.period());
  const auto turns = std::span(repeat.entries).last(period * repeat.turns);
  return std::ranges::any_of(turns.last(period),
                             [&](EntryId id) { return has_index_check(tape, id); }) &&
         std::ranges::any_of(turns.first(turns.size() - period),
                             [&](EntryId id) { return tape[id].is_held; });
}

/// Large turns that carry no state are better off as siblings, which share their loads.
bool has_large_independent_turns(const Subgraph& loop, const Survey& survey) {
  constexpr std::int64_t most_elements = 1 << 20;
  return loop.device != cpu && loop.state_count == 0 && survey.size > most_elements;
}

bool gains(const Node& scan) {
  // Threads may outlive static destructors.
  static const auto& known = *new RecentCache<std::uint64_t, bool>(128);
  const Subgraph& subgraph = *scan.subgraph();
  return known.get(subgraph.identity, [&] {
    const Loop loop(subgraph, subgraph.body());
    Frame frame{.places = {}, .strides = {}, .input_count = scan.inputs.size()};
    for (const Array& input : scan.inputs) frame.strides.push_back(input.strides());
    for (const ArraySpec& result : subgraph.results)
      frame.strides.push_back(contiguous_strides(result.shape));
    frame.places.resize(frame.strides.size());
    return subgraph.device == cpu ? gains_on_cpu(loop, frame) : gains_on_gpu(loop, frame);
  });
}

class Rolling {
 public:
  explicit Rolling(const Tape& tape)
      : tape_(tape),
        stacks_(tape),
        replacements_(tape.size(), Array(nullptr)),
        is_rolled_(tape.size()) {}

  bool try_to_roll(const Repeat& repeat) {
    const Survey survey(tape_, repeat);
    const DeviceId device = tape_.node(repeat.at(0, 0)).device;
    const std::int64_t entries = std::int64_t{repeat.turns} * repeat.period();
    const bool is_vast = entries > most_unrolled_entries;
    // One fused kernel then takes many turns, which is the best that a CPU can do.
    const bool fuses_well = survey.fuses_across_turns &&
                            (device == cpu || entries < std::int64_t{4} * max_program_instructions);
    // Fitting can do more with ordinary nodes.
    if (survey.wasted_bytes > most_wasted_bytes ||
        survey.size_bytes > Device::get(device).state().allocator.room() / 4 ||
        (!has_rolled_ && (repeat.declined_size == survey.size || fuses_well)) ||
        could_spoil_held_arrays(tape_, repeat))
      return false;
    const DeviceScope scope(device);
    const std::optional<RolledRepeat> rolled = roll_repeat(tape_, repeat, stacks_);
    const Node* scan = rolled ? rolled->scan : nullptr;
    const auto is_quicker = [&] {
      return !has_large_independent_turns(*scan->subgraph(), survey) && gains(*scan);
    };
    if (scan == nullptr || scan->subgraph()->needs_host ||
        !(rolled->reads_stacks || (!fuses_well && (is_vast || is_quicker())))) {
      repeat.declined_size = survey.size;
      return false;
    }
    if (debug_enabled())
      debug_log(fmt::format("rolled {} turns of {} ops", repeat.turns, repeat.period()));
    for (const auto& [id, value] : rolled->last_values) replacements_[id] = value;
    for (const auto& [stack, rows] : rolled->stacks) stacks_.add(stack, rows);
    for (const EntryId id : std::span(repeat.entries).last(entries)) is_rolled_[id] = true;
    note_reads(*scan);
    return has_rolled_ = true;
  }

  /// Gives each rolled entry that is still needed its place in a loop's results.
  void replace() {
    for (EntryId id = tape_.size(); id-- > 0;) {
      if (!is_needed(id)) continue;
      Node& node = tape_.node(id);
      if (is_rolled_[id]) {
        const bool is_row = replacements_[id].node() == nullptr;
        if (!is_row) note_reads(*replacements_[id].node());
        node.stand_for(is_row ? stacks_.row(id) : replacements_[id]);
      } else if (!join_runs(id)) {
        for (const EntryId input : tape_.inputs(id)) is_read_[input] = true;
      }
    }
  }

 private:
  [[nodiscard]] bool is_needed(EntryId id) const { return is_read_[id] || tape_[id].is_held; }

  /// Finds the entries that new nodes read.
  void note_reads(const Node& root) {
    std::vector<const Node*> stack{&root};
    std::unordered_set<const Node*> seen;
    while (!stack.empty()) {
      const Node* node = stack.back();
      stack.pop_back();
      if (node->entry < tape_.size() && &tape_.node(node->entry) == node) {
        is_read_[node->entry] = true;
      } else if (seen.insert(node).second) {
        for (const Array& input : node->inputs) stack.push_back(input.node());
      }
    }
  }

  /// A concatenation of a loop's values takes them from their stack in one piece.
  bool join_runs(EntryId id) {
    const std::span<const EntryId> parts = tape_.inputs(id);
    Node& node = tape_.node(id);
    const auto is_stacked = [&](EntryId part) { return stacks_.has(part); };
    if (tape_[id].kind != Kind::Concatenate || node.shape.size() == max_rank ||
        std::ranges::count_if(parts, is_stacked) < 2)
      return false;
    const DeviceScope scope(node.device);
    const int axis = node.as<ConcatenateAttributes>().axis;
    Arrays runs = stacks_.runs(parts);
    for (Array& run : runs) run = joined_along(run, axis);
    const Array joined = make_concatenate(runs, axis, node.device);
    note_reads(*joined.node());
    node.stand_for(joined);
    return true;
  }

  const Tape& tape_;
  Stacks stacks_;
  // For each entry.
  Arrays replacements_;
  std::vector<bool> is_rolled_;
  std::vector<bool> is_read_ = std::vector<bool>(tape_.size());
  bool has_rolled_ = false;
};

thread_local ScalarLog* scalar_log = nullptr;

}  // namespace

ScalarLog::ScalarLog() : outer_(std::exchange(scalar_log, this)) {}
ScalarLog::~ScalarLog() { scalar_log = outer_; }
ScalarLog* ScalarLog::current() { return scalar_log; }

bool roll(Tape& tape, const Repeats& repeats) {
  if (tape.fusion() == Fusion::Off || tape.spills() || tape.has_traced_nodes()) return false;
  {
    Rolling rolling(tape);
    bool has_rolled = false;
    for (const Repeat& repeat : repeats) has_rolled |= rolling.try_to_roll(repeat);
    if (!has_rolled) return false;
    rolling.replace();
  }
  tape.rerecord();
  return true;
}

}  // namespace ferrule::detail
