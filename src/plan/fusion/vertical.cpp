#include "plan/fusion/vertical.h"

#include <algorithm>
#include <limits>

#include "plan/fusion/duplication.h"
#include "plan/fusion/lowering.h"

namespace ferrule::detail {
namespace {

/// How many groups may compute one value.
constexpr std::size_t most_groups = 4;

class VerticalFusion {
 public:
  VerticalFusion(const Tape& tape, const Values& values)
      : tape_(tape),
        values_(values),
        allowed_copies_(count_allowed_copies(tape, values)),
        users_(tape.size()) {}

  FusionGroups run() && {
    for (EntryId id = tape_.size(); id-- > 0;) {
      const Kind kind = tape_[id].kind;
      if (kind == Kind::Alias) need_in_memory(values_[id].value, id);
      if (!values_.is_value(id) || kind == Kind::Input || kind == Kind::Result) continue;
      if (values_.is_free(id)) {
        if (is_wanted_whole(id)) start_groups(id);
      } else if (tape_.fusion() == Fusion::Off || !try_join(id)) {
        start_groups(id);
      }
    }
    return {gather_parts(), std::move(guards_)};
  }

 private:
  static constexpr EntryId never = std::numeric_limits<EntryId>::max();

  struct Users {
    /// The fused groups, up to one more than `most_groups`. Later ones were made first.
    SmallVector<int, 2> groups;
    int first_group = -1;
    bool has_rows_guard = false;
    EntryId first_whole = never;  ///< The earliest root that needs it in memory.
  };

  /// A group as it would be with one more value.
  struct Proposal {
    Group group;
    std::vector<Guard> guards = {};
    std::size_t copies = 0;
  };

  void need_in_memory(EntryId value, EntryId root) {
    users_[value].first_whole = std::min(users_[value].first_whole, root);
  }

  [[nodiscard]] bool is_wanted_whole(EntryId value) const {
    return values_[value].is_kept || users_[value].first_whole != never;
  }

  void start_groups(EntryId root) {
    const Kind kind = tape_[root].kind;
    const std::span<const EntryId> inputs = tape_.inputs(root);
    std::size_t fused_count = fused_inputs(tape_, root).size();
    if (kind == Kind::Concatenate) {
      const auto is_copied = [&](EntryId part) {
        return values_.is_in_memory(values_[part].value);
      };
      if (fused_count != 0 && !std::ranges::all_of(inputs, is_copied)) return start_parts(root);
      fused_count = 0;
    }
    Group group{.root = root, .domain = root};
    const bool is_update = kind == Kind::SliceUpdate || kind == Kind::Scatter;
    const std::size_t first = is_update && values_.starts_from_constant(root) ? 1 : 0;
    for (std::size_t i = first; i < inputs.size() - fused_count; ++i)
      group.whole_reads.push_back(values_[inputs[i]].value);
    if (is_update) group.domain = inputs[1];
    if (fused_count != 0 || has_no_inputs(kind)) {
      if (is_reduction(kind)) give_rows(group, root);
      const Reach reach{is_reduction(kind) ? Level::Row : Level::Element, {}};
      group.add_member(tape_, values_, {root, reach, true, kind == Kind::SliceUpdate ? 1 : -1});
    }
    groups_.push_back(std::move(group));
    note_uses(static_cast<int>(groups_.size()) - 1);
  }

  /// Parts of one shape are siblings in one kernel, as the gradients of a layer's gates are.
  void start_parts(EntryId root) {
    const std::span<const EntryId> parts = tape_.inputs(root);
    const std::size_t first = groups_.size();
    for (auto part = static_cast<int>(parts.size()); part-- > 0;) {
      const auto is_alike = [&](const Group& group) {
        return assume_same_shape(tape_, values_, parts[part], group.domain, guards_);
      };
      auto group = std::find_if(groups_.begin() + first, groups_.end(), is_alike);
      if (group == groups_.end())
        group = groups_.insert(group, {.root = root, .domain = parts[part]});
      group->add_member(tape_, values_, {root, {}, true, part});
    }
    for (std::size_t index = first; index < groups_.size(); ++index)
      note_uses(static_cast<int>(index));
  }

  /// Puts the groups into the tape's order, with those of one Concatenate together.
  std::vector<Group> gather_parts() {
    std::vector<Group> gathered;
    for (std::size_t index = groups_.size(); index-- > 0;) {
      Group& group = groups_[index];
      if (!shares_root(index)) {
        gathered.push_back(std::move(group));
        continue;
      }
      if (gathered.empty() || gathered.back().root != group.root)
        gathered.push_back({.root = group.root, .domain = group.root});
      gathered.back().parts.push_back(std::move(group));
    }
    return gathered;
  }

  [[nodiscard]] bool shares_root(std::size_t index) const {
    const EntryId root = groups_[index].root;
    return (index > 0 && groups_[index - 1].root == root) ||
           (index + 1 < groups_.size() && groups_[index + 1].root == root);
  }

