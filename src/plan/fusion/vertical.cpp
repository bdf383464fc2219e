#include "plan/fusion/vertical.h"

#include <algorithm>
#include <functional>
#include <limits>

namespace ferrule::detail {
namespace {

/// All operands of a kernel are alive at once. Without this bound, summing twenty matrix products
/// would hold ten times the memory that running the sums one by one does.
constexpr int most_computed_operands = 4;

constexpr std::size_t most_repeats = 4;

Space other_than(Space space) { return space == Space::Root ? Space::Other : Space::Root; }

bool is_fusible(Kind kind) { return kind == Kind::Map || kind == Kind::Reduce; }

class VerticalFusion {
 public:
  VerticalFusion(const Tape& tape, const Values& values)
      : tape_(tape), values_(values), users_(tape.size()) {}

  FusionGroups run() && {
    for (EntryId id = tape_.size(); id-- > 0;) {
      const Kind kind = tape_[id].kind;
      if (kind == Kind::Alias) users_[values_[id].value].first_plain = id;
      if (!values_.is_value(id) || kind == Kind::Input || kind == Kind::Result) continue;
      if (values_.is_free(id)) {
        if (values_[id].is_kept || users_[id].first_plain != never) start_group(id);
      } else if (!is_fusible(kind) || tape_.fusion() == Fusion::Off || !try_join(id)) {
        start_group(id);
      }
    }
    std::erase_if(result_.groups, [](const Group& group) { return group.domain == no_entry; });
    std::reverse(result_.groups.begin(), result_.groups.end());
    return std::move(result_);
  }

 private:
  static constexpr EntryId never = std::numeric_limits<EntryId>::max();

  /// A value that a group reads, as long as that does not join it.
  struct Demand {
    EntryId value;
    Reach reach;

    friend bool operator==(const Demand&, const Demand&) = default;
  };

  struct Users {
    /// The fused groups, up to one more than `most_repeats`. Later ones were made first.
    SmallVector<int, 2> groups;
    int first_group = -1;
    bool has_rows_guard = false;
    EntryId first_plain = never;  ///< The earliest root that needs it in memory.
  };

  /// A group as it would be with one more member.
  struct Proposal {
    Group group;  ///< Its members are left out.
    Member member;
    std::vector<Demand> demands;
    std::vector<Guard> guards;
  };

  [[nodiscard]] AxisMask reduced_axes(EntryId reduce) const {
    return squeeze(tape_.node(reduce).as<ReduceAttributes>().axes,
                   tape_.node(tape_.inputs(reduce).front()));
  }

  void give_rows_to_root(Group& group, EntryId reduce) const {
    group.domain = tape_.inputs(reduce).front();
    group.rows = {reduced_axes(reduce), reduce, true};
  }

  void start_group(EntryId root) {
    const Kind kind = tape_[root].kind;
    const int index = static_cast<int>(result_.groups.size());
    Group& group = result_.groups.emplace_back();
    demands_.emplace_back();
    group.root = group.domain = root;
    const bool is_fused = is_fusible(kind) || kind == Kind::SliceUpdate || has_no_inputs(kind);
    const std::size_t fused_count = is_fused ? fused_inputs(tape_, root).size() : 0;
    for (const EntryId input : tape_.inputs(root).first(tape_[root].input_count - fused_count)) {
      users_[values_[input].value].first_plain = root;
    }
    if (!is_fused) return;
    if (kind == Kind::SliceUpdate) group.domain = tape_.inputs(root).back();
    if (kind == Kind::Reduce) give_rows_to_root(group, root);
    group.members.push_back({root, {}, true});
    add_demands(group, group.members.back(), demands_.back());
    note_uses(index, root);
  }

  void add_demands(const Group& group, const Member& member, std::vector<Demand>& demands) const {
    for (const EntryId input : fused_inputs(tape_, member.entry)) {
      Demand demand{values_[input].value, reach_input(tape_, values_, group, member, input)};
      values_.extend_to_value(demand.reach.path, input);
      if (std::find(demands.begin(), demands.end(), demand) == demands.end()) {
        demands.push_back(std::move(demand));
      }
    }
  }

