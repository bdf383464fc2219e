// Choosing the size of a region's chunks, from an estimate of their memory and their time.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/sizes.h"
#include "plan/fit/costs.h"
#include "plan/fit/region.h"
#include "plan/fit/totals.h"

namespace ferrule::detail {
namespace {

using Member = Region::Member;
using MemberId = Region::MemberId;
using Pass = Region::Pass;

/// Fewer are left unrolled, as later rounds can then see into them.
constexpr std::int64_t fewest_turns = 16;

Bytes scaled(Bytes size, double share) {
  return static_cast<Bytes>(std::ceil(static_cast<double>(size) * share));
}

/// Bytes that come and go over the steps.
class Profile {
 public:
  void add(Bytes size, StepId first, StepId last) {
    if (size == 0 || first > last) return;
    changes_.emplace_back(first, size);
    changes_.emplace_back(last + 1, -size);
  }
  [[nodiscard]] Bytes peak() && {
    std::ranges::sort(changes_);
    Bytes most = 0;
    Bytes now = 0;
    for (const auto& [step, change] : changes_) most = std::max(most, now += change);
    return most;
  }
  void add_to(std::vector<Bytes>& needs) const {
    std::vector<Bytes> rises(needs.size() + 1);
    for (const auto& [step, change] : changes_) rises[step] += change;
    Bytes now = 0;
    for (std::size_t step = 0; step < needs.size(); ++step) needs[step] += now += rises[step];
  }

 private:
  std::vector<std::pair<StepId, Bytes>> changes_;
};

class Estimate {
 public:
  Estimate(const Round& round, const Region& region)
      : round_(round),
        tape_(round.tape),
        region_(region),
        members_(region.members()),
        passes_(region.passes()),
        around_(round.needs),
        pass_of_step_(round.step_count(), -1),
        last_steps_(members_.size()) {
    take_out_members();
    add_exits_and_operands();
    change_.add_to(around_);
  }

  std::optional<Chunks> choose() {
    const std::int64_t units = region_.units();
    std::int64_t length = ceil_div<std::int64_t>(units, 2);
    std::optional<double> load = load_at(length);
    while (load && *load > 1 && length > 1) {
      const std::int64_t shorter = evened(std::clamp<std::int64_t>(
          static_cast<std::int64_t>(static_cast<double>(length) / *load), 1, length - 1));
      const std::optional<double> next = load_at(shorter);
      // Halos and whole operands do not shrink.
      if (!next || (*next > 0.9 * *load && 2 * shorter <= length)) break;
      std::tie(length, load) = std::pair(shorter, next);
    }
    if (!load) return std::nullopt;
    Chunks chunks = chunks_of(length);
    while (chunks.node_count > round_.attempt.nodes_left && 4 * length <= units)
      chunks = chunks_of(length *= 2);
    if (chunks.node_count > round_.attempt.nodes_left || !has_ranges(length)) return std::nullopt;
    return chunks;
  }

 private:
  struct Turn {
    Bytes size = 0;
    double cost = 0;
  };

  /// Calls `visit` with each stored value that the member's node gives.
  template <typename Visit>
  void for_each_value(EntryId id, const Visit& visit) const {
    if (tape_[id].kind != Kind::Custom) return visit(id);
    std::ranges::for_each(round_.plan.steps[round_.step_of(id)].writes, visit);
  }
  [[nodiscard]] bool is_root(EntryId id) const {
    const StepId step = round_.plan.step_of[id];
    return step >= 0 && round_.plan.steps[step].root == id;
  }
  [[nodiscard]] Bytes size_of_entry(EntryId id) const {
    return static_cast<Bytes>(tape_.node(id).size_bytes());
  }

  /// With its loads and stores, but for its launch.
  [[nodiscard]] double cost_of(EntryId id) const {
    double moved = 0;
    for_each_value(
        id, [&](EntryId value) { moved += 2 * static_cast<double>(round_.stored_bytes(value)); });
    const bool is_fetched = tape_[id].kind == Kind::Input;
    return arithmetic_cost(tape_, id) +
           (is_fetched ? moved / 2 * transfer_cost(tape_.node(id).device) : moved);
  }

