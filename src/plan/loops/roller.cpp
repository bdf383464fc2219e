#include "plan/loops/roller.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "base/sizes.h"
#include "ferrule/ops.h"
#include "ops/remaking.h"
#include "transforms/hoisting.h"

namespace ferrule::detail {
namespace {

using Source = Repeat::Source;

/// Arrays that lie apart are joined into a sequence only if they are so few, or so small.
constexpr std::size_t most_joined_runs = 8;
constexpr std::size_t most_joined_bytes = 16 * kibibyte;

class Roller {
 public:
  Roller(const Tape& tape, const Repeat& repeat, const Stacks& stacks)
      : tape_(tape), repeat_(repeat), stacks_(stacks), states_(repeat.period()) {}

  std::optional<RolledRepeat> run() && {
    for (int position = 0; position < repeat_.period(); ++position) {
      if (std::optional<Filling> filling = filling_at(position)) {
        std::optional<Array> items = operand_for(position, 1);
        if (!items) return std::nullopt;
        values_.push_back(std::move(*items));
        fillings_.push_back(std::move(*filling));
        continue;
      }
      if (!is_alike_in_all_turns(position)) return std::nullopt;
      Operands operands;
      for (std::size_t i = 0; i < repeat_.positions[position].sources.size(); ++i) {
        std::optional<Array> operand = operand_for(position, i);
        if (!operand) return std::nullopt;
        operands.push_back(std::move(*operand));
      }
      values_.push_back(apply_one(tape_.node(repeat_.at(0, position)), operands));
    }
    return described(finish());
  }

 private:
  /// A SliceUpdate that writes the next part of one array in each turn, as `out[t] = y` does.
  struct Filling {
    int position;
    int axis;
    Window window;  ///< Of all turns.
  };

  [[nodiscard]] bool is_read_only_by_itself(int position) const {
    int readers = 0;
    for (int reader = 0; reader < repeat_.period(); ++reader) {
      for (const auto [is, distance] : repeat_.positions[reader].sources)
        readers +=
            is == Source::Is::Earlier && (reader - distance - position) % repeat_.period() == 0;
    }
    const Repeat::Position& own = repeat_.positions[position];
    return readers == 1 && own.sources[0].distance == repeat_.period() &&
           own.first_use == repeat_.turns - 1;
  }

  [[nodiscard]] std::optional<Filling> filling_at(int position) const {
    if (tape_[repeat_.at(0, position)].kind != Kind::SliceUpdate ||
        !is_read_only_by_itself(position))
      return std::nullopt;
    const auto window_in = [&](int turn) {
      const Node& node = tape_.node(repeat_.at(turn, position));
      return window_of(node, node.inputs[1].shape());
    };
    Window window = window_in(0);
    const auto axis = static_cast<int>(
        std::ranges::mismatch(window.starts, window_in(1).starts).in1 - window.starts.begin());
    if (axis == std::ssize(window.shape) || window.steps[axis] != 1 ||
        window.shape.size() == max_rank)
      return std::nullopt;
    Window expected = window;
    for (int turn = 0; turn < repeat_.turns; ++turn, expected.starts[axis] += window.shape[axis]) {
      const Window own = window_in(turn);
      if (own.starts != expected.starts || own.steps != window.steps || own.shape != window.shape ||
          is_view(tape_[tape_.inputs(repeat_.at(turn, position))[0]].kind))
        return std::nullopt;
    }
    window.shape[axis] *= repeat_.turns;
    return Filling{position, axis, window};
  }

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
    if (is == Source::Is::Scalar) return scalar_for(entries, position, input);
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

