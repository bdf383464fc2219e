#include "plan/loops/repeats.h"

#include <algorithm>
#include <numeric>

#include "plan/making_order.h"

namespace ferrule::detail {
namespace {

using Source = Repeat::Source;

constexpr int fewest_turns = 12;
constexpr int fewest_entries = 48;
constexpr int longest_period = 2048;
constexpr int most_probes = 24;
constexpr int none = -1;

/// Places among the computed entries.
struct Run {
  int begin = 0;
  int end = 0;
  int period = 1;

  [[nodiscard]] int size() const { return end - begin; }
};

std::vector<EntryId> computed_entries(const Tape& tape) {
  std::vector<EntryId> order = in_order_of_making(tape);
  std::erase_if(order, [&](EntryId id) {
    const Kind kind = tape[id].kind;
    return is_view(kind) || kind == Kind::Input || kind == Kind::Constant;
  });
  return order;
}

class Finder {
 public:
  explicit Finder(const Tape& tape)
      : tape_(tape), order_(computed_entries(tape)), place_(tape.size(), none), base_(tape.size()) {
    for (int i = 0; i < std::ssize(order_); ++i) {
      place_[order_[i]] = i;
      words_.push_back(tape.op_word(order_[i]));
    }
    for (EntryId id = 0; id < tape.size(); ++id)
      base_[id] = is_view(tape[id].kind) ? base_[tape.inputs(id).front()] : id;
  }

  std::shared_ptr<const Repeats> find() && {
    auto repeats = std::make_shared<Repeats>();
    std::vector<Run> runs = find_runs();
    std::ranges::sort(runs, {}, &Run::begin);
    for (const Run& run : runs) {
      if (!describe(in_whole_turns(run), repeats->emplace_back())) repeats->pop_back();
    }
    return repeats->empty() ? nullptr : repeats;
  }

 private:
  [[nodiscard]] EntryId base_at(int place, std::size_t input) const {
    return base_[tape_.inputs(order_[place])[input]];
  }

  /// 0 unless that input is within a turn's reach.
  [[nodiscard]] int distance(int place, EntryId base, int period) const {
    const int apart = place - place_[base];
    return place_[base] != none && apart <= Repeat::reach * period ? apart : 0;
  }

  /// Whether the entry at a place is like the one a period later.
  [[nodiscard]] bool recurs(int place, int period) const {
    const int later = place + period;
    const std::size_t count = tape_.inputs(order_[place]).size();
    const Kind kind = tape_[order_[place]].kind;
    if (words_[place] != words_[later] || tape_.inputs(order_[later]).size() != count ||
        kind == Kind::Custom || kind == Kind::Result)
      return false;
    for (std::size_t i = 0; i < count; ++i) {
      const EntryId a = base_at(place, i);
      const EntryId b = base_at(later, i);
      if ((tape_[a].kind == Kind::Constant) != (tape_[b].kind == Kind::Constant) ||
          (a != b && distance(place, a, period) != distance(later, b, period)))
        return false;
    }
    return true;
  }

  /// The longest run within `range` that has its middle, by its shortest period.
  [[nodiscard]] Run probe(const Run& range) const {
    const int middle = std::midpoint(range.begin, range.end);
    Run best;
    for (int period = 1; period <= std::min(longest_period, range.size() / fewest_turns);
         ++period) {
      if (best.size() >= fewest_turns * period) continue;  // It would be the same run.
      Run run{middle, middle, period};
      while (run.end + period < range.end && recurs(run.end, period)) ++run.end;
      while (run.begin > range.begin && recurs(run.begin - 1, period)) --run.begin;
      run.end += period;
      if (run.size() >= std::max(fewest_turns * period, fewest_entries) &&
          run.size() > best.size() * 3 / 2)
        best = run;
    }
    return best;
  }

  [[nodiscard]] std::vector<Run> find_runs() const {
    std::vector<Run> runs;
    std::vector<Run> ranges{{0, static_cast<int>(order_.size())}};
    for (int probes = 0; probes < most_probes; ++probes) {
      const auto largest = std::ranges::max_element(ranges, {}, &Run::size);
      const Run range = *largest;
      if (range.size() < fewest_entries) break;
      Run run = probe(range);
      if (run.size() != 0) {
        runs.push_back(run);
      } else {
        run.begin = run.end = std::midpoint(range.begin, range.end);
      }
      largest->end = run.begin;
      ranges.push_back({run.end, range.end});
    }
    return runs;
  }