  void take_out_members() {
    EntryId previous = no_entry;
    for (const Member& member : members_) {
      const EntryId id = member.id;
      if (std::exchange(previous, id) == id || region_.is_left_whole(id)) continue;
      saved_cost_ += cost_of(id);
      for_each_value(id, [&](EntryId value) {
        change_.add(-round_.stored_bytes(value), round_.first_step(value), round_.last_step(value));
      });
    }
    for (int pass = 0; pass < std::ssize(passes_); ++pass) {
      for (const MemberId member : passes_[pass].members) {
        const EntryId id = members_[member].id;
        if (is_root(id) && !region_.is_left_whole(id)) pass_of_step_[round_.step_of(id)] = pass;
      }
    }
  }

  void add_exits_and_operands() {
    // For each value: the places of the first and the last pass that read it whole.
    std::map<EntryId, std::pair<StepId, StepId>> reads;
    for (int pass = 0; pass < std::ssize(passes_); ++pass) {
      const StepId place = passes_[pass].place;
      for (const MemberId member : passes_[pass].members) {
        const std::span<const EntryId> inputs = node_inputs(tape_, members_[member].id);
        for (std::size_t i = 0; i < inputs.size(); ++i) {
          if (region_.source_of(members_[member], i, pass) != Region::outside) continue;
          reads.try_emplace(round_.plan.value_of[inputs[i]], place, place).first->second.second =
              place;
        }
      }
    }
    for (const Member& member : members_) {
      const EntryId value = round_.plan.value_of[member.id];
      if (member.pass < 0) continue;
      const auto read = reads.extract(value);
      add_exit(member, std::max(round_.last_step(value), read ? read.mapped().second : 0));
    }
    for (const auto& [value, places] : reads) {
      const auto [first, last] = places;
      if (const Bytes size = round_.stored_bytes(value); size != 0) {
        change_.add(size, first, round_.first_step(value) - 1);
        change_.add(size, round_.last_step(value) + 1, last);
      } else if (round_.step_of(value) >= 0 && !tape_.inputs(value).empty()) {
        change_.add(size_of_entry(value), first, last);  // It was fused away.
      }
    }
  }

  void add_exit(const Member& exit, StepId last) {
    const StepId place = passes_[exit.pass].place;
    if (region_.running_sum_of(exit)) return;
    const Bytes size = size_of_entry(exit.id);
    const bool is_view_of_more = size < size_of_entry(round_.plan.value_of[exit.id]);
    const bool was_stored = round_.stored_bytes(round_.plan.value_of[exit.id]) != 0;
    if (is_view_of_more || !was_stored) last = std::max(place, last_reader_of(exit.id));
    change_.add(round_.with_margin(size), place, std::max(place, last));
    change_.add(static_cast<Bytes>(Total::size_bytes(tape_, exit.id, exit.split)) - size, place,
                place);
  }

  [[nodiscard]] StepId last_reader_of(EntryId id) const {
    StepId last = 0;
    for (std::vector<EntryId> stack{id}; !stack.empty();) {
      const EntryId next = stack.back();
      stack.pop_back();
      for (const EntryId reader : round_.consumers[next]) {
        if (is_view(tape_[reader].kind)) stack.push_back(reader);
        last = std::max(last, round_.step_of(reader));
      }
    }
    return last;
  }

  /// As even as they can be, and in multiples of 16 rows, on which kernels are quickest.
  [[nodiscard]] std::int64_t evened(std::int64_t length) const {
    length = ceil_div(region_.units(), ceil_div(region_.units(), length));
    return length > 128 ? round_down(length, 16) : length;
  }

  /// What a pass finds in memory.
  [[nodiscard]] Bytes bytes_around(int pass) const {
    const StepId place = passes_[pass].place;
    return around_[place] - round_.scratch[place];
  }

  /// Where little is spare, other remedies must make room anyway.
  [[nodiscard]] Bytes allowance(int pass, std::int64_t count) const {
    const Bytes spare = round_.limit - bytes_around(pass);
    if (spare < round_.room / 32) return std::max<Bytes>(round_.room / 4, 1);
    // A loop's temporaries share an arena, which may have gaps.
    return spare - (may_roll(pass, count) ? spare / 3 : spare / 32);
  }

