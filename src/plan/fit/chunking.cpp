// Chunking: running a part of a graph in chunks, so that its large values never exist whole.
//
// A *region* grows from one large value and one of its axes, as far as ops can be chunked that way.
// A member that is wanted whole is an *exit*: its chunks are put side by side, or summed if its op
// sums the axis away. Exits that depend on the whole of others come in a later *phase*, which
// computes the chunks that it needs again. Across the batch of a training step, this is gradient
// accumulation. A chunk of a convolution or a stencil needs a *halo* around it, so each member is
// computed for all that its users need. An array in a file is read a chunk at a time.
#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "base/environment.h"
#include "base/sizes.h"
#include "ferrule/ops/elementwise.h"
#include "graph/nodes.h"
#include "plan/fit/remedies.h"
#include "plan/rewrite/chunk_axes.h"

namespace ferrule::detail {
namespace {

constexpr std::size_t seeds_tried = 3;
/// A region takes in the values that are at least the seed's size over one of these.
constexpr std::size_t reaches[] = {2, 8, 64};
/// Of the limit. Smaller savings only multiply the ops.
constexpr std::size_t least_share_saved = 64;
constexpr int few_phases = 3;
/// As a last resort, as for a matrix that each turn of a loop reads.
constexpr int most_phases = 256;
constexpr std::ptrdiff_t few_sums = 3;
/// Where chunking cannot save enough, more than these gain little.
constexpr std::int64_t chunks_by_default = 8;

using Consumers = std::vector<SmallVector<EntryId, 2>>;

Dtype sum_dtype(Dtype dtype) {
  return dtype == Dtype::Float16 || dtype == Dtype::BFloat16 ? Dtype::Float32 : dtype;
}

/// How the chunks of a node are combined, if it takes their axis away.
ReduceOp reduction_of(const Node& node) {
  return node.kind == Kind::Reduce ? node.as<ReduceAttributes>().op : ReduceOp::Sum;
}

class Region {
 public:
  Region(const Round& round, const Consumers& consumers, EntryId seed, ChunkAxes split,
         std::size_t reach)
      : round_(round),
        tape_(round.tape),
        consumers_(consumers),
        seed_(seed),
        large_bytes_(tape_.node(seed).size_bytes() / reach),
        axes_(tape_.size()),
        is_exit_(tape_.size()),
        phases_(tape_.size()) {
    if (!admit(seed, std::move(split))) return;
    spread();
    close_gaps();
    while (!find_exits()) {
    }
  }

  /// Sets what follows, for a step that needs `excess` too much.
  void assess(StepId step, std::size_t excess, Chunking when);
  std::size_t saved_bytes = 0;
  std::int64_t chunks = 0;
  [[nodiscard]] int phase_count() const { return phase_count_; }

  [[nodiscard]] std::ptrdiff_t sum_count() const {
    return std::count_if(exits_.begin(), exits_.end(),
                         [&](EntryId exit) { return axes_[exit]->axis == ChunkAxes::none; });
  }
  [[nodiscard]] std::string describe() const {
    return fmt::format("{} {} with {} other ops", op_name(tape_.node(seed_)),
                       to_string(tape_.node(seed_).shape), members_.size() - 1);
  }

  void apply(Round& round) const;

 private:
  class PhaseBuilder;

  [[nodiscard]] bool is_large(EntryId id) const {
    return tape_.node(id).size_bytes() >= large_bytes_;
  }
  /// Read in chunks, it would have to be stored.
  [[nodiscard]] bool is_fused_away(EntryId id) const {
    const EntryId value = round_.plan.value_of[id];
    return round_.plan.step_of[value] >= 0 && round_.stored_bytes(value) == 0;
  }
  /// Whether the consumer takes the input's own chunks.
  [[nodiscard]] bool is_inner(EntryId consumer, std::size_t index) const {
    const std::optional<ChunkAxes>& from = axes_[tape_.inputs(consumer)[index]];
    return axes_[consumer] && from && from->axis != ChunkAxes::none &&
           from->axis == axes_[consumer]->input_axes[index];
  }

