#include "plan/fusion/siblings.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "plan/fusion/lowering.h"

namespace ferrule::detail {
namespace {

/// How many groups a merge may move values past. They live that much longer.
constexpr int farthest_move = 32;
constexpr std::size_t readers_remembered = 3;
constexpr int most_reductions = 8;
constexpr int none = -1;

bool is_whole(const Reach& reach) {
  return reach.level == Level::Element && !has_step(reach.path, PathStep::Type::Broadcast);
}

bool takes_one_pass(const Program& program) {
  const std::vector<int> depths = program.depths();
  for (std::size_t i = 0; i < depths.size(); ++i) {
    if (depths[i] > (program.code[i].level == Level::Row ? 1 : 0)) return false;
  }
  return true;
}

class SiblingFusion {
 public:
  SiblingFusion(const Tape& tape, const Values& values, FusionGroups& fusion)
      : tape_(tape),
        values_(values),
        groups_(fusion.groups),
        guards_(fusion.guards),
        order_(groups_.size()),
        producer_(tape.size(), none),
        reader_count_(tape.size()),
        last_readers_(tape.size()) {
    std::iota(order_.begin(), order_.end(), 0);
    position_ = merged_into_ = order_;
    for (const int index : order_) count(index, 1);
  }

  void run() {
    for (int index = 0; index < std::ssize(groups_); ++index) {
      if (!is_mergeable(groups_[index])) continue;
      while (std::ranges::any_of(siblings_of(index),
                                 [&](int other) { return try_merge(other, index); })) {
      }
      for (const auto& [value, reach] : shared_by(groups_[index])) {
        SmallVector<int, readers_remembered>& readers = last_readers_[value];
        if (readers.size() == readers_remembered) readers.erase(readers.begin());
        readers.push_back(index);
      }
    }
    std::vector<Group> merged;
    for (const int index : order_) {
      if (index != none) merged.push_back(std::move(groups_[index]));
    }
    groups_ = std::move(merged);
  }

 private:
  static std::vector<EntryId> reads_of(const Group& group) {
    std::vector<EntryId> reads = group.whole_reads;
    for (const Demand& demand : group.demands) reads.push_back(demand.value);
    for (const Group& part : group.parts)
      std::ranges::copy(reads_of(part), std::back_inserter(reads));
    std::ranges::sort(reads);
    reads.erase(std::unique(reads.begin(), reads.end()), reads.end());
    return reads;
  }

  /// Adds the group to the books, or with -1 takes it off.
  void count(int index, int sign) {
    const Group& group = groups_[index];
    for (const EntryId value : reads_of(group)) reader_count_[value] += sign;
    producer_[group.root] = index;
    for (EntryId id = group.root + 1; id < tape_.size() && tape_[id].kind == Kind::Result; ++id)
      producer_[id] = index;
    for (const Member& member : group.members) {
      if (member.is_stored) producer_[member.entry] = index;
    }
  }

  [[nodiscard]] bool is_mergeable(const Group& group) const {
    const auto is_updated = [&](EntryId value) { return values_[value].is_updated; };
    return is_fusible(tape_, group.root) && !values_.is_free(group.root) &&
           std::ranges::none_of(reads_of(group), is_updated);
  }

  /// The values that it reads or computes at each of its elements.
  [[nodiscard]] std::vector<std::pair<EntryId, Reach>> shared_by(const Group& group) const {
    std::vector<std::pair<EntryId, Reach>> shared;
    for (const Demand& demand : group.demands) {
      // What is computed again on purpose reads its operands through a barrier of its own.
      const EntryId barrier = values_[demand.input].barrier;
      if (is_whole(demand.reach) && !values_.is_free(demand.value))
        shared.emplace_back(barrier != no_entry ? barrier : demand.value, demand.reach);
    }
    for (const Member& member : group.members) {
      if (is_whole(member.reach)) shared.emplace_back(member.entry, member.reach);
    }
    return shared;
  }

  /// The nearest first.
  std::vector<int> siblings_of(int index) {
    std::vector<int> siblings;
    for (const auto& [value, reach] : shared_by(groups_[index])) {
      for (int other : last_readers_[value]) {
        while (merged_into_[other] != other) other = merged_into_[other];
        if (position_[other] < position_[index] &&
            std::ranges::find(siblings, other) == siblings.end())
          siblings.push_back(other);
      }
    }
    std::ranges::sort(siblings, std::greater(), [&](int other) { return position_[other]; });
    return siblings;
  }

