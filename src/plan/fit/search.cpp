#include "plan/fit/search.h"

#include <fmt/format.h>

#include <algorithm>
#include <list>
#include <mutex>

#include "base/environment.h"
#include "base/sizes.h"
#include "graph/file_parts.h"
#include "plan/fit/remedies.h"
#include "plan/interruption.h"
#include "plan/rewrite/expansion.h"
#include "plan/rewrite/rewrite.h"
#include "plan/signing.h"
#include "plan/subgraphs.h"

namespace ferrule::detail {
namespace {

constexpr int most_rounds = 24;
/// See `Attempt::effort_left`.
constexpr std::int64_t effort_for_an_attempt = 400'000;
constexpr std::int64_t effort_for_an_entry = 8;
/// An attempt may also plan the graph so many times.
constexpr std::int64_t plans_for_an_attempt = 40;
constexpr int most_rounds_without_gain = 3;
/// Beyond these, the host's time and memory for the graph outweigh what is saved.
constexpr std::size_t most_added_nodes = 200'000;

/// All that a search depends on and a plan does not, but for scalars and the places of views.
Words words_of(const Tape& tape, const Premises& premises, const Forecast::Memory& memory) {
  Words words{memory.id == cpu ? -1 : memory.id.index};
  for (EntryId id = 0; id < tape.size(); ++id) {
    const Node& node = tape.node(id);
    if (!is_leaf(tape, id)) {
      append_signature(node, tape[id].kind, words);
      continue;
    }
    words.insert(words.end(), node.shape.begin(), node.shape.end());
    words.insert(words.end(), node.layout.strides.begin(), node.layout.strides.end());
    words.push_back(is_aligned(tape[id].array, storage_alignment) ? 1 : 0);
    if (tape[id].kind != Kind::Input) continue;
    const auto originals = premises.originals.find(node.storage.get());
    const long owners =
        node.storage.use_count() - (originals != premises.originals.end() ? originals->second : 0);
    const bool is_away = !tape.spills() && !node.storage->is_on(memory.id);
    words.insert(words.end(),
                 {static_cast<std::int64_t>(node.storage->size_bytes()),
                  tape[id].is_held || owners > 1, is_away, may_stay_away(tape, id, memory.room())});
  }
  return words;
}

class FindingCache {
 public:
  struct Item {
    std::shared_ptr<const Plan> plan;
    std::size_t room;
    Words words;
    std::shared_ptr<const Finding> finding;

    /// In words of 8 bytes, roughly.
    [[nodiscard]] std::size_t size() const {
      return words.size() +
             48 * (plan->value_of.size() + (finding->graph ? finding->graph->size() : 0));
    }
  };

  std::shared_ptr<const Finding> find(const Tape& tape, const Plan& plan, std::size_t room,
                                      const Words& words) {
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find_if(recent_, [&](const Item& item) {
      return item.plan.get() == &plan && item.room == room && item.words == words &&
             (!item.finding->graph || item.finding->graph->suits(tape));
    });
    if (found == recent_.end()) return nullptr;
    recent_.splice(recent_.begin(), recent_, found);
    return found->finding;
  }

  void add(Item item) {
    std::list<Item> dropped;  // Freed once the lock is gone.
    const std::lock_guard lock(mutex_);
    size_ += item.size();
    recent_.push_front(std::move(item));
    while (recent_.size() > 1 && (recent_.size() > most_items || size_ > most_size)) {
      size_ -= recent_.back().size();
      dropped.splice(dropped.end(), recent_, std::prev(recent_.end()));
    }
  }

 private:
  static constexpr std::size_t most_items = 128;
  static constexpr std::size_t most_size = 6 * mebibyte;

  std::mutex mutex_;
  std::list<Item> recent_;
  std::size_t size_ = 0;
};

FindingCache& cache() {
  static auto* const instance = new FindingCache;  // Threads may outlive static destructors.
  return *instance;
}

/// It falls when one of several equal peaks is dealt with.
std::size_t summed_excess(const Forecast::Memory& memory) {
  std::size_t total = 0;
  for (const std::size_t need : memory.needs) total += need - std::min(need, memory.limit);
  return total;
}

/// Tells when rounds have stopped gaining.
class Progress {
 public:
  bool has_stalled(const Forecast::Memory& memory) {
    const std::size_t need = memory.need - std::min(memory.need, memory.first_need);
    const std::size_t excess = summed_excess(memory);
    const bool has_gained =
        need < lowest_ - lowest_ / 64 || excess < least_excess_ - least_excess_ / 8;
    fruitless_ = has_gained ? 0 : fruitless_ + 1;
    lowest_ = std::min(lowest_, need);
    least_excess_ = std::min(least_excess_, excess);
    return fruitless_ == most_rounds_without_gain || ++rounds_ > most_rounds;
  }

