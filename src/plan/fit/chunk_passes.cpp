// Making the nodes of a region's passes. See Note [Chunking].
#include <fmt/format.h>

#include <algorithm>

#include "base/environment.h"
#include "base/sizes.h"
#include "ferrule/ops.h"
#include "ops/control/bodies.h"
#include "ops/remaking.h"
#include "plan/fit/clones.h"
#include "plan/fit/region.h"
#include "plan/fit/totals.h"
#include "runtime/device_scope.h"

namespace ferrule::detail {
namespace {

using Member = Region::Member;
using MemberId = Region::MemberId;

/// Or the planner would merge the chunks that read it, or fuse them into one kernel.
Array apart(const Array& a) { return a.size() > 1 ? make_mark(a, Mark::Barrier) : a; }

class PassBuilder {
 public:
  PassBuilder(Round& round, const Region& region, std::int64_t length)
      : round_(round),
        tape_(round.tape),
        region_(region),
        members_(region.members()),
        length_(length),
        count_(ceil_div(region.units(), length)),
        chunks_(members_.size()) {}

  void build(int pass, bool is_loop) {
    pass_ = pass;
    const Region::Pass& own = region_.passes()[pass];
    totals_.clear();
    for (const MemberId id : own.roots) {
      if (own.is_for_carries) break;
      const auto sum = region_.running_sum_of(members_[id]);
      totals_.try_emplace(id, tape_, members_[id].id, members_[id].split,
                          sum ? whole(sum->start) : Array(nullptr));
    }
    for (std::int64_t turn = 0; turn < count_; ++turn) {
      if (is_loop && turn == 1) {
        turn = region_.units() / length_;
        add_loop(turn - 1);
        if (turn == count_) break;
      }
      add_chunk(own.runs_backward ? count_ - 1 - turn : turn);
      note_order();
    }
    for (auto& [id, total] : totals_) finish(members_[id], total);
  }

  /// Puts the totals in the place of the exits.
  void replace() && {
    for (auto& [id, value] : results_) tape_.node(id).stand_for(std::move(value));
    for (const EntryId id : sums_) round_.is_replaced[id] = true;
    for (const auto& [view, copy] : copies_) {
      round_.is_replaced[view] = true;
      for (const EntryId reader : round_.consumers[view]) {
        Node& node = tape_.node(reader);
        if (is_view(tape_[reader].kind) || node.is_replaced) continue;
        for (Array& input : node.inputs) {
          if (input.node() != &tape_.node(view)) continue;
          input = as_read_by(reader, copy);
          round_.is_rewired[reader] = true;
        }
      }
    }
  }

 private:
  /// Inside a loop, what a turn takes from outside.
  struct Turns {
    explicit Turns(std::int64_t its_count) : count(its_count) {}

    LoopBuilder loop;
    std::int64_t count;
    std::map<std::tuple<EntryId, int, std::int64_t>, Array> slices;
  };

  [[nodiscard]] Array whole(EntryId id) const {
    const auto copy = copies_.find(id);
    return copy != copies_.end() ? copy->second : tape_[id].array;
  }

  /// A kernel that took a view's strides also takes a dense array.
  [[nodiscard]] Array as_read_by(EntryId reader, const Array& copy) const {
    const Kind kind = tape_[reader].kind;
    const bool takes_any = kind == Kind::Map || kind == Kind::Reduce || kind == Kind::SliceUpdate ||
                           kind == Kind::Scatter || kind == Kind::Gather;
    return takes_any ? copy : make_aligned(copy, tape_.node(reader).device);
  }

  [[nodiscard]] Range units_of(std::int64_t chunk) const {
    return {chunk * length_, std::min((chunk + 1) * length_, region_.units())};
  }

  /// Of what a member gave for the chunk at hand.
  [[nodiscard]] Array within_chunk(MemberId id, Range range) const {
    const std::int64_t start = ranges_[id].start;
    return part_of(chunks_[id].front(), members_[id].split.cut,
                   {range.start - start, range.end - start});
  }

  /// In a loop, `range` is the first turn's.
  Array part_of_whole(EntryId id, Cut cut, Range range) {
    if (!turns_) return part_of(whole(id), cut, range);
    const auto [slice, is_new] = turns_->slices.try_emplace({id, cut.axis, cut.outer}, nullptr);
    if (!is_new) return slice->second;
    const Range all{range.start, range.start + turns_->count * range.length()};
    const Array runs = part_of(with_runs_apart(whole(id), cut), {cut.axis + 1}, all);
    const Array sequence =
        moveaxis(with_runs_apart(runs, {cut.axis + 1, turns_->count}), cut.axis + 1, 0);
    return slice->second = with_runs_merged(turns_->loop.add_sequence(sequence), cut);
  }