  bool admit(EntryId id, std::optional<ChunkAxes> split) {
    if (!split || axes_[id] || round_.is_replaced[id]) return false;
    const Kind kind = tape_[id].kind;
    // Beyond a halo, the lengths need have nothing in common.
    const bool has_halo = has_halo_ || split->has_halo;
    const std::int64_t units =
        has_halo && units_ != 0 ? std::min(units_, split->units) : std::gcd(units_, split->units);
    if (units == 1 || (kind == Kind::Input && round_.stored_bytes(id) == 0)) return false;
    // An array that is updated in place would be copied.
    if ((kind == Kind::SliceUpdate || kind == Kind::Scatter) && split->axis != ChunkAxes::none &&
        tape_[tape_.base_of(tape_.inputs(id)[0])].kind == Kind::Input)
      return false;
    units_ = units;
    has_halo_ = has_halo;
    axes_[id] = std::move(split);
    members_.push_back(id);
    return true;
  }

  void admit_consumer(EntryId consumer) {
    const std::span<const EntryId> inputs = tape_.inputs(consumer);
    for (std::size_t i = 0; i < inputs.size() && !axes_[consumer]; ++i) {
      const std::optional<ChunkAxes>& from = axes_[inputs[i]];
      if (from && from->axis != ChunkAxes::none)
        admit(consumer, chunk_through(tape_, consumer, i, from->axis));
    }
  }

  void spread() {
    // NOLINTNEXTLINE(modernize-loop-convert): the list grows on the way.
    for (std::size_t next = 0; next < members_.size(); ++next) {
      const EntryId id = members_[next];
      const std::span<const EntryId> inputs = tape_.inputs(id);
      for (std::size_t i = 0; i < inputs.size(); ++i) {
        const int axis = axes_[id]->input_axes[i];
        if (axis != ChunkAxes::none &&
            (is_large(inputs[i]) || is_fused_away(inputs[i]) ||
             round_.stored_bytes(tape_.base_of(inputs[i])) >= large_bytes_) &&
            !axes_[inputs[i]])
          admit(inputs[i], chunk_along(tape_, inputs[i], axis));
      }
      // A small view that is read whole would need all that it is a view of.
      if (!is_large(tape_.base_of(id)) && !is_large(id)) continue;
      if (axes_[id]->axis == ChunkAxes::none) continue;
      for (const EntryId consumer : consumers_[id]) admit_consumer(consumer);
    }
  }

  /// Takes in the small values that lie between members, as the maxima of a softmax do.
  void close_gaps() {
    std::vector<bool> leads_in(tape_.size());
    for (EntryId id = tape_.size(); id-- > 0;) {
      if (!axes_[id] && !leads_in[id]) continue;
      for (const EntryId input : tape_.inputs(id)) leads_in[input] = true;
    }
    for (EntryId id = 0; id < tape_.size(); ++id) {
      if (leads_in[id] && !axes_[id]) admit_consumer(id);
    }
    std::sort(members_.begin(), members_.end());
  }

  [[nodiscard]] bool is_wanted_outside(EntryId id) const {
    if (tape_[id].is_target) return true;
    if (tape_[tape_.base_of(id)].kind == Kind::Input) return false;
    return tape_[id].is_held && !may_stay_unevaluated(tape_.node(id), round_.limit) &&
           round_.stored_bytes(round_.plan.value_of[id]) != 0;
  }

  /// False if it has let go of a file that is needed whole anyway.
  bool find_exits() {
    std::vector<bool> is_whole(tape_.size());
    for (EntryId id = tape_.size(); id-- > 0;) {
      if (axes_[id] && (is_wanted_outside(id) || axes_[id]->axis == ChunkAxes::none))
        is_whole[id] = true;
      if (is_whole[id] && axes_[id] && tape_[id].kind == Kind::Input) {
        axes_[id].reset();
        std::erase(members_, id);
        return false;
      }
      const bool is_open_view = is_whole[id] && is_view(tape_[id].kind);
      is_exit_[id] = axes_[id] && is_whole[id] && !is_open_view;
      for (std::size_t i = 0; i < tape_[id].input_count; ++i) {
        if (is_open_view || !is_inner(id, i)) is_whole[tape_.inputs(id)[i]] = true;
      }
    }
    for (EntryId id = 0; id < tape_.size(); ++id) {
      for (std::size_t i = 0; i < tape_[id].input_count; ++i) {
        const EntryId input = tape_.inputs(id)[i];
        phases_[id] =
            std::max(phases_[id], phases_[input] + (axes_[input] && !is_inner(id, i) ? 1 : 0));
      }
      if (!is_exit_[id]) continue;
      exits_.push_back(id);
      phase_count_ = std::max(phase_count_, phases_[id] + 1);
    }
    return true;
  }