  /// One that is the same in all turns is a part of the body, unless it changes from eval to eval.
  std::optional<Array> scalar_for(std::span<const EntryId> entries, int position,
                                  std::size_t input) {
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
    const Scalar first = Scalar::load(bytes.data(), model.dtype);
    if (std::string_view(bytes).starts_with(std::string_view(bytes).substr(size_bytes)) &&
        !(is_inexact(model.dtype) && repeat_.has_varied(position, input, first.bits())))
      return make_constant(first, model.shape, model.device);
    auto known = scalars_.find({model.dtype, bytes});
    if (known == scalars_.end()) {
      const Array all = Array::from_host(bytes.data(), {repeat_.turns}, model.dtype);
      known = scalars_.emplace(std::pair(model.dtype, bytes), Scalars{all, loop_.add_sequence(all)})
                  .first;
    }
    if (ScalarLog* log = ScalarLog::current()) {
      log->sequences.push_back({NodeIdentity(*known->second.all.node()), bytes, {}});
      for (const EntryId id : entries)
        log->sequences.back().scalars.emplace_back(tape_.node(tape_.base_of(id)));
    }
    return make_broadcast(known->second.one, model.shape);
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

  /// Gives the loop's results.
  Arrays finish() {
    Arrays rows;
    for (int position = 0; position < repeat_.period(); ++position) {
      const Repeat::Position& own = repeat_.positions[position];
      if (own.use_count == 0 || std::ranges::count(fillings_, position, &Filling::position) != 0)
        continue;
      if (const int back = repeat_.turns - own.first_use; back <= Repeat::reach) {
        state(position, back, false);
      } else {
        stacked_.push_back(position);
        rows.push_back(values_[position]);
      }
    }
    for (const Filling& filling : fillings_) rows.push_back(values_[filling.position]);
    Arrays outputs(loop_.state().size(), Array(nullptr));
    for (int position = 0; position < repeat_.period(); ++position) {
      Array next = values_[position];
      for (const std::size_t state : states_[position])
        outputs[state] = std::exchange(next, loop_.state()[state].inner);
    }
    outputs.insert(outputs.end(), rows.begin(), rows.end());
    hoist(loop_, outputs, repeat_.turns);
    return loop_.scan(outputs, repeat_.turns, false);
  }

  [[nodiscard]] RolledRepeat described(const Arrays& results) const {
    RolledRepeat rolled{.last_values = {}, .stacks = {}, .reads_stacks = reads_stacks_};
    const int last = repeat_.turns - 1;
    for (const Array& result : results) {
      const Node& node = *result.node();
      if (node.kind == Kind::Output &&
          node.inputs.front().node()->made_in == loop_.trace().number())
        rolled.scan = node.inputs.front().node();
    }
    for (int position = 0; position < repeat_.period(); ++position) {
      for (int back = 0; back < std::ssize(states_[position]); ++back)
        rolled.last_values.emplace_back(repeat_.at(last - back, position),
                                        results[states_[position][back]]);
    }
    const Array* rows = results.data() + loop_.state().size();
    for (const int position : stacked_) rolled.stacks.emplace_back(*rows++, over_turns(position));
    for (const auto& [position, axis, window] : fillings_) {
      const Array before = first_value(repeat_.at(-1, position));
      rolled.last_values.emplace_back(
          repeat_.at(last, position),
          make_slice_update(before, joined_along(*rows++, axis), window, default_device()));
    }
    return rolled;
  }

  const Tape& tape_;
  const Repeat& repeat_;
  const Stacks& stacks_;
  LoopBuilder loop_;
  Arrays values_;  ///< For each position.
  /// For each position: the states that have it from one turn ago, and from two.
  std::vector<SmallVector<std::size_t, Repeat::reach>> states_;
  std::vector<int> stacked_;  ///< The positions that are rows.
  std::vector<Filling> fillings_;
  std::map<std::vector<EntryId>, Array> slices_;
  struct Scalars {
    Array all;
    Array one;
  };
  std::map<std::pair<Dtype, std::string>, Scalars> scalars_;
  bool reads_stacks_ = false;
};

}  // namespace

std::optional<RolledRepeat> roll_repeat(const Tape& tape, const Repeat& repeat,
                                        const Stacks& stacks) {
  return Roller(tape, repeat, stacks).run();
}

}  // namespace ferrule::detail