  void note_uses(int index) {
    const Group& group = groups_[index];
    for (const EntryId value : group.whole_reads) need_in_memory(value, group.root);
    for (const Demand& demand : group.demands) {
      Users& users = users_[demand.value];
      if (users.groups.size() <= most_groups &&
          std::ranges::find(users.groups, index) == users.groups.end())
        users.groups.push_back(index);
      users.first_group = std::max(users.first_group, index);
    }
  }

  bool try_join(EntryId id) {
    const Users& users = users_[id];
    if (users.first_group == -1) return false;
    if (!is_fusible(tape_, id))
      return !is_wanted_whole(id) && suits_pieces(id) && try_duplicate(id, SIZE_MAX);
    if (!is_wanted_whole(id) && allowed_copies_[id] > 1 && try_duplicate(id, allowed_copies_[id]))
      return true;
    std::optional<Proposal> proposal =
        propose(id, users.first_group, is_wanted_whole(id) || users.groups.size() > 1, 1);
    if (proposal) accept(users.first_group, std::move(*proposal));
    return proposal.has_value();
  }

  /// Whether it is a padded array, or a Concatenate that would copy what is in memory anyway.
  [[nodiscard]] bool suits_pieces(EntryId id) const {
    const std::span<const EntryId> inputs = tape_.inputs(id);
    const Kind kind = tape_[id].kind;
    const bool pads = kind == Kind::SliceUpdate && tape_[inputs[0]].kind == Kind::Broadcast &&
                      tape_.node(tape_.inputs(inputs[0]).front()).size == 1;
    const auto is_copied = [&](EntryId part) {
      const EntryId value = values_[part].value;
      return !values_.is_free(value) && (values_.is_in_memory(value) || values_[value].uses > 1);
    };
    return !tape_.spills() && (pads || (kind == Kind::Concatenate &&
                                        std::ranges::any_of(fused_inputs(tape_, id), is_copied)));
  }

  /// Has every group that uses the value compute it, in each way that it reaches it.
  bool try_duplicate(EntryId id, std::size_t most_copies) {
    const SmallVector<int, 2> groups = users_[id].groups;
    if (groups.size() > most_groups) return false;
    std::vector<Proposal> proposals;
    for (const int group : groups) {
      std::optional<Proposal> proposal = propose(id, group, false, most_copies);
      if (!proposal) return false;
      most_copies -= proposal->copies;
      proposals.push_back(std::move(*proposal));
    }
    for (std::size_t i = 0; i < groups.size(); ++i) accept(groups[i], std::move(proposals[i]));
    return true;
  }

  std::optional<Proposal> propose(EntryId id, int index, bool is_stored, std::size_t most_copies) {
    const EntryId root = groups_[index].root;
    if (users_[id].first_whole <= root || tape_.node(id).device != tape_.node(root).device ||
        (shares_root(index) && (is_stored || is_reduction(tape_[id].kind))))
      return std::nullopt;
    Proposal proposal{groups_[index]};
    Group& group = proposal.group;
    const SmallVector<Reach, 2> reaches = take_reaches(id, proposal);
    proposal.copies = reaches.size();
    if (proposal.copies > most_copies) return std::nullopt;
    for (const Reach& reach : reaches) {
      Member member{id, reach, is_stored};
      if (!admits(member, proposal) || !spares_updates(member, proposal)) return std::nullopt;
      group.add_member(tape_, values_, std::move(member));
    }
    if (!group.fits(tape_, values_) || !can_lay_out(tape_, values_, group)) return std::nullopt;
    return proposal;
  }

  void accept(int index, Proposal proposal) {
    groups_[index] = std::move(proposal.group);
    guards_.insert(guards_.end(), proposal.guards.begin(), proposal.guards.end());
    note_uses(index);
  }

  /// Takes the value's own demands out, and gives the ways in which they reach it.
  SmallVector<Reach, 2> take_reaches(EntryId id, Proposal& proposal) {
    Group& group = proposal.group;
    SmallVector<Reach, 2> reaches;
    for (const Demand& demand : group.demands) {
      if (demand.value != id) continue;
      Reach reach = demand.reach;
      if (is_fusible(tape_, id) && spreads_a_row_value(id, reach, proposal))
        reach = {Level::Row, {reach.path.begin() + 1, reach.path.end()}};
      group.needs_layout_guard |= values_[demand.input].is_reshaped;
      if (std::ranges::find(reaches, reach) == reaches.end()) reaches.push_back(std::move(reach));
    }
    std::erase_if(group.demands, [&](const Demand& demand) { return demand.value == id; });
    return reaches;
  }

  [[nodiscard]] bool may_have_rows(const Group& group) const {
    const Kind kind = tape_[group.root].kind;
    return kind != Kind::Scatter && kind != Kind::Scan;
  }