  /// The later group takes in the earlier.
  bool try_merge(int earlier, int later) {
    std::vector<Guard> guards;
    std::optional<Group> merged = merge(earlier, later, guards);
    if (!merged || !bring_together(earlier, later)) return false;
    count(earlier, -1);
    count(later, -1);
    groups_[later] = std::move(*merged);
    merged_into_[earlier] = later;
    count(later, 1);
    guards_.insert(guards_.end(), guards.begin(), guards.end());
    return true;
  }

  [[nodiscard]] bool has_same_elements(const Group& a, const Group& b) const {
    const auto ours = shared_by(a);
    const auto theirs = shared_by(b);
    return tape_.node(a.root).device == tape_.node(b.root).device &&
           std::ranges::find_first_of(ours, theirs) != ours.end();
  }

  /// Rows would keep it from being that product's epilogue.
  [[nodiscard]] bool follows_matmul(const Group& group) const {
    return group.reduced == 0 && std::ranges::any_of(group.demands, [&](const Demand& demand) {
             return tape_[demand.value].kind == Kind::Matmul && reader_count_[demand.value] == 1;
           });
  }

  bool share_rows(Group& merged, const Group& other, std::vector<Guard>& guards) const {
    if (other.reduced == 0) return merged.reduced == 0 || !follows_matmul(other);
    if (merged.reduced != 0) {
      return merged.reduced == other.reduced &&
             assume_same_shape(tape_, values_, merged.domain, other.domain, guards);
    }
    if (follows_matmul(merged)) return false;
    merged.domain = other.domain;
    merged.reduced = other.reduced;
    merged.reduction = other.reduction;
    return true;
  }

  /// Whether the demand is for the member as the group has it, or for its value all along the row.
  bool meets(const Group& group, const Demand& demand, const Member& member,
             std::vector<Guard>& guards) const {
    if (demand.reach == member.reach) return true;
    const Path& path = demand.reach.path;
    return member.reach == Reach{Level::Row, {}} && demand.reach.level == Level::Element &&
           path.size() == 1 && path[0].type == PathStep::Type::Broadcast &&
           path[0].detail == group.reduced &&
           assume_same_shape(tape_, values_, path[0].entry, group.domain, guards);
  }

  std::optional<Group> merge(int earlier, int later, std::vector<Guard>& guards) const {
    const Group& first = groups_[earlier];
    const Group& second = groups_[later];
    if (!has_same_elements(first, second)) return std::nullopt;
    Group merged = second;
    merged.needs_layout_guard |=
        first.needs_layout_guard || values_[first.domain].shape != values_[second.domain].shape;
    const auto is_from_first = [&](EntryId value) { return producer_[value] == earlier; };
    if (!share_rows(merged, first, guards) ||
        std::ranges::any_of(second.whole_reads, is_from_first))
      return std::nullopt;

    for (Member member : first.members) {
      bool is_met = false;
      for (const Demand& demand : second.demands) {
        if (demand.value != member.entry) continue;
        if (values_[demand.input].barrier != no_entry || !meets(merged, demand, member, guards))
          return std::nullopt;
        merged.needs_layout_guard |= values_[demand.input].is_reshaped;
        is_met = true;
      }
      if (is_met && reader_count_[member.entry] == 1 && !values_.is_in_memory(member.entry))
        member.is_stored = false;
      const auto is_same = [&](const Member& other) {
        return other.entry == member.entry && other.reach == member.reach;
      };
      if (std::ranges::none_of(second.members, is_same))
        merged.members.push_back(std::move(member));
    }
    std::ranges::stable_sort(merged.members, std::greater(), &Member::entry);
    merged.root = merged.members.front().entry;
    std::erase_if(merged.demands,
                  [&](const Demand& demand) { return is_from_first(demand.value); });
    for (const Demand& demand : first.demands) {
      if (std::ranges::find(merged.demands, demand) == merged.demands.end())
        merged.demands.push_back(demand);
    }
    std::ranges::copy(first.whole_reads, std::back_inserter(merged.whole_reads));
    const auto reduces = [&](const Member& member) {
      return is_reduction(tape_[member.entry].kind);
    };
    if (std::ranges::count_if(merged.members, reduces) > most_reductions ||
        !merged.fits(tape_, values_) || raises_peak(first, second, merged) ||
        !can_lay_out(tape_, values_, merged) || !settle_passes(merged, guards))
      return std::nullopt;
    return merged;
  }