  /// A turn begins where the fewest elements are handed on, at the present sizes.
  [[nodiscard]] Run in_whole_turns(Run run) const {
    const int period = run.period;
    std::vector<int> lifetimes(period);
    for (int place = run.end - period; place < run.end; ++place) {
      for (std::size_t i = 0; i < tape_.inputs(order_[place]).size(); ++i) {
        const int apart = distance(place, base_at(place, i), period);
        int& lifetime = lifetimes[(place - apart - run.begin) % period];
        lifetime = std::max(lifetime, apart);
      }
    }
    // How many more are handed over the start of each position than over that of the one before.
    std::vector<std::int64_t> handed(period);
    for (int position = 0; position < period; ++position) {
      constexpr std::int64_t cost_of_a_state = 64;
      const std::int64_t size = tape_.node(order_[run.begin + position]).size + cost_of_a_state;
      handed[(position + 1) % period] += size;
      handed[(position + 1 + lifetimes[position]) % period] -= size;
    }
    std::partial_sum(handed.begin(), handed.end(), handed.begin());
    run.begin += static_cast<int>(std::ranges::min_element(handed) - handed.begin());
    run.end -= run.size() % period;
    return run;
  }

  [[nodiscard]] std::optional<Source> source_of(const Run& run, int first,
                                                std::size_t input) const {
    const EntryId model = base_at(first, input);
    if (tape_[model].kind == Kind::Constant) return Source{Source::Is::Scalar};
    const int apart = distance(first, model, run.period);
    bool is_earlier = apart != 0;
    bool is_same = true;
    bool is_before = true;
    for (int place = first; place < run.end; place += run.period) {
      const EntryId base = base_at(place, input);
      is_earlier &= distance(place, base, run.period) == apart;
      is_same &= base == model;
      is_before &= place_[base] < run.begin;
    }
    if (is_earlier) return Source{Source::Is::Earlier, apart};
    if (!is_before) return std::nullopt;
    return Source{is_same ? Source::Is::Same : Source::Is::Separate};
  }

  bool describe(const Run& run, Repeat& repeat) const {
    repeat.turns = run.size() / run.period;
    for (int place = run.begin - Repeat::reach * run.period; place < run.end; ++place)
      repeat.entries.push_back(place >= 0 ? order_[place] : no_entry);
    for (int place = run.begin; place < run.begin + run.period; ++place) {
      Repeat::Position& position = repeat.positions.emplace_back();
      for (std::size_t i = 0; i < tape_.inputs(order_[place]).size(); ++i) {
        const std::optional<Source> source = source_of(run, place, i);
        if (!source) return false;
        position.sources.push_back(*source);
      }
    }
    count_uses(run, repeat);
    return true;
  }

  void count_uses(const Run& run, Repeat& repeat) const {
    std::vector<bool> is_used(tape_.size());
    for (EntryId id = 0; id < tape_.size(); ++id) {
      if (tape_[id].is_held && tape_[id].kind != Kind::Input) is_used[base_[id]] = true;
      if (place_[id] < run.end) continue;
      for (const EntryId input : tape_.inputs(id)) is_used[base_[input]] = true;
    }
    for (int i = 0; i < run.size(); ++i) {
      if (!is_used[order_[run.begin + i]]) continue;
      Repeat::Position& position = repeat.positions[i % run.period];
      ++position.use_count;
      position.first_use = std::min(position.first_use, i / run.period);
    }
  }

  const Tape& tape_;
  const std::vector<EntryId> order_;
  std::vector<std::uint32_t> words_;  ///< For each place.
  // For each entry.
  std::vector<int> place_;
  std::vector<EntryId> base_;
};

}  // namespace

bool Repeat::has_varied(int position, std::size_t input, std::uint64_t bits) const {
  const std::lock_guard lock(mutex_);
  std::optional<std::uint64_t>& known =
      steady_bits_.try_emplace({position, input}, bits).first->second;
  if (known != bits) known.reset();
  return !known;
}

std::shared_ptr<const Repeats> find_repeats(const Tape& tape) {
  return tape.size() >= fewest_entries ? Finder(tape).find() : nullptr;
}

}  // namespace ferrule::detail
