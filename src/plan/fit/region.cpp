#include "plan/fit/region.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "plan/fit/totals.h"

namespace ferrule::detail {
namespace {

constexpr std::size_t most_members_of_a_node = 6;
constexpr std::size_t most_passes = 1024;
constexpr std::int64_t many_units = 32;
constexpr std::uint64_t golden_ratio = 0x9e3779b97f4a7c15;

}  // namespace

Region::Region(const Round& round, EntryId seed, ChunkAxes split, Reach reach, StepId step)
    : round_(round), tape_(round.tape), seed_(seed), reach_(reach), step_(step) {
  if (!admit(seed, std::move(split), 0)) return;
  spread();
  close_gaps();
  link();
  find_exits();
  find_phases();
  make_passes();
  if (passes_.size() > most_passes || (round.has_any_effects && !keeps_effects_in_order()))
    passes_.clear();
}

std::string Region::describe() const {
  return fmt::format("{} {} with {} other ops", op_name(tape_.node(seed_)),
                     to_string(tape_.node(seed_).shape), nodes_.size() - 1);
}

std::uint64_t Region::fingerprint() const {
  std::uint64_t hash = 0;
  for (const Member& member : members_)
    hash = (hash + member.id) * golden_ratio + member.split.cut.axis;
  return hash;
}

Bytes Region::size_of_entry(EntryId id) const {
  return static_cast<Bytes>(tape_.node(id).size_bytes());
}

/// A small view that is read whole would need all that it is a view of.
bool Region::is_large(EntryId id) const {
  const Bytes size = std::max(size_of_entry(id), size_of_entry(tape_.base_of(id)));
  return static_cast<double>(size) * reach_.ratio >= static_cast<double>(size_of_entry(seed_));
}

bool Region::is_too_large(EntryId id) const { return size_of_entry(id) > round_.room / 4 * 3; }

bool Region::is_kept(EntryId id) const {
  const bool is_own_value = !is_view(tape_[id].kind) || tape_[id].kind == Kind::Output;
  return (tape_[id].is_held || is_own_value) && tape_[tape_.base_of(id)].kind != Kind::Input &&
         round_.plan.values[round_.plan.value_of[id]].is_kept;
}

/// A view that is kept must keep its layout.
bool Region::can_be_copied(EntryId view) const {
  for (std::vector<EntryId> stack{view}; !stack.empty();) {
    const EntryId id = stack.back();
    stack.pop_back();
    if (tape_[id].is_held || tape_[id].kind == Kind::Alias || tape_[id].kind == Kind::Replaced)
      return false;
    for (const EntryId consumer : round_.consumers[id]) {
      if (round_.is_replaced[consumer]) return false;
      if (is_view(tape_[consumer].kind)) stack.push_back(consumer);
    }
  }
  return true;
}

std::uint64_t Region::lineage_of_input(const Member& member, std::size_t input) const {
  if (!moves_chunks(tape_, member.id, member.split, input)) return member.lineage;
  return (member.lineage + member.id + 1) * golden_ratio + input;
}

Region::MemberId Region::find(EntryId id, Cut cut, std::uint64_t lineage) const {
  const auto node = nodes_.find(id);
  if (!cut || node == nodes_.end()) return outside;
  for (const MemberId member : node->second.members) {
    if (members_[member].split.cut == cut && members_[member].lineage == lineage) return member;
  }
  return outside;
}

bool Region::admit(EntryId id, std::optional<ChunkAxes> split, std::uint64_t lineage) {
  if (!split || round_.is_replaced[id] || round_.is_rewired[id] ||
      (is_leaf(tape_, id) && round_.stored_bytes(tape_.base_of(id)) == 0))
    return false;
  const StepId step = round_.step_of(id);
  if (step >= 0 && !is_view(tape_[id].kind) && !tape_.inputs(id).empty() &&
      std::abs(step - step_) > reach_.distance)
    return false;
  // Beyond a halo, the lengths need have nothing in common.
  const bool has_halo = has_halo_ || split->has_halo;
  const std::int64_t units =
      has_halo && units_ != 0 ? std::min(units_, split->units) : std::gcd(units_, split->units);
  if (units == 1 || (reach_.keeps_units && units < std::min(units_, many_units))) return false;
  const Kind kind = tape_[id].kind;
  if ((kind == Kind::SliceUpdate || kind == Kind::Scatter) && split->cut && is_kept(id)) {
    // An array that is updated in place would be copied.
    const EntryId base = tape_.base_of(tape_.inputs(id).front());
    if (tape_[base].kind == Kind::Input && !tape_[base].is_held) return false;
  }
  units_ = units;
  has_halo_ = has_halo;
  nodes_[id].members.push_back(static_cast<MemberId>(members_.size()));
  members_.push_back({id, std::move(*split), lineage});
  return true;
}

void Region::admit_inputs(MemberId id) {
  const std::span<const EntryId> inputs = node_inputs(tape_, members_[id].id);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const EntryId input = inputs[i];
    const Cut cut = members_[id].split.inputs[i];
    const std::uint64_t lineage = lineage_of_input(members_[id], i);
    if (!cut || find(input, cut, lineage) != outside) continue;
    const auto node = nodes_.find(input);
    const bool is_custom = tape_[input].kind == Kind::Custom;
    // Read in chunks, it would have to be stored.
    const bool is_fused_away =
        round_.step_of(input) >= 0 && round_.stored_bytes(round_.plan.value_of[input]) == 0;
    const bool is_worth = node == nodes_.end()
                              ? is_custom || is_large(input) || is_fused_away
                              : node->second.members.size() < most_members_of_a_node &&
                                    (is_custom || is_fused_away || is_view(tape_[input].kind) ||
                                     size_of_entry(input) > round_.room / 8);
    if (is_worth) admit(input, split_along(tape_, input, cut), lineage);
  }
}