  /// An addition of an exit to a value that is there before the first chunk, and not needed after.
  struct RunningSum {
    EntryId start;
    EntryId addition;
  };
  /// The chunks of a sum can go straight into it, so that chunks of chunks need no second total.
  [[nodiscard]] std::optional<RunningSum> running_sum_of(EntryId exit) const {
    const Node& node = tape_.node(exit);
    if (axes_[exit]->axis != ChunkAxes::none || node.kind == Kind::Scatter ||
        reduction_of(node) != ReduceOp::Sum)
      return std::nullopt;
    const auto only_use = [&](EntryId id, MapOp op) {
      if (id == no_entry || consumers_[id].size() != 1 || tape_[id].is_held || tape_[id].is_target)
        return no_entry;
      const EntryId use = consumers_[id].front();
      const Node& user = tape_.node(use);
      const bool suits = tape_[use].kind == Kind::Map && user.is_map(op) &&
                         user.dtype == sum_dtype(node.dtype) && user.shape == node.shape &&
                         user.device == node.device && !axes_[use] && !round_.is_replaced[use];
      return suits ? use : no_entry;
    };
    const EntryId term = node.dtype == sum_dtype(node.dtype) ? exit : only_use(exit, MapOp::Cast);
    const EntryId addition = only_use(term, MapOp::Add);
    if (addition == no_entry) return std::nullopt;
    const std::span<const EntryId> terms = tape_.inputs(addition);
    const EntryId start = terms[terms[0] == term ? 1 : 0];
    const EntryId value = round_.plan.value_of[start];
    if (axes_[value] || !round_.is_alive(value, span().first - 1) ||
        round_.last_step(value) > step_of(addition))
      return std::nullopt;
    return RunningSum{start, addition};
  }

  /// Roughly. Of many phases, each has only some of the members.
  [[nodiscard]] std::size_t nodes_for_a_chunk() const {
    return std::min(phase_count_, few_phases) * members_.size() * 2 +
           4 * (exits_.size() + phase_count_);
  }

  /// The first and the last step of any exit.
  [[nodiscard]] std::pair<StepId, StepId> span() const {
    std::pair<StepId, StepId> steps{INT32_MAX, 0};
    for (const EntryId exit : exits_)
      steps = {std::min(steps.first, step_of(exit)), std::max(steps.second, step_of(exit))};
    return steps;
  }
  /// A value that takes no memory has no step of its own.
  [[nodiscard]] StepId step_of(EntryId id) const {
    const StepId step = round_.plan.step_of[round_.plan.value_of[id]];
    return step >= 0 ? step : round_.plan.step_of[round_.plan.value_of[members_.back()]];
  }