  /// The most that a chunk takes of what it may.
  std::optional<double> load_at(std::int64_t length) {
    double most = 0;
    for (int pass = 0; pass < std::ssize(passes_); ++pass) {
      const std::optional<Turn> turn = middle_turn(pass, length);
      if (!turn) return std::nullopt;
      const Bytes allowed = allowance(pass, ceil_div(region_.units(), length));
      most = std::max(most, static_cast<double>(turn->size * round_.attempt.caution) /
                                static_cast<double>(allowed));
    }
    return most;
  }

  std::optional<Turn> middle_turn(int pass, std::int64_t length) {
    const std::int64_t count = ceil_div(region_.units(), length);
    const std::int64_t first = (count - 1) / 2 * length;
    if (!region_.find_ranges(pass, {first, first + length}, ranges_)) return std::nullopt;
    const double least_share = static_cast<double>(length) / static_cast<double>(region_.units());
    const Pass& own = passes_[pass];
    for (const MemberId id : own.members) last_steps_[id] = step_of(members_[id]);
    Turn turn;
    Profile profile;
    for (std::size_t place = own.members.size(); place-- > 0;) {
      const MemberId id = own.members[place];
      const Member& member = members_[id];
      // Another chunk may need what this one does not.
      const double share = std::max(
          least_share, static_cast<double>(std::max<std::int64_t>(ranges_[id].length(), 0)) /
                           static_cast<double>(length_of(tape_, member.id, member.split)));
      add_member(id, pass, share, profile, turn);
      turn.size += static_cast<Bytes>(carry_bytes(tape_, member.id, member.split)) * count;
    }
    turn.size += std::move(profile).peak();
    return turn;
  }

  [[nodiscard]] StepId step_of(const Member& member) const {
    return std::max(round_.first_step(round_.plan.value_of[member.id]), 0);
  }

  /// Its readers have been added.
  void add_member(MemberId id, int pass, double share, Profile& profile, Turn& turn) {
    const Member& member = members_[id];
    const Kind kind = tape_[member.id].kind;
    const StepId step = step_of(member);
    const double own_share = member.split.cut ? share : 1;
    for_each_value(member.id, [&](EntryId value) {
      if (round_.stored_bytes(value) == 0 && member.split.cut) return;
      profile.add(round_.with_margin(scaled(size_of_entry(value), own_share)), step,
                  last_steps_[id]);
    });
    if (kind == Kind::Scan && member.split.carry != Carry::None)
      profile.add(scaled(size_of_entry(member.id), share), step, step);
    turn.cost += cost_of(member.id) * share;
    if (!member.split.cut) turn.cost += 3 * static_cast<double>(size_of_entry(member.id));
    if (is_root(member.id)) {
      // A loop's scratch space is that of a turn, and a kernel's follows its sizes only in part.
      const bool is_per_turn = member.split.carry != Carry::None;
      profile.add(scaled(round_.scratch[step], is_per_turn ? 1 : std::sqrt(share)), step, step);
      turn.cost += launch_cost(tape_.node(member.id).device);
    }
    const std::span<const EntryId> inputs = node_inputs(tape_, member.id);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const Cut cut = member.split.inputs[i];
      if (const MemberId input = region_.source_of(member, i, pass); input != Region::outside) {
        last_steps_[input] = std::max(last_steps_[input], is_view(kind) ? last_steps_[id] : step);
      } else if (!cut) {
        turn.cost += cost_of_reading(inputs[i]);
      } else if (kind == Kind::Composite || kind == Kind::Sort || kind == Kind::ArgSort) {
        profile.add(scaled(size_of_entry(inputs[i]), share), step, step);  // It may be copied.
      }
    }
  }

  /// With spilling on, an input may have to be fetched again.
  [[nodiscard]] double cost_of_reading(EntryId id) const {
    const EntryId value = round_.plan.value_of[id];
    const auto size = static_cast<double>(std::min(size_of_entry(id), size_of_entry(value)));
    const bool is_fetched = tape_.spills() && tape_[value].kind == Kind::Input;
    return is_fetched ? size * transfer_cost(tape_.node(id).device) : size;
  }