bool Region::admit_through(EntryId consumer, EntryId id, Cut cut, std::uint64_t lineage) {
  const std::span<const EntryId> inputs = node_inputs(tape_, consumer);
  if (size_of_entry(consumer) <= std::min(size_of_entry(id) / 2, round_.room / 8) &&
      can_be_copied(consumer) && admit(consumer, collect_slice(tape_, consumer, cut), lineage))
    return true;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i] != id) continue;
    std::optional<ChunkAxes> split = split_through(tape_, consumer, i, cut);
    if (split && (split->cut || !is_too_large(consumer)) &&
        admit(consumer, std::move(split), lineage))
      return true;
  }
  return false;
}

void Region::admit_consumers(MemberId member) {
  const EntryId id = members_[member].id;
  const Cut cut = members_[member].split.cut;
  const bool is_custom = tape_[id].kind == Kind::Custom;
  if (!cut || !(is_custom || is_large(id))) return;
  for (const EntryId consumer : round_.consumers[id]) {
    if (nodes_.contains(consumer) || admit_through(consumer, id, cut, members_[member].lineage) ||
        is_custom || !is_too_large(tape_.base_of(id)))
      continue;
    // It can never be whole, so it is computed again in another way.
    for (int axis = 0; axis < std::ssize(tape_.node(id).shape); ++axis) {
      if (split_along(tape_, id, {axis}) && admit_through(consumer, id, {axis}, 0)) break;
    }
  }
}

void Region::spread() {
  for (; spread_count_ < members_.size(); ++spread_count_) {
    admit_inputs(static_cast<MemberId>(spread_count_));
    admit_consumers(static_cast<MemberId>(spread_count_));
  }
}