  /// The large results of the group that the eval would free again.
  [[nodiscard]] std::ptrdiff_t temporaries_of(const Group& group) const {
    return std::ranges::count_if(group.members, [&](const Member& member) {
      return member.is_stored && member.reach.level == Level::Element &&
             !values_[member.entry].is_kept;
    });
  }

  /// More temporaries at once must take the place of an operand that is read for the last time.
  [[nodiscard]] bool raises_peak(const Group& first, const Group& second,
                                 const Group& merged) const {
    const auto dies = [&](const Demand& demand) {
      return is_whole(demand.reach) && reader_count_[demand.value] == 2 &&
             !values_[demand.value].is_kept &&
             std::ranges::find(second.demands, demand) != second.demands.end();
    };
    return temporaries_of(merged) > std::max(temporaries_of(first), temporaries_of(second)) +
                                        std::ranges::count_if(first.demands, dies);
  }

  bool settle_passes(Group& group, std::vector<Guard>& guards) const {
    group.is_online = false;
    if (group.reduced == 0) return true;
    const Program program = program_of(tape_, values_, group);
    if (takes_one_pass(program)) return true;
    Guard guard{Guard::Test::WholeRows, group.reduction};
    guard.expected = guard.evaluate(tape_);
    guards.push_back(guard);
    group.is_online = !guard.expected;
    return guard.expected || takes_one_pass(with_online_reductions(program));
  }

  /// Gives the later group a place that serves both, unless a third must run between them.
  bool bring_together(int earlier, int later) {
    const int from = position_[earlier];
    const int to = position_[later];
    std::vector<int> before;
    std::vector<int> after{earlier};
    const auto must_follow = [&](const Group& group, std::span<const int> others) {
      return std::ranges::any_of(reads_of(group), [&](EntryId value) {
        return std::ranges::find(others, producer_[value]) != others.end();
      });
    };
    if (to - from > farthest_move) {
      // A reduction that can run early frees its operand early.
      const auto is_late = [&](EntryId value) {
        return producer_[value] != none && position_[producer_[value]] > from;
      };
      const auto stores_elements = [](const Member& member) {
        return member.is_stored && member.reach.level == Level::Element;
      };
      if (std::ranges::any_of(groups_[later].members, stores_elements) ||
          std::ranges::any_of(reads_of(groups_[later]), is_late))
        return false;
      order_[to] = none;
      order_[position_[later] = from] = later;
      return true;
    }
    for (const int index : std::span(order_).subspan(from + 1, to - from - 1)) {
      if (index == none) continue;
      const bool follows = must_follow(groups_[index], after);
      // Custom nodes keep their order.
      if (follows && tape_[groups_[index].root].kind == Kind::Custom) return false;
      (follows ? after : before).push_back(index);
    }
    if (must_follow(groups_[later], std::span(after).subspan(1))) return false;
    after.front() = later;
    std::ranges::copy(after, std::back_inserter(before));
    before.resize(to - from + 1, none);
    for (int place = from; place <= to; ++place) {
      order_[place] = before[place - from];
      if (order_[place] != none) position_[order_[place]] = place;
    }
    return true;
  }

  const Tape& tape_;
  const Values& values_;
  std::vector<Group>& groups_;
  std::vector<Guard>& guards_;
  std::vector<int> order_;  ///< With gaps where groups were merged.
  // For each group.
  std::vector<int> position_;
  std::vector<int> merged_into_;
  // For each value.
  std::vector<int> producer_;
  std::vector<int> reader_count_;
  std::vector<SmallVector<int, readers_remembered>> last_readers_;
};

}  // namespace

void fuse_siblings(const Tape& tape, const Values& values, FusionGroups& fusion) {
  if (tape.fusion() == Fusion::On) SiblingFusion(tape, values, fusion).run();
}

}  // namespace ferrule::detail