  const Round& round_;
  const Tape& tape_;
  const Consumers& consumers_;
  EntryId seed_;
  std::size_t large_bytes_;
  std::int64_t units_ = 0;
  bool has_halo_ = false;
  std::vector<std::optional<ChunkAxes>> axes_;  ///< For each entry.
  std::vector<bool> is_exit_;
  std::vector<int> phases_;
  std::vector<EntryId> members_;
  std::vector<EntryId> exits_;
  int phase_count_ = 0;
};

void Region::assess(StepId step, std::size_t excess, Chunking when) {
  if (exits_.empty() || phase_count_ > (when == Chunking::IfGood ? few_phases : most_phases))
    return;
  const auto has_no_step = [&](EntryId exit) { return step_of(exit) < 0; };
  if (std::any_of(exits_.begin(), exits_.end(), has_no_step)) return;
  const auto [first, last] = span();
  for (StepId id = first; id <= last; ++id) {
    if (tape_[round_.plan.steps[id].root].kind == Kind::Custom) return;
  }
  // What shrinks, and what now is there from the first chunk to the last.
  std::size_t shrinking = 0;
  std::size_t added = 0;
  std::size_t largest_part = 0;
  std::vector<bool> is_counted(tape_.size());
  for (const EntryId id : members_) {
    const Node& node = tape_.node(id);
    const bool is_alive = round_.is_alive(id, step);
    if (!is_exit_[id]) {
      shrinking += is_alive ? node.size_bytes() : 0;
    } else if (running_sum_of(id)) {
      largest_part = std::max(largest_part, is_alive ? 0 : node.size_bytes());
    } else if (axes_[id]->axis == ChunkAxes::none) {
      added += node.size * size_of(sum_dtype(node.dtype)) - (is_alive ? node.size_bytes() : 0);
      largest_part = std::max(largest_part, node.size_bytes());
    } else if (!is_alive) {
      added += node.size_bytes();
    }
    for (const EntryId input : tape_.inputs(id)) {
      const EntryId value = round_.plan.value_of[input];
      if (axes_[value] || is_counted[value] || round_.is_alive(value, step)) continue;
      is_counted[value] = true;
      added += is_fused_away(value) ? tape_.node(value).size_bytes() : round_.stored_bytes(value);
    }
  }
  added += largest_part;
  if (shrinking <= added) return;
  const std::size_t spare = shrinking - added > excess ? shrinking - added - excess : 0;
  chunks = spare != 0 ? static_cast<std::int64_t>(ceil_div(shrinking + shrinking / 8, spare))
                      : chunks_by_default;
  const auto affordable = static_cast<std::int64_t>(round_.nodes_left / nodes_for_a_chunk());
  chunks = std::min({chunks, units_, affordable});
  if (chunks < 2) return;
  const std::size_t left = shrinking / units_ * (units_ / chunks) + added;
  saved_bytes = shrinking - std::min(shrinking, left);
}

/// Builds one phase.
class Region::PhaseBuilder {
 public:
  struct Total {
    EntryId exit;
    EntryId replaces;  ///< The exit, or the addition of its running sum.
    Array value;
  };

  PhaseBuilder(const Region& region, int phase)
      : region_(region),
        tape_(region.tape_),
        is_needed_(tape_.size()),
        ranges_(tape_.size()),
        chunks_(tape_.size(), Array(nullptr)) {
    for (const EntryId exit : region.exits_) {
      if (region.phases_[exit] != phase) continue;
      const std::optional<RunningSum> sum = region.running_sum_of(exit);
      totals_.push_back(sum ? Total{exit, sum->addition, tape_[sum->start].array}
                            : Total{exit, exit, Array(nullptr)});
      is_needed_[exit] = true;
    }
    for (auto id = region.members_.rbegin(); id != region.members_.rend(); ++id) {
      for (std::size_t i = 0; is_needed_[*id] && i < tape_[*id].input_count; ++i) {
        const EntryId input = tape_.inputs(*id)[i];
        const bool is_done = region.is_exit_[input] && region.phases_[input] < phase;
        if (region.is_inner(*id, i) && !is_done) is_needed_[input] = true;
      }
    }
  }

  /// For the units from `first` up to `end`. Appends the nodes that finish it to `order`.
  void add_chunk(std::int64_t first, std::int64_t end, std::vector<Array>& order) {
    first_ = first;
    end_ = end;
    find_ranges();
    auto total = totals_.begin();
    for (const EntryId id : region_.members_) {
      if (!is_needed_[id]) continue;
      const bool is_total = total != totals_.end() && total->exit == id;
      const ChunkAxes& split = *region_.axes_[id];
      SmallVector<Array, 4> inputs;
      for (std::size_t i = 0; i < split.input_axes.size(); ++i)
        inputs.push_back(chunk_of_input(id, i));
      if (is_total && scatters_in_turn(id) && first != 0) inputs.front() = total->value;
      chunks_[id] = apply_to_chunk(tape_, id, split, ranges_[id], inputs);
      if (!is_total) continue;
      total->value = scatters_in_turn(id) ? chunks_[id] : with_chunk(*total);
      order.push_back(total++->value);
    }
  }

  [[nodiscard]] std::span<const Total> totals() const { return totals_; }

