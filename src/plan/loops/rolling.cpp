#include "plan/rolling.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <unordered_set>

#include "base/environment.h"
#include "base/recent_cache.h"
#include "base/sizes.h"
#include "ferrule/ops.h"
#include "kernels/program.h"
#include "ops/control/bodies.h"
#include "ops/remaking.h"
#include "plan/loops/repeats.h"
#include "plan/loops/stacks.h"
#include "plan/loops/turns.h"
#include "runtime/device_scope.h"
#include "runtime/device_state.h"

namespace ferrule::detail {
namespace {

using Source = Repeat::Source;

/// Arrays that lie apart are joined into a sequence only if they are so few, or so small.
constexpr std::size_t most_joined_runs = 8;
constexpr std::size_t most_joined_bytes = 16 * kibibyte;
/// What rolling may keep beyond the values that are used.
constexpr std::size_t most_wasted_bytes = mebibyte;
/// With more, planning every turn takes longer than any way of running them.
constexpr std::int64_t most_unrolled_entries = 50'000;

/// Makes the Scan of one repeat.
class Roller {
 public:
  Roller(const Tape& tape, const Repeat& repeat, const Stacks& stacks)
      : tape_(tape), repeat_(repeat), stacks_(stacks), states_(repeat.period()) {}

  /// False if its turns differ.
  bool build() {
    for (int position = 0; position < repeat_.period(); ++position) {
      if (!is_alike_in_all_turns(position)) return false;
      Operands operands;
      for (std::size_t i = 0; i < repeat_.positions[position].sources.size(); ++i) {
        std::optional<Array> operand = operand_for(position, i);
        if (!operand) return false;
        operands.push_back(std::move(*operand));
      }
      values_.push_back(apply_one(tape_.node(repeat_.at(0, position)), operands));
    }
    finish();
    return true;
  }

  /// Null if nothing in it depends on its turns.
  [[nodiscard]] const Node* scan() const {
    const auto is_output = [](const Array& a) { return a.node()->kind == Kind::Output; };
    const auto found = std::ranges::find_if(results_, is_output);
    return found != results_.end() ? found->node()->inputs.front().node() : nullptr;
  }
  [[nodiscard]] bool reads_stacks() const { return reads_stacks_; }

  /// Notes its rows, and what stands for the values of its last turns.
  void publish(Stacks& stacks, Arrays& replacements) const {
    for (int position = 0; position < repeat_.period(); ++position) {
      for (int back = 0; back < std::ssize(states_[position]); ++back) {
        replacements[repeat_.at(repeat_.turns - 1 - back, position)] =
            results_[states_[position][back]];
      }
    }
    for (std::size_t i = 0; i < stacked_.size(); ++i)
      stacks.add(results_[loop_.state().size() + i], over_turns(stacked_[i]));
  }

 private:
  [[nodiscard]] std::vector<EntryId> over_turns(int position) const {
    std::vector<EntryId> entries(repeat_.turns);
    for (int turn = 0; turn < repeat_.turns; ++turn) entries[turn] = repeat_.at(turn, position);
    return entries;
  }

  [[nodiscard]] bool is_alike_in_all_turns(int position) const {
    const Node& model = tape_.node(repeat_.at(0, position));
    AttributeWords wanted;
    if (!append_attributes(model, wanted)) return false;
    for (int turn = 1; turn < repeat_.turns; ++turn) {
      const Node& node = tape_.node(repeat_.at(turn, position));
      if (node.shape != model.shape) return false;
      if (model.kind == Kind::Map) continue;  // Its op is in the key.
      AttributeWords words;
      if (!append_attributes(node, words) || words != wanted) return false;
    }
    return true;
  }

  [[nodiscard]] bool are_same_views(std::span<const EntryId> entries) const {
    const Node& model = tape_.node(entries[0]);
    const Node& base = tape_.node(tape_.base_of(entries[0]));
    return std::ranges::all_of(entries, [&](EntryId id) {
      const Node& node = tape_.node(id);
      const Node& own = tape_.node(tape_.base_of(id));
      return have_same_strides(node, model) && have_same_strides(own, base) &&
             node.layout.offset - own.layout.offset == model.layout.offset - base.layout.offset;
    });
  }

  /// The views that lie between an entry and its base, of `a`.
  [[nodiscard]] Array viewed_as(EntryId id, Array a) const {
    SmallVector<EntryId, 4> views;
    for (; is_view(tape_[id].kind); id = tape_.inputs(id).front()) {
      if (!is_identity(tape_[id].kind) && tape_[id].kind != Kind::Output) views.push_back(id);
    }
    for (; !views.empty(); views.pop_back()) a = apply_one(tape_.node(views.back()), {&a, 1});
    return a;
  }

  std::optional<Array> operand_for(int position, std::size_t input) {
    std::vector<EntryId> entries = over_turns(position);
    for (EntryId& id : entries) id = tape_.inputs(id)[input];
    const EntryId model = entries[0];
    const auto [is, distance] = repeat_.positions[position].sources[input];
    if (is == Source::Is::Scalar) return scalar_for(entries);
    const bool is_steady = are_same_views(entries);
    if (is == Source::Is::Earlier) {
      if (!is_steady) return std::nullopt;
      const int back = (distance - position + repeat_.period() - 1) / repeat_.period();
      const int from = position - distance + back * repeat_.period();
      return viewed_as(model, back == 0 ? values_[from] : state(from, back, true));
    }
    if (is == Source::Is::Same && is_steady) return tape_[model].array;
    const auto is_plain = [&](EntryId id) { return tape_[tape_.base_of(id)].kind != Kind::Result; };
    if (!is_steady || !std::ranges::all_of(entries, is_plain)) return sequence_for(entries);
    // Several views of one value then share a sequence.
    for (EntryId& id : entries) id = tape_.base_of(id);
    const std::optional<Array> slice = sequence_for(entries);
    return slice ? std::optional(viewed_as(model, *slice)) : std::nullopt;
  }