  Array input_of(MemberId id, std::size_t index) {
    const Member& member = members_[id];
    const EntryId input = tape_.inputs(member.id)[index];
    const Cut cut = member.split.inputs[index];
    if (!cut) return apart(whole(input));
    const Range range = input_range(tape_, member.id, member.split, ranges_[id], index);
    if (range.is_empty()) return Array(nullptr);
    const MemberId source = region_.source_of(member, index, pass_);
    return source == Region::outside ? apart(part_of_whole(input, cut, range))
                                     : within_chunk(source, range);
  }

  /// A loop's chunk may be longer than its readers need.
  [[nodiscard]] Array output_of(MemberId id) const {
    const Member& member = members_[id];
    const MemberId loop = member.inputs.front();
    const Array& result = chunks_[loop][tape_.node(member.id).as<OutputAttributes>().index];
    const std::int64_t start = ranges_[id].start - ranges_[loop].start;
    if (!member.split.cut) return result;
    return part_of(result, member.split.cut, {start, start + ranges_[id].length()});
  }

  void compute(MemberId id, std::int64_t chunk) {
    const Member& member = members_[id];
    const Kind kind = tape_[member.id].kind;
    if (kind == Kind::Output) {
      chunks_[id] = {member.inputs.front() != Region::outside
                         ? output_of(id)
                         : part_of(whole(member.id), member.split.cut, ranges_[id])};
      return;
    }
    if (kind == Kind::Iota && turns_) {
      const Node& node = tape_.node(member.id);
      const std::int64_t length = ranges_[id].length();
      const Array starts = (make_iota(turns_->count, node.dtype, node.device) + 1) * length;
      chunks_[id] = {make_iota(length, node.dtype, node.device) +
                     turns_->loop.add_sequence(starts)};
      return;
    }
    SmallVector<Array, 4> inputs;
    for (std::size_t i = 0; i < member.inputs.size(); ++i) inputs.push_back(input_of(id, i));
    if (!member.split.cut)
      return totals_.at(id).add(inputs, ranges_[id], region_.passes()[pass_].runs_backward);
    const bool has_carry = member.split.carry != Carry::None;
    Arrays carry = has_carry ? carries_[{id, chunk}] : Arrays();
    chunks_[id] = compute_chunk(tape_, member.id, member.split, ranges_[id], inputs, carry);
    if (kind == Kind::Input) {
      const Node& node = tape_.node(member.id);
      round_.attempt.draft->note_part(chunks_[id].front(), node,
                                      ranges_[id].window_in(node.shape, member.split.cut.axis));
    }
    if (!has_carry) return;
    // The first pass's are kept for the others.
    const auto next = std::pair(id, chunk + (member.split.carry == Carry::Forward ? 1 : -1));
    if (carries_.emplace(next, carry).second)
      std::ranges::copy(carry, std::back_inserter(new_carries_));
  }

  void compute_members(std::int64_t chunk) {
    region_.find_ranges(pass_, units_of(chunk), ranges_);
    for (const MemberId id : region_.passes()[pass_].members) {
      const DeviceScope scope(tape_.node(members_[id].id).device);
      if (!ranges_[id].is_empty()) compute(id, chunk);
    }
  }

  void add_chunk(std::int64_t chunk) {
    compute_members(chunk);
    for (auto& [id, total] : totals_) {
      const Member& member = members_[id];
      const Range share = region_.share_of(member, units_of(chunk));
      if (total.way() == Total::Way::SideBySide) total.add(within_chunk(id, share), share);
      if (total.way() != Total::Way::Last) continue;
      const bool ends_first = members_[member.inputs.front()].split.carry == Carry::Backward;
      if (chunk == (ends_first ? 0 : count_ - 1)) total.add(chunks_[id].front(), share);
    }
  }