  void note_uses(int group, EntryId member) {
    for (const EntryId input : fused_inputs(tape_, member)) {
      Users& users = users_[values_[input].value];
      if (users.groups.size() <= most_repeats &&
          std::find(users.groups.begin(), users.groups.end(), group) == users.groups.end())
        users.groups.push_back(group);
      users.first_group = std::max(users.first_group, group);
    }
  }

  bool try_join(EntryId id) {
    const Users& users = users_[id];
    if (users.first_group == -1) return false;
    const bool is_wanted_whole = values_[id].is_kept || users.first_plain != never;
    if (!is_wanted_whole && users.groups.size() > 1 && widens(id) && try_repeat(id)) return true;
    while (!is_wanted_whole && try_merge_users(id)) {
    }
    std::optional<Proposal> proposal =
        propose(id, users.first_group, is_wanted_whole || users.groups.size() > 1);
    if (proposal) accept(users.first_group, std::move(*proposal));
    return proposal.has_value();
  }

  [[nodiscard]] bool widens(EntryId id) const {
    const Node& node = tape_.node(id);
    return node.is_map(MapOp::Cast) &&
           size_of(node.dtype) > size_of(tape_.node(tape_.inputs(id).front()).dtype);
  }

  /// Has every group that uses the value compute it.
  bool try_repeat(EntryId id) {
    const SmallVector<int, 2>& groups = users_[id].groups;
    if (groups.size() > most_repeats) return false;
    std::vector<Proposal> proposals;
    for (const int group : groups) {
      std::optional<Proposal> proposal = propose(id, group, false);
      if (!proposal) return false;
      proposals.push_back(std::move(*proposal));
    }
    for (std::size_t i = 0; i < groups.size(); ++i) accept(groups[i], std::move(proposals[i]));
    return true;
  }

  /// Moves the earliest group that uses the value into the next. See Note [Merging groups].
  bool try_merge_users(EntryId id) {
    SmallVector<int, 2> groups = users_[id].groups;
    if (groups.size() < 2 || groups.size() > most_repeats) return false;
    std::sort(groups.begin(), groups.end());
    const int from = groups.back();
    const int into = groups[groups.size() - 2];
    if (!maps_directly(from, id) || !maps_directly(into, id) || !ends_in_outputs(from))
      return false;

    Group& moved = result_.groups[from];
    Group merged = result_.groups[into];
    for (const Member& member : moved.members) {
      const auto place =
          std::ranges::lower_bound(merged.members, member.entry, std::greater(), &Member::entry);
      if (place == merged.members.end() || place->entry != member.entry) {
        merged.members.insert(place, member);
      } else if (place->reach != member.reach) {
        return false;
      }
    }
    std::vector<Demand> demands = demands_[into];
    for (const Demand& demand : demands_[from]) {
      if (std::ranges::find(demands, demand) == demands.end()) demands.push_back(demand);
    }
    // It must leave room for the value itself.
    if (!fits(merged, {{}, {id, {}, false}, demands, {}})) return false;

    for (const Member& member : moved.members) {
      for (const EntryId input : fused_inputs(tape_, member.entry))
        move_use(users_[values_[input].value], from, into);
    }
    result_.groups[into] = std::move(merged);
    demands_[into] = std::move(demands);
    moved.domain = no_entry;
    return true;
  }

  /// Whether the group is element-wise, and has the value's own indices.
  [[nodiscard]] bool maps_directly(int index, EntryId value) const {
    const Group& group = result_.groups[index];
    return tape_[group.root].kind == Kind::Map && group.rows.reduced == 0 &&
           tape_.node(group.root).device == tape_.node(value).device &&
           std::ranges::all_of(demands_[index], [&](const Demand& demand) {
             return demand.value != value || demand.reach == Reach{};
           });
  }

  /// Whether no other step reads what the group stores.
  [[nodiscard]] bool ends_in_outputs(int index) const {
    return std::ranges::all_of(result_.groups[index].members, [&](const Member& member) {
      const Users& users = users_[member.entry];
      return !member.is_stored ||
             (users.first_plain == never &&
              std::ranges::all_of(users.groups, [&](int user) { return user == index; }));
    });
  }