  /// A loop's turns are all alike, and its launches must not depend on their addresses.
  [[nodiscard]] bool may_roll(int pass, std::int64_t count) const {
    if (count < fewest_turns || !round_.attempt.may_roll || region_.has_halo()) return false;
    const Pass& own = passes_[pass];
    Bytes stacked = 0;
    const auto suits = [&](MemberId id) {
      const Member& member = members_[id];
      const Node& node = tape_.node(member.id);
      const Kind kind = tape_[member.id].kind;
      if (kind == Kind::Input || kind == Kind::Custom || member.split.carry != Carry::None ||
          (kind == Kind::Composite && node.device != cpu) || node.shape.size() + 2 > max_rank ||
          node.device != tape_.node(members_[own.roots.front()].id).device ||
          (kind == Kind::Scatter &&
           std::ranges::count(node.places().indexed_axes, member.split.cut.axis) != 0))
        return false;
      if (member.pass != pass) return true;
      const Total::Way way = Total::way_of(tape_, member.id, member.split);
      if (way == Total::Way::SideBySide) stacked += size_of_entry(member.id);
      if (way != Total::Way::SideBySide) stacked += 2 * size_of_entry(member.id);
      return way == Total::Way::SideBySide || way == Total::Way::Combined ||
             way == Total::Way::Scattered;
    };
    // Two loops that each need the other could not run.
    const auto overlaps = [&](std::pair<StepId, StepId> other) {
      return other.first <= round_.step_of(members_[own.roots.back()].id) &&
             own.place <= other.second;
    };
    return std::ranges::all_of(own.members, suits) &&
           std::ranges::none_of(round_.loops, overlaps) &&
           stacked < (round_.limit - bytes_around(pass)) / 4;
  }

  /// Only a carry could lack them, in a chunk that was not looked at.
  bool has_ranges(std::int64_t length) {
    const auto has_carry = [](const Member& member) { return member.split.carry != Carry::None; };
    if (std::ranges::none_of(members_, has_carry)) return true;
    for (int pass = 0; pass < std::ssize(passes_); ++pass) {
      for (std::int64_t first = 0; first < region_.units(); first += length) {
        if (!region_.find_ranges(pass, {first, std::min(first + length, region_.units())}, ranges_))
          return false;
      }
    }
    return true;
  }

  Chunks chunks_of(std::int64_t length) {
    const std::int64_t count = ceil_div(region_.units(), length);
    Chunks chunks{.length = length, .is_loop = {}, .cost = -saved_cost_, .needs = around_};
    std::vector<Bytes> needs;
    for (int pass = 0; pass < std::ssize(passes_); ++pass) {
      const Turn turn = middle_turn(pass, length).value_or(Turn{round_.room});
      needs.push_back(bytes_around(pass) + turn.size);
      const bool is_loop = may_roll(pass, count) && turn.size <= allowance(pass, count);
      chunks.is_loop.push_back(is_loop);
      chunks.cost += turn.cost * static_cast<double>(region_.units()) / static_cast<double>(length);
      chunks.node_count += (is_loop ? 3 : count) *
                           (3 * passes_[pass].members.size() / 2 + 4 * passes_[pass].roots.size());
    }
    chunks.cost = std::max(chunks.cost, 0.0);
    for (StepId step = 0; step < round_.step_count(); ++step) {
      if (pass_of_step_[step] >= 0) chunks.needs[step] = needs[pass_of_step_[step]];
    }
    for (std::size_t pass = 0; pass < passes_.size(); ++pass) {
      Bytes& need = chunks.needs[passes_[pass].place];
      need = std::max(need, needs[pass]);
    }
    return chunks;
  }

  const Round& round_;
  const Tape& tape_;
  const Region& region_;
  const std::span<const Member> members_;
  const std::span<const Pass> passes_;
  Profile change_;
  // For each step.
  std::vector<Bytes> around_;      ///< Its need, but for the chunks.
  std::vector<int> pass_of_step_;  ///< The last that takes its work over, or -1.
  double saved_cost_ = 0;
  // For each member, in the turn at hand.
  std::vector<Range> ranges_;
  std::vector<StepId> last_steps_;
};

}  // namespace

std::optional<Chunks> choose_chunks(const Round& round, const Region& region) {
  if (region.passes().empty()) return std::nullopt;
  return Estimate(round, region).choose();
}

}  // namespace ferrule::detail