/// Takes in the small values that lie between members, as the maxima of a softmax do.
void Region::close_gaps() {
  const EntryId first = nodes_.begin()->first;
  const EntryId last = nodes_.rbegin()->first;
  std::vector<bool> leads_in(last + 1);
  for (const auto& [id, node] : nodes_) leads_in[id] = true;
  for (EntryId id = last; id > first; --id) {
    if (!leads_in[id]) continue;
    for (const EntryId input : node_inputs(tape_, id)) leads_in[input] = true;
  }
  for (auto node = nodes_.begin(); node != nodes_.end() && node->first < last; ++node) {
    const MemberId member = node->second.members.front();
    const Cut cut = members_[member].split.cut;
    for (const EntryId consumer : round_.consumers[node->first]) {
      // Through the others, it could take in a whole network.
      const Kind kind = tape_[consumer].kind;
      const bool is_light = kind != Kind::Matmul && kind != Kind::Composite && kind != Kind::Custom;
      if (cut && consumer < last && leads_in[consumer] && !nodes_.contains(consumer) &&
          (is_light || !reach_.keeps_units))
        admit_through(consumer, node->first, cut, members_[member].lineage);
    }
  }
  // A loop is cut with all of its results.
  for (; spread_count_ < members_.size(); ++spread_count_) {
    if (tape_[members_[spread_count_].id].kind == Kind::Custom)
      admit_consumers(static_cast<MemberId>(spread_count_));
  }
}

/// Puts the members into the tape's order too.
void Region::link() {
  std::vector<Member> sorted;
  sorted.reserve(members_.size());
  for (auto& [id, node] : nodes_) {
    for (MemberId& member : node.members)
      sorted.push_back(std::move(members_[std::exchange(member, sorted.size())]));
  }
  members_ = std::move(sorted);
  for (Member& member : members_) {
    const std::span<const EntryId> inputs = node_inputs(tape_, member.id);
    for (std::size_t i = 0; i < inputs.size(); ++i)
      member.inputs.push_back(find(inputs[i], member.split.inputs[i], lineage_of_input(member, i)));
  }
}

void Region::find_exits() {
  std::vector<bool> is_needed(members_.size());
  std::vector<bool> is_read_whole(nodes_.rbegin()->first + 1);
  for (auto each = nodes_.end(); each != nodes_.begin();) {
    const EntryId id = (--each)->first;
    Membership& node = each->second;
    const Member& first = members_[node.members.front()];
    const Kind kind = tape_[id].kind;
    const auto reads_original = [&](EntryId consumer) {
      return !nodes_.contains(consumer) || is_left_whole(consumer);
    };
    if (is_kept(id) || is_read_whole[id] ||
        std::ranges::any_of(round_.consumers[id], reads_original)) {
      const bool is_worth_storing =
          kind == Kind::Output ? first.inputs.front() != outside
          : is_view(kind)
              ? 2 * size_of_entry(id) <= size_of_entry(tape_.base_of(id)) && can_be_copied(id)
              : kind != Kind::Custom && !tape_.inputs(id).empty();
      node.is_exit = is_worth_storing && (round_.step_of(id) >= 0 || is_leaf(tape_, id)) &&
                     (is_kept(id) || !is_too_large(id));
      node.is_left_whole = !node.is_exit;
      if (node.is_exit) is_needed[node.members.front()] = true;
    }
    for (const MemberId member : node.members) {
      const std::span<const EntryId> inputs = node_inputs(tape_, id);
      for (std::size_t i = 0; i < inputs.size() && is_needed[member]; ++i) {
        const MemberId input = members_[member].inputs[i];
        (input == outside ? is_read_whole[inputs[i]] : is_needed[input]) = true;
      }
    }
  }
}

void Region::find_phases() {
  // For each entry: the first phase in which it can be read whole.
  std::vector<int> ready(nodes_.rbegin()->first + 1);
  auto node = nodes_.begin();
  for (EntryId id = node->first; node != nodes_.end(); ++id) {
    const std::span<const EntryId> inputs = node_inputs(tape_, id);
    for (const EntryId input : inputs) ready[id] = std::max(ready[id], ready[input]);
    if (node->first != id) continue;
    for (const MemberId each : node->second.members) {
      Member& member = members_[each];
      for (std::size_t i = 0; i < inputs.size(); ++i) {
        const MemberId input = member.inputs[i];
        member.phase =
            std::max(member.phase, input == outside ? ready[inputs[i]] : members_[input].phase);
      }
    }
    if (node->second.is_exit) ready[id] = members_[node->second.members.front()].phase + 1;
    ++node;
  }
}