  void move_use(Users& users, int from, int into) const {
    SmallVector<int, 2>& groups = users.groups;
    if (groups.size() > most_repeats) {
      // Which group is now the earliest is not known, so the value joins none.
      if (users.first_group == from)
        users.first_plain = std::min(users.first_plain, result_.groups[from].root);
      return;
    }
    const auto is_either = [&](int group) { return group == from || group == into; };
    groups.resize(std::remove_if(groups.begin(), groups.end(), is_either) - groups.begin());
    groups.push_back(into);
    users.first_group = std::ranges::max(groups);
  }

  std::optional<Proposal> propose(EntryId id, int index, bool is_stored) {
    const Group& group = result_.groups[index];
    if (users_[id].first_plain <= group.root ||
        tape_.node(id).device != tape_.node(group.root).device ||
        reads_array_being_updated(id, group))
      return std::nullopt;
    Proposal proposal{{group.root, {}, group.domain, group.rows}, {id, {}, is_stored}, {}, {}};
    if (!settle_reach(demands_[index], proposal) || !admits(proposal)) return std::nullopt;
    add_demands(proposal.group, proposal.member, proposal.demands);
    if (!fits(group, proposal)) return std::nullopt;
    return proposal;
  }

  void accept(int index, Proposal proposal) {
    Group& group = result_.groups[index];
    group.domain = proposal.group.domain;
    group.rows = proposal.group.rows;
    group.members.push_back(std::move(proposal.member));
    demands_[index] = std::move(proposal.demands);
    for (Guard& guard : proposal.guards) result_.guards.push_back(std::move(guard));
    note_uses(index, group.members.back().entry);
  }

  /// A kernel that reads an array cannot update it in place, and the array may be far larger than
  /// the update that would be kept out of memory.
  [[nodiscard]] bool reads_array_being_updated(EntryId id, const Group& group) const {
    if (tape_[group.root].kind != Kind::SliceUpdate) return false;
    return values_.is_read_by(values_[tape_.inputs(group.root).front()].value, tape_.inputs(id));
  }

  /// Takes the new member's own demands out, which must all reach it in the same way.
  bool settle_reach(const std::vector<Demand>& demands, Proposal& proposal) {
    std::optional<Reach> agreed;
    for (const Demand& demand : demands) {
      if (demand.value != proposal.member.entry) {
        proposal.demands.push_back(demand);
        continue;
      }
      const Reach reach = spreads_a_row_value(demand.reach, proposal)
                              ? Reach{other_than(demand.reach.space), {}}
                              : demand.reach;
      if (agreed && *agreed != reach) return false;
      agreed = reach;
    }
    proposal.member.reach = std::move(*agreed);
    return true;
  }

  /// Whether `reach` repeats a value along the group's rows. A group with no rows yet takes those
  /// of the Reduce that the value comes from.
  bool spreads_a_row_value(const Reach& reach, Proposal& proposal) {
    Group& group = proposal.group;
    if (reach.path.size() != 1 || group.level_of(reach.space) != Level::Element) return false;
    const EntryId reduce =
        group.rows.reduced != 0 ? group.rows.reduce : values_[proposal.member.entry].reduce;
    if (reduce == no_entry || reach.path.front().added != reduced_axes(reduce)) return false;
    if (!has_domain_of(reduce, proposal) || !takes_whole_rows(reduce)) return false;
    if (group.rows.reduced == 0) group.rows = {reduced_axes(reduce), reduce, false};
    return true;
  }

  bool has_domain_of(EntryId reduce, Proposal& proposal) const {
    const EntryId input = tape_.inputs(reduce).front();
    const EntryId domain = proposal.group.domain;
    return input == domain || assume({Guard::Test::SameShape, input, domain}, proposal);
  }