 private:
  [[nodiscard]] bool scatters_in_turn(EntryId id) const {
    return tape_[id].kind == Kind::Scatter && region_.axes_[id]->axis == ChunkAxes::none;
  }

  [[nodiscard]] bool reads_chunks(EntryId id, std::size_t index) const {
    return region_.is_inner(id, index) && is_needed_[tape_.inputs(id)[index]];
  }

  /// What the chunk at hand gives of an exit.
  [[nodiscard]] Range share_of(EntryId exit) const {
    const std::int64_t length = chunked_length(tape_, exit, *region_.axes_[exit]);
    const std::int64_t units = region_.units_;
    const auto place = [&](std::int64_t unit) {
      return length / units * unit + length % units * unit / units;
    };
    return {place(first_), place(end_)};
  }

  void find_ranges() {
    for (const EntryId id : region_.members_) ranges_[id] = {INT64_MAX, 0};
    for (const Total& total : totals_) ranges_[total.exit] = share_of(total.exit);
    for (std::size_t place = region_.members_.size(); place-- > 0;) {
      const EntryId id = region_.members_[place];
      if (!is_needed_[id]) continue;
      const ChunkAxes& split = *region_.axes_[id];
      ranges_[id] = whole_units(tape_, id, split, ranges_[id]);
      for (std::size_t i = 0; i < split.input_axes.size(); ++i) {
        if (!reads_chunks(id, i)) continue;
        const Range needed = needed_range(tape_, id, split, ranges_[id], i);
        Range& range = ranges_[tape_.inputs(id)[i]];
        range = {std::min(range.start, needed.start), std::max(range.end, needed.end)};
      }
    }
  }

  /// Of a member's chunk.
  [[nodiscard]] Array part_of(EntryId id, Range range) const {
    const std::int64_t start = ranges_[id].start;
    const Range within{range.start - start, range.end - start};
    return make_slice(chunks_[id], within.window_in(chunks_[id].shape(), region_.axes_[id]->axis));
  }

  [[nodiscard]] Array chunk_of_input(EntryId id, std::size_t index) const {
    const ChunkAxes& split = *region_.axes_[id];
    const EntryId input = tape_.inputs(id)[index];
    const Array& whole = tape_[input].array;
    if (split.input_axes[index] == ChunkAxes::none) return whole;
    const Range range = needed_range(tape_, id, split, ranges_[id], index);
    return reads_chunks(id, index)
               ? part_of(input, range)
               : make_slice(whole, range.window_in(whole.shape(), split.input_axes[index]));
  }

  [[nodiscard]] Array with_chunk(const Total& so_far) const {
    const auto& [id, replaces, total] = so_far;
    const Node& node = tape_.node(replaces);
    if (const int axis = region_.axes_[id]->axis; axis != ChunkAxes::none) {
      const Array base =
          first_ == 0 ? make_constant(Scalar(0).cast(node.dtype), node.shape, node.device) : total;
      return make_slice_update(base, part_of(id, share_of(id)),
                               share_of(id).window_in(node.shape, axis), node.device);
    }
    const ReduceOp op = reduction_of(node);
    Array sum = astype(chunks_[id], sum_dtype(node.dtype), node.device);
    if (first_ != 0 || replaces != id) {
      sum = op == ReduceOp::Sum       ? add(total, sum, node.device)
            : op == ReduceOp::Product ? multiply(total, sum, node.device)
            : op == ReduceOp::Max     ? maximum(total, sum, node.device)
                                      : minimum(total, sum, node.device);
    }
    if (end_ == region_.units_) sum = astype(sum, node.dtype, node.device);
    // Or one kernel would take several chunks at once.
    return make_alias(sum, sum.dtype(), sum.shape(), sum.strides());
  }