 private:
  std::size_t lowest_ = SIZE_MAX;
  std::size_t least_excess_ = SIZE_MAX;
  int fruitless_ = 0;
  int rounds_ = 0;
};

void log_need(const Tape& tape, const Plan& plan, const Forecast::Memory& memory) {
  if (!debug_enabled() || memory.hungriest < 0) return;
  debug_log(fmt::format("the work needs {} of {}, at {}, step {} of {}", format_size(memory.need),
                        format_size(memory.limit),
                        describe_step(tape, plan.steps[memory.hungriest]), memory.hungriest,
                        plan.steps.size()));
}

/// Whether any rule applied. The plan cache is spared graphs that may never run.
bool apply_rules(Tape& tape) {
  int round = 0;
  for (expand(tape); apply_matches(tape, find_matches(tape), round); expand(tape)) ++round;
  return round != 0;
}

}  // namespace

std::int64_t share_of_effort(std::int64_t effort, std::size_t room) {
  const double share = std::clamp(static_cast<double>(room) / (2.0 * mebibyte), 0.2, 1.0);
  return static_cast<std::int64_t>(static_cast<double>(effort) * share * share * share);
}

Search::Search(const Tape& tape, std::shared_ptr<const Plan> plan, const Premises& premises,
               const Forecast::Memory& memory)
    : tape_(tape),
      plan_(std::move(plan)),
      premises_(premises),
      memory_(memory.id),
      first_need_(memory.first_need),
      words_(words_of(tape, premises, memory)) {}

std::shared_ptr<const Finding> Search::within(std::size_t room) const {
  if (auto known = cache().find(tape_, *plan_, room, words_)) return known;
  const auto best = std::make_shared<Finding>();
  Thrift thrift{room / 2};
  bool has_remedies = attempt(room, thrift, *best);
  if (best->obstacle && holds_any_over(room / 64))
    has_remedies = attempt(room, thrift = {room / 64, !tape_.spills()}, *best);
  thrift.tactic = Tactic::Chunk;
  if (best->obstacle && has_remedies) attempt(room, thrift, *best);
  if (!best->graph || !best->graph->has_data()) cache().add({plan_, room, words_, best});
  return best;
}

bool Search::holds_any_over(std::size_t size_bytes) const {
  for (EntryId id = 0; id < tape_.size(); ++id) {
    const Tape::Entry& entry = tape_[id];
    if (!entry.is_held || entry.is_target || tape_.node(id).size_bytes() <= size_bytes) continue;
    if (entry.kind == Kind::Input ? !tape_.spills() && is_in_file(tape_.node(id))
                                  : !is_leaf(tape_, id))
      return true;
  }
  return false;
}

bool Search::attempt(std::size_t room, Thrift thrift, Finding& best) const {
  const NestedEval nested;
  Draft draft(tape_, *plan_, premises_, thrift.most_held_bytes, thrift.reloads);
  Premises premises = draft.premises();
  premises.limit = {memory_, first_need_ + room};
  Tape tape(draft.targets(), tape_.fusion());
  draft.order(tape);

  const std::int64_t effort = share_of_effort(
      effort_for_an_attempt + plans_for_an_attempt * effort_for_an_entry * tape.size(), room);
  // No later round can see into a loop, so the second attempt makes none. It also doubts the
  // estimates, as chunks of chunks are a poor cure for a wrong one.
  Attempt state{.draft = &draft,
                .may_roll = thrift.tactic == Tactic::Tidy && !tape.spills() && !is_checking(),
                .caution = thrift.tactic == Tactic::Tidy ? 1 : 3,
                .nodes_left = most_added_nodes,
                .effort_left = effort};
  InterruptionPoll poll;
  Progress progress;
  bool has_read_scalars = false;
  bool is_exact = false;
  for (Remedy remedy = Remedy::Partial; remedy != Remedy::None; poll()) {
    has_read_scalars |= apply_rules(tape);
    const std::shared_ptr<const Plan> plan = make_plan(tape);
    if (plan->steps.empty()) break;
    const Measure measured = measure(tape, *plan, premises, is_exact);
    const Forecast::Memory& memory = measured.memory;
    is_exact = measured.is_exact;
    state.effort_left -= effort_for_an_entry * tape.size();
    log_need(tape, *plan, memory);
    const std::size_t need =
        measured.least_need() - std::min(measured.least_need(), memory.first_need);
    const bool runs = need <= room;
    if (need < best.need || runs) {
      best.graph.emplace(tape, draft, tape_, has_read_scalars);
      best.need = need;
      best.has_remedies = state.nodes_left != most_added_nodes;
      best.is_exact = is_exact || runs;
      best.obstacle = runs ? std::nullopt : std::optional(find_obstacle(tape, *plan, measured));
    }
    // With spilling on, eviction takes care of the rest.
    if (memory.need <= memory.limit || (runs && tape.spills() && remedy == Remedy::Complete) ||
        progress.has_stalled(memory) || state.effort_left <= 0)
      break;
    if (remedy == Remedy::Complete && !tape.spills())
      state.overshoot += static_cast<Bytes>(std::min(memory.need - memory.limit, room / 4));
    if (state.nodes_left != most_added_nodes)  // Each node that it adds must be planned.
      state.nodes_left =
          std::min<std::size_t>(state.nodes_left, state.effort_left / effort_for_an_entry);
    // Once each step fits, more chunks would only be spilled more often.
    state.may_chunk = !(runs && state.nodes_left != most_added_nodes);
    Round round(tape, *plan, memory, state);
    remedy = apply_remedies(round, thrift.tactic);
    state = round.attempt;
    has_read_scalars |= !round.loops.empty();
    if (remedy != Remedy::None) std::move(round).finish(tape);
  }
  best.effort += effort - state.effort_left;
  return state.nodes_left != most_added_nodes;
}

}  // namespace ferrule::detail