  /// For so many chunks after the first.
  void add_loop(std::int64_t count) {
    const DeviceScope scope(tape_.node(members_[totals_.begin()->first].id).device);
    turns_.emplace(count);
    const auto is_state = [](const Total& total) { return total.way() != Total::Way::SideBySide; };
    for (auto& [id, total] : totals_) {
      if (is_state(total)) total.so_far() = turns_->loop.add_state(total.so_far());
    }
    compute_members(1);
    Arrays outputs;
    Arrays rows;
    for (auto& [id, total] : totals_) {
      if (is_state(total)) outputs.push_back(total.so_far());
      if (!is_state(total))
        rows.push_back(with_runs_apart(chunks_[id].front(), members_[id].split.cut));
    }
    auto first_row = std::ssize(outputs);
    outputs.insert(outputs.end(), rows.begin(), rows.end());
    const Arrays results = turns_->loop.scan(outputs, count, false);
    turns_.reset();
    auto state = results.begin();
    for (auto& [id, total] : totals_) {
      if (is_state(total)) {
        total.so_far() = *state++;
        continue;
      }
      const Cut cut = members_[id].split.cut;
      const Array stacked = moveaxis(results[first_row++], 0, cut.axis + 1);
      total.add(with_runs_merged(with_runs_merged(stacked, {cut.axis + 1, count}), cut),
                region_.share_of(members_[id], {length_, (count + 1) * length_}));
    }
    note_order();
  }

  void note_order() {
    Arrays& order = round_.inserted[region_.passes()[pass_].place];
    std::ranges::move(std::exchange(new_carries_, {}), std::back_inserter(order));
    for (auto& [id, total] : totals_) {
      if (total.so_far().node() != nullptr) order.push_back(total.so_far());
    }
  }

  void finish(const Member& exit, const Total& total) {
    const auto sum = region_.running_sum_of(exit);
    const EntryId id = sum ? sum->addition : exit.id;
    const Array value = total.whole(tape_.node(id).dtype);
    if (sum) sums_.insert(sums_.end(), {id, round_.consumers[exit.id].front()});
    if (!is_view(tape_[id].kind) || tape_[id].kind == Kind::Output) {
      results_.emplace_back(id, value);
      return;
    }
    // The views of a view rely on its layout, and so are made again.
    copies_.insert_or_assign(id, value);
    for (std::vector<EntryId> stack{id}; !stack.empty();) {
      const EntryId view = stack.back();
      stack.pop_back();
      for (const EntryId reader : round_.consumers[view]) {
        if (!is_view(tape_[reader].kind)) continue;
        copies_.insert_or_assign(reader,
                                 apply_one(op_of(tape_.node(reader)), {&copies_.at(view), 1}));
        stack.push_back(reader);
      }
    }
  }

  Round& round_;
  const Tape& tape_;
  const Region& region_;
  const std::span<const Member> members_;
  const std::int64_t length_;
  const std::int64_t count_;
  /// What each chunk of a member starts from.
  std::map<std::pair<MemberId, std::int64_t>, Arrays> carries_;
  std::vector<std::pair<EntryId, Array>> results_;
  std::map<EntryId, Array> copies_;  ///< Of the exits that are views, and of their views.
  std::vector<EntryId> sums_;        ///< The entries that running sums have taken in.

  // Of the pass at hand.
  int pass_ = 0;
  std::map<MemberId, Total> totals_;
  std::optional<Turns> turns_;
  Arrays new_carries_;
  // For each member, of the chunk at hand.
  std::vector<Range> ranges_;
  std::vector<Arrays> chunks_;
};

}  // namespace

void run_in_chunks(Round& round, const Region& region, Chunks chunks) {
  if (debug_enabled()) {
    debug_log(fmt::format(
        "to fit the limit, {} runs in {} chunks and {} passes{}, which adds about {:.0f}%",
        region.describe(), ceil_div(region.units(), chunks.length), region.passes().size(),
        chunks.is_loop.front() ? ", as a loop" : "", 100 * chunks.cost / round.total_cost));
  }
  PassBuilder builder(round, region, chunks.length);
  for (int pass = 0; pass < std::ssize(region.passes()); ++pass) {
    builder.build(pass, chunks.is_loop[pass]);
    const Region::Pass& own = region.passes()[pass];
    if (chunks.is_loop[pass])
      round.loops.emplace_back(own.place, round.step_of(region.members()[own.roots.back()].id));
  }
  std::move(builder).replace();
  for (const Member& member : region.members()) {
    if (!region.is_left_whole(member.id)) round.is_replaced[member.id] = true;
  }
  round.needs = std::move(chunks.needs);
  round.attempt.nodes_left -= chunks.node_count;
}

}  // namespace ferrule::detail