  const Region& region_;
  const Tape& tape_;
  std::vector<bool> is_needed_;
  // For each entry, of the chunk at hand.
  std::vector<Range> ranges_;
  std::vector<Array> chunks_;
  std::vector<Total> totals_;
  std::int64_t first_ = 0;
  std::int64_t end_ = 0;
};

void Region::apply(Round& round) const {
  // As even as they can be, and in multiples of 16 rows, on which kernels are quickest.
  std::int64_t length =
      ceil_div(units_, units_ / chunks > 16 ? chunks : ceil_div(units_, units_ / chunks));
  if (length > 128) length = round_down(length, 16);
  std::vector<PhaseBuilder::Total> totals;
  StepId place = 0;
  for (int phase = 0; phase < phase_count_; ++phase) {
    PhaseBuilder builder(*this, phase);
    if (builder.totals().empty()) continue;
    StepId earliest = INT32_MAX;
    for (const auto& total : builder.totals()) earliest = std::min(earliest, step_of(total.exit));
    place = std::max(place, earliest);
    for (std::int64_t first = 0; first < units_; first += length)
      builder.add_chunk(first, std::min(first + length, units_), round.inserted[place]);
    totals.insert(totals.end(), builder.totals().begin(), builder.totals().end());
  }
  for (auto& [exit, replaces, total] : totals) {
    tape_.node(replaces).stand_for(std::move(total));
    if (replaces == exit) continue;
    round.is_replaced[replaces] = round.is_replaced[consumers_[exit].front()] = true;
    if (is_wanted_outside(replaces)) round.anchors.push_back(tape_[replaces].array);
  }

  round.nodes_left -= std::min<std::size_t>(round.nodes_left, nodes_for_a_chunk() * chunks);
  for (const EntryId id : members_) {
    round.is_replaced[id] = true;
    if (is_wanted_outside(id)) round.anchors.push_back(tape_[id].array);
    const std::size_t bytes = is_exit_[id] ? 0 : round.stored_bytes(id);
    for (StepId step = round.first_step(id); bytes != 0 && step <= round.last_step(id); ++step)
      round.needs[step] -= std::min(round.needs[step], bytes);
  }
}

}  // namespace

bool chunk_around(Round& round, StepId step, Chunking when) {
  const Tape& tape = round.tape;
  std::vector<EntryId> seeds;
  Consumers consumers(tape.size());
  for (EntryId id = 0; id < tape.size(); ++id) {
    for (const EntryId input : tape.inputs(id)) consumers[input].push_back(id);
    if (round.is_alive(id, step) && !round.is_replaced[id] && !tape[id].is_target)
      seeds.push_back(id);
  }
  std::stable_sort(seeds.begin(), seeds.end(), [&](EntryId a, EntryId b) {
    return round.stored_bytes(a) > round.stored_bytes(b);
  });
  // Those of one shape are mostly alike.
  const auto are_alike = [&](EntryId a, EntryId b) {
    return tape.node(a).shape == tape.node(b).shape;
  };
  seeds.erase(std::unique(seeds.begin(), seeds.end(), are_alike), seeds.end());
  seeds.resize(std::min(seeds.size(), seeds_tried));

  const std::size_t excess = round.needs[step] - round.limit;
  // Each further phase does much of the work again.
  const auto worth = [&](const Region& region) {
    // Sums are there from the first chunk on, which leaves other remedies less to save.
    if (when == Chunking::IfGood && region.saved_bytes < excess && region.sum_count() > few_sums)
      return std::size_t{0};
    return std::min(region.saved_bytes, excess) / std::max(region.phase_count(), 1);
  };
  std::optional<Region> best;
  for (const EntryId seed : seeds) {
    for (const std::size_t reach : reaches) {
      for (int axis = 0; axis < static_cast<int>(tape.node(seed).shape.size()); ++axis) {
        std::optional<ChunkAxes> split = chunk_along(tape, seed, axis);
        if (!split || (best && worth(*best) == excess)) continue;
        Region region(round, consumers, seed, std::move(*split), reach);
        region.assess(step, excess, when);
        if (!best || worth(region) > worth(*best)) best.emplace(std::move(region));
      }
    }
  }
  if (!best || worth(*best) <= (when == Chunking::IfGood ? excess / 6 : 0) ||
      best->saved_bytes < round.limit / least_share_saved)
    return false;
  if (debug_enabled()) {
    debug_log(fmt::format("to fit the limit, {} runs in {} chunks and {} passes", best->describe(),
                          best->chunks, best->phase_count()));
  }
  best->apply(round);
  return true;
}

}  // namespace ferrule::detail