/// The exits of a phase share a pass, unless they could not all be in memory at once.
void Region::make_passes() {
  const auto step_of = [&](MemberId member) {
    const EntryId id = members_[member].id;
    if (!is_view(tape_[id].kind) || tape_[id].kind == Kind::Output) return round_.step_of(id);
    // A copy of a view is needed only once it is read.
    EntryId reader = id;
    while (is_view(tape_[reader].kind)) reader = round_.consumers[reader].front();
    return std::max(round_.step_of(reader), 0);
  };
  const auto passing_bytes = [&](MemberId member) {
    const Member& exit = members_[member];
    // Gradients are worth more room, as another pass would do all the work again.
    return is_kept(exit.id) && !tape_.spills()
               ? 0
               : size_of_entry(exit.id) * (exit.split.cut ? 3 : 2) / 2;
  };
  std::map<int, std::vector<MemberId>> phases;
  for (const auto& [id, node] : nodes_) {
    if (node.is_exit) phases[members_[node.members.front()].phase].push_back(node.members.front());
  }
  std::vector<bool> has_carries(members_.size());
  StepId place = 0;
  for (auto& [phase, exits] : phases) {
    std::ranges::stable_sort(exits, {}, step_of);
    const Bytes total =
        std::transform_reduce(exits.begin(), exits.end(), Bytes{0}, std::plus<>(), passing_bytes);
    const Bytes most = total > round_.room ? round_.room / 4 : total;
    for (auto next = exits.begin(); next != exits.end() && passes_.size() <= most_passes;) {
      place = std::max(place, step_of(*next));
      Pass pass{.roots = {*next}, .place = place};
      for (Bytes bytes = passing_bytes(*next++);
           next != exits.end() && (bytes += passing_bytes(*next)) <= most;)
        pass.roots.push_back(*next++);
      add_pass(std::move(pass), has_carries);
    }
  }
}

/// After the passes for any carries that run against it.
void Region::add_pass(Pass pass, std::vector<bool>& has_carries) {
  std::vector<bool> is_needed(members_.size());
  for (const MemberId root : pass.roots) is_needed[root] = true;
  std::optional<Carry> direction;
  std::vector<MemberId> against;
  for (MemberId id = std::ranges::max(pass.roots); id >= 0; --id) {
    if (!is_needed[id]) continue;
    const Member& member = members_[id];
    pass.members.push_back(id);
    for (std::size_t i = 0; i < member.inputs.size(); ++i) {
      if (const MemberId input = source_of(member, i, INT32_MAX); input != outside)
        is_needed[input] = true;
    }
    if (member.split.carry == Carry::None || has_carries[id]) continue;
    if (!direction) direction = member.split.carry;
    if (member.split.carry != direction) against.push_back(id);
  }
  for (const MemberId id : against) {
    if (!has_carries[id]) add_pass({{id}, true, {}, false, pass.place}, has_carries);
  }
  std::ranges::reverse(pass.members);
  pass.runs_backward = direction == Carry::Backward;
  for (const MemberId id : pass.members) has_carries[id] = true;
  for (const MemberId root : pass.roots) {
    if (pass.is_for_carries) break;
    members_[root].pass = static_cast<int>(passes_.size());
    for (const MemberId twin : nodes_.at(members_[root].id).members)
      members_[twin].whole_after = members_[root].pass;
  }
  passes_.push_back(std::move(pass));
}