  /// Whether `reach` repeats the value along the group's rows. A group with no rows yet takes those
  /// of the reduction that the value comes from. See Note [Finding rows].
  bool spreads_a_row_value(EntryId id, const Reach& reach, Proposal& proposal) {
    Group& group = proposal.group;
    if (reach.level != Level::Element || reach.path.empty() || !may_have_rows(group) ||
        (group.reduced == 0 && reach.path.size() != 1))
      return false;
    const PathStep& step = reach.path.front();
    const EntryId reduction = group.reduced != 0 ? group.reduction : values_[id].reduce;
    if (step.type != PathStep::Type::Broadcast || reduction == no_entry ||
        step.detail != reduced_axes(tape_, reduction) ||
        !assume_same_shape(tape_, values_, step.entry, tape_.inputs(reduction).front(),
                           proposal.guards) ||
        !takes_whole_rows(reduction))
      return false;
    if (group.reduced == 0) {
      group.domain = step.entry;
      group.reduced = step.detail;
      group.reduction = reduction;
    }
    return true;
  }

  bool takes_whole_rows(EntryId reduction) {
    // Either answer is guarded: each is much the slower one for the other's sizes.
    Guard guard{Guard::Test::WholeRows, reduction};
    guard.expected = guard.evaluate(tape_);
    if (!std::exchange(users_[reduction].has_rows_guard, true)) guards_.push_back(guard);
    return guard.expected;
  }

  void give_rows(Group& group, EntryId reduction) const {
    group.domain = tape_.inputs(reduction).front();
    group.reduced = reduced_axes(tape_, reduction);
    group.reduction = reduction;
    for (Member& member : group.members) member.reach.level = Level::Row;
    for (Demand& demand : group.demands) demand.reach.level = Level::Row;
  }

  bool admits_reduction(Member& member, Proposal& proposal) const {
    Group& group = proposal.group;
    if (!member.reach.path.empty() || !may_have_rows(group)) return false;
    if (group.reduced == 0) {
      give_rows(group, member.entry);
      member.reach.level = Level::Row;
      return true;
    }
    return member.reach.level == Level::Row && reduced_axes(tape_, member.entry) == group.reduced &&
           assume_same_shape(tape_, values_, tape_.inputs(member.entry).front(), group.domain,
                             proposal.guards);
  }

  bool admits(Member& member, Proposal& proposal) const {
    const Path& path = member.reach.path;
    const Node& node = tape_.node(member.entry);
    if (is_reduction(node.kind)) return admits_reduction(member, proposal);
    if (path.size() > longest_path) return false;
    if (is_piecewise(tape_, member)) return true;
    const auto only_permutes = [&](const PathStep& step) {
      return step.type == PathStep::Type::View && tape_[step.entry].kind == Kind::Transpose;
    };
    // What is stored or checked must be so at each of its elements, once.
    const bool is_checked =
        node.kind == Kind::Gather && node.places().out_of_bounds == OutOfBounds::Raise;
    if (member.is_stored || is_checked) return std::ranges::all_of(path, only_permutes);
    // Under a broadcast an op is done again for each repeat, which only a cast is worth. A copy is
    // made for the sake of its layout, and indices can be stored in the place of their source.
    const EntryId input = tape_.inputs(member.entry).front();
    const bool converts = node.is_map(MapOp::Cast) && tape_.node(input).dtype != node.dtype &&
                          (!is_integer(node.dtype) || !is_floating(tape_.node(input).dtype) ||
                           values_.is_in_memory(values_[input].value));
    return !has_step(path, PathStep::Type::Part) &&
           (converts || !has_step(path, PathStep::Type::Broadcast));
  }

  /// An array that is still to be read cannot be updated in place, and it may be far larger than
  /// what fusion would keep out of memory.
  bool spares_updates(const Member& member, Proposal& proposal) const {
    const EntryId root = proposal.group.root;
    const bool is_map = tape_[member.entry].kind == Kind::Map;
    return std::ranges::all_of(tape_.inputs(member.entry), [&](EntryId input) {
      const EntryId value = values_[input].value;
      if (!values_[value].is_updated) return true;
      const Kind kind = tape_[root].kind;
      if ((kind != Kind::SliceUpdate && kind != Kind::Scatter) ||
          value != values_[tape_.inputs(root).front()].value)
        return is_map || is_reduction(tape_[member.entry].kind);
      if (kind == Kind::Scatter) return false;
      const bool is_direct =
          is_map && member.reach == Reach{} && values_[input].shape == values_[member.entry].shape;
      return (is_direct && assume({Guard::Test::SameWindow, root, input}, proposal)) ||
             assume({Guard::Test::LargeWindow, root}, proposal);
    });
  }

  bool assume(const Guard& guard, Proposal& proposal) const {
    if (!guard.evaluate(tape_)) return false;
    proposal.guards.push_back(guard);
    return true;
  }

  const Tape& tape_;
  const Values& values_;
  const std::vector<int> allowed_copies_;
  std::vector<Users> users_;
  std::vector<Group> groups_;  ///< From the latest.
  std::vector<Guard> guards_;
};

}  // namespace

FusionGroups fuse_vertically(const Tape& tape, const Values& values) {
  return VerticalFusion(tape, values).run();
}

}  // namespace ferrule::detail