  std::optional<Array> scalar_for(std::span<const EntryId> entries) {
    const Node& model = tape_.node(entries[0]);
    const std::size_t size_bytes = size_of(model.dtype);
    std::string bytes(entries.size() * size_bytes, '\0');
    for (std::size_t turn = 0; turn < entries.size(); ++turn) {
      const Node& node = tape_.node(entries[turn]);
      const Node& base = tape_.node(tape_.base_of(entries[turn]));
      if (node.shape != model.shape || node.dtype != model.dtype || base.dtype != model.dtype)
        return std::nullopt;
      std::memcpy(&bytes[turn * size_bytes], &base.as<ConstantAttributes>().bits, size_bytes);
    }
    if (std::string_view(bytes).starts_with(std::string_view(bytes).substr(size_bytes)))
      return make_constant(Scalar::load(bytes.data(), model.dtype), model.shape, model.device);
    const auto [known, is_new] = scalars_.try_emplace({model.dtype, bytes}, nullptr);
    if (is_new)
      known->second =
          loop_.add_sequence(Array::from_host(bytes.data(), {repeat_.turns}, model.dtype));
    return make_broadcast(known->second, model.shape);
  }

  std::optional<Array> sequence_for(const std::vector<EntryId>& entries) {
    if (const auto known = slices_.find(entries); known != slices_.end()) return known->second;
    const Node& model = tape_.node(entries[0]);
    const auto is_alike = [&](EntryId id) {
      return tape_.node(id).shape == model.shape && tape_.node(id).dtype == model.dtype;
    };
    if (model.shape.size() == max_rank || !std::ranges::all_of(entries, is_alike))
      return std::nullopt;
    const Arrays runs = stacks_.runs(entries);
    if (runs.size() > most_joined_runs && model.size_bytes() > most_joined_bytes)
      return std::nullopt;
    reads_stacks_ |= stacks_.has(entries[entries.size() / 2]);
    const Array sequence = make_concatenate(runs, 0, default_device());
    return slices_.emplace(entries, loop_.add_sequence(sequence)).first->second;
  }

  /// The value of a position so many turns ago. Unless it `is_read`, it may start as anything.
  Array state(int position, int back, bool is_read) {
    while (std::ssize(states_[position]) < back) {
      const Node& model = tape_.node(repeat_.at(0, position));
      const int turn = -1 - static_cast<int>(states_[position].size());
      states_[position].push_back(loop_.state().size());
      loop_.add_state(is_read ? first_value(repeat_.at(turn, position))
                              : zeros(model.shape, model.dtype));
    }
    return loop_.state()[states_[position][back - 1]].inner;
  }

  /// A Result is reached only through an Output.
  [[nodiscard]] Array first_value(EntryId id) const {
    if (tape_[id].kind != Kind::Result) return tape_[id].array;
    EntryId output = id + 1;
    while (tape_[output].kind != Kind::Output || tape_.inputs(output).front() != id) ++output;
    return tape_[output].array;
  }

  void finish() {
    Arrays rows;
    for (int position = 0; position < repeat_.period(); ++position) {
      const Repeat::Position& own = repeat_.positions[position];
      if (own.use_count == 0) continue;
      if (const int back = repeat_.turns - own.first_use; back <= Repeat::reach) {
        state(position, back, false);
      } else {
        stacked_.push_back(position);
        rows.push_back(values_[position]);
      }
    }
    Arrays outputs(loop_.state().size(), Array(nullptr));
    for (int position = 0; position < repeat_.period(); ++position) {
      Array next = values_[position];
      for (const std::size_t state : states_[position])
        outputs[state] = std::exchange(next, loop_.state()[state].inner);
    }
    outputs.insert(outputs.end(), rows.begin(), rows.end());
    results_ = loop_.scan(outputs, repeat_.turns, false);
  }

  const Tape& tape_;
  const Repeat& repeat_;
  const Stacks& stacks_;
  LoopBuilder loop_;
  Arrays values_;  ///< For each position.
  /// For each position: the states that have it from one turn ago, and from two.
  std::vector<SmallVector<std::size_t, Repeat::reach>> states_;
  std::vector<int> stacked_;  ///< The positions that are rows.
  std::map<std::vector<EntryId>, Array> slices_;
  std::map<std::pair<Dtype, std::string>, Array> scalars_;
  bool reads_stacks_ = false;
  Arrays results_;
};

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
        (!has_rolled_ && (repeat.declined_size == survey.size || fuses_well)))
      return false;
    const DeviceScope scope(device);
    Roller roller(tape_, repeat, stacks_);
    const Node* scan = roller.build() ? roller.scan() : nullptr;
    if (scan == nullptr || scan->subgraph() == nullptr || scan->subgraph()->needs_host ||
        !(roller.reads_stacks() || (!fuses_well && (is_vast || gains(*scan))))) {
      repeat.declined_size = survey.size;
      return false;
    }
    if (debug_enabled())
      debug_log(fmt::format("rolled {} turns of {} ops", repeat.turns, repeat.period()));
    roller.publish(stacks_, replacements_);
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
        node.stand_for(replacements_[id].node() != nullptr ? replacements_[id] : stacks_.row(id));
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
    for (Array& run : runs) run = flatten(moveaxis(run, 0, axis), axis, axis + 1);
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

}  // namespace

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