/// A pass pulls what it reads ahead of its place.
bool Region::keeps_effects_in_order() const {
  return std::ranges::all_of(passes_, [&](const Pass& pass) {
    StepId latest = pass.place - 1;
    for (const MemberId member : pass.members) {
      for (const EntryId input : node_inputs(tape_, members_[member].id)) {
        if (!nodes_.contains(input)) latest = std::max(latest, round_.step_of(input));
      }
    }
    const auto pulled = std::span(round_.plan.steps).subspan(pass.place, latest + 1 - pass.place);
    return std::ranges::none_of(pulled,
                                [&](const Step& step) { return has_effects(tape_, step.root); });
  });
}

Region::MemberId Region::source_of(const Member& member, std::size_t input, int pass) const {
  const MemberId source = member.inputs[input];
  if (source == outside) return outside;
  return members_[source].whole_after < pass ? outside : source;
}

Range Region::share_of(const Member& member, Range units) const {
  const std::int64_t length = length_of(tape_, member.id, member.split);
  const auto place = [&](std::int64_t unit) {
    return length / units_ * unit + length % units_ * unit / units_;
  };
  return {place(units.start), place(units.end)};
}

bool Region::find_ranges(int pass, Range units, std::vector<Range>& ranges) const {
  const Pass& own = passes_[pass];
  ranges.resize(members_.size());
  for (const MemberId id : own.members) ranges[id] = {INT64_MAX, 0};
  for (const MemberId id : own.roots) ranges[id] = share_of(members_[id], units);
  for (std::size_t place = own.members.size(); place-- > 0;) {
    const Member& member = members_[own.members[place]];
    Range& range = ranges[own.members[place]];
    if (member.split.carry != Carry::None) {
      const Range share = share_of(member, units);
      if (range.start < share.start || range.end > share.end) return false;
      range = share;
    }
    if (range.is_empty()) continue;
    range = computed_range(tape_, member.id, member.split, range);
    for (std::size_t i = 0; i < member.inputs.size(); ++i) {
      const MemberId input = source_of(member, i, pass);
      if (input == outside) continue;
      const Range needed = input_range(tape_, member.id, member.split, range, i);
      if (needed.is_empty()) continue;
      ranges[input] = {std::min(ranges[input].start, needed.start),
                       std::max(ranges[input].end, needed.end)};
    }
  }
  return true;
}

std::optional<Region::RunningSum> Region::running_sum_of(const Member& exit) const {
  const Node& node = tape_.node(exit.id);
  if (Total::way_of(tape_, exit.id, exit.split) != Total::Way::Combined ||
      (node.kind == Kind::Reduce && node.as<ReduceAttributes>().op != ReduceOp::Sum))
    return std::nullopt;
  const Dtype dtype = is_half(node.dtype) ? Dtype::Float32 : node.dtype;
  const auto only_use = [&](EntryId id, MapOp op) {
    if (id == no_entry || tape_[id].edges != 1 || tape_[id].is_held) return no_entry;
    const EntryId use = round_.consumers[id].front();
    const Node& user = tape_.node(use);
    const bool suits = tape_[use].kind == Kind::Map && user.is_map(op) && user.dtype == dtype &&
                       user.shape == node.shape && user.device == node.device &&
                       !nodes_.contains(use) && !round_.is_replaced[use];
    return suits ? use : no_entry;
  };
  const EntryId term = node.dtype == dtype ? exit.id : only_use(exit.id, MapOp::Cast);
  const EntryId addition = only_use(term, MapOp::Add);
  if (addition == no_entry) return std::nullopt;
  const std::span<const EntryId> terms = tape_.inputs(addition);
  const EntryId start = terms[terms[0] == term ? 1 : 0];
  const EntryId value = round_.plan.value_of[start];
  if (nodes_.contains(value) || tape_.node(start).shape != node.shape ||
      !round_.is_alive(value, passes_.front().place - 1) ||
      round_.last_step(value) > round_.step_of(addition))
    return std::nullopt;
  return RunningSum{start, addition};
}

}  // namespace ferrule::detail