  bool takes_whole_rows(EntryId reduce) {
    const EntryId input = tape_.inputs(reduce).front();
    // Either answer is guarded: each is much the slower one for the other's sizes.
    Guard guard{Guard::Test::WholeRows, reduce, input};
    guard.expected = guard.evaluate(tape_);
    if (!std::exchange(users_[reduce].has_rows_guard, true)) result_.guards.push_back(guard);
    return guard.expected;
  }

  bool assume(Guard guard, Proposal& proposal) const {
    if (!guard.evaluate(tape_)) return false;
    proposal.guards.push_back(std::move(guard));
    return true;
  }

  bool admits(Proposal& proposal) const {
    const Member& member = proposal.member;
    const Path& path = member.reach.path;
    const Node& node = tape_.node(member.entry);
    Group& group = proposal.group;
    if (!path.empty() && (member.is_stored || node.kind == Kind::Reduce)) return false;
    if (node.kind == Kind::Reduce) {
      if (group.rows.reduced == 0) {
        give_rows_to_root(group, member.entry);
        return true;
      }
      return group.level_of(member.reach.space) == Level::Row &&
             reduced_axes(member.entry) == group.rows.reduced &&
             has_domain_of(member.entry, proposal);
    }

    // Under a broadcast an op is done again for each repeat, which only a cast is worth.
    const auto is_broadcast = [](const PathStep& step) { return step.view == no_entry; };
    const bool is_cast = node.is_map(MapOp::Cast);
    if (path.size() > longest_path) return false;
    if (!is_cast && std::any_of(path.begin(), path.end(), is_broadcast)) return false;

    const auto is_reshape = [&](const PathStep& step) {
      return step.view != no_entry && tape_[step.view].kind == Kind::Reshape;
    };
    if (std::none_of(path.begin(), path.end(), is_reshape)) return true;
    const std::span<const EntryId> inputs = tape_.inputs(member.entry);
    return std::all_of(inputs.begin(), inputs.end(), [&](EntryId input) {
      const EntryId value = values_[input].value;
      if (values_.is_free(value) && !values_[value].uses_index) return true;
      const Reach reach = reach_input(tape_, values_, group, member, input);
      return assume({Guard::Test::Viewable, input, no_entry, reach.path}, proposal);
    });
  }

  [[nodiscard]] bool fits(const Group& group, const Proposal& proposal) const {
    const auto is_stored = [](const Member& member) { return member.is_stored; };
    int operands =
        static_cast<int>(std::count_if(group.members.begin(), group.members.end(), is_stored) +
                         (proposal.member.is_stored ? 1 : 0));
    int instructions = operands + static_cast<int>(group.members.size()) + 1;
    SmallVector<EntryId, 8> computed;
    for (const Demand& demand : proposal.demands) {
      const Values::Facts& facts = values_[demand.value];
      const Kind kind = tape_[demand.value].kind;
      instructions += std::max(facts.free_cost, 1);
      if (facts.free_cost == 0 || facts.uses_index) ++operands;
      const bool is_computed = facts.free_cost == 0 && kind != Kind::Input && !is_fusible(kind);
      if (is_computed &&
          std::find(computed.begin(), computed.end(), demand.value) == computed.end()) {
        computed.push_back(demand.value);
      }
    }
    return operands <= max_program_operands && instructions <= max_program_instructions &&
           computed.size() <= most_computed_operands;
  }

  const Tape& tape_;
  const Values& values_;
  std::vector<Users> users_;
  std::vector<std::vector<Demand>> demands_;  ///< For each group.
  FusionGroups result_;
};

}  // namespace

Reach reach_input(const Tape& tape, const Values& values, const Group& group, const Member& member,
                  EntryId input) {
  Reach reach = member.reach;
  const Kind kind = tape[member.entry].kind;
  if (kind == Kind::Reduce) reach.space = group.rows.are_roots_space ? Space::Other : Space::Root;
  if (kind == Kind::Map) values.extend_by_broadcast(reach.path, input, member.entry);
  return reach;
}

FusionGroups fuse_vertically(const Tape& tape, const Values& values) {
  return VerticalFusion(tape, values).run();
}

}  // namespace ferrule::detail
