#include "plan/fit/chunk_rules.h"

#include "base/recent_cache.h"
#include "ferrule/ops.h"
#include "graph/subgraph.h"
#include "ops/checks.h"
#include "ops/indexing/windows.h"
#include "plan/fit/round.h"
#include "plan/loops/rows.h"

namespace ferrule::detail {
namespace {

using Form = Subgraph::Form;

/// A loop's other cuts count its row axes, from 1.
constexpr int between_turns = 0;

/// The ways to cut a Custom. One that is no plain loop has none.
class LoopCuts {
 public:
  LoopCuts(const Tape& tape, EntryId custom) : loop_(tape.node(custom).subgraph()) {
    // Threads may outlive static destructors.
    static const auto& known = *new RecentCache<std::uint64_t, Rows>(32);
    if (has_effects(tape, custom) || (loop_->form != Form::Scan && loop_->form != Form::While))
      return;
    rows_ = known.get(loop_->identity, [&] {
      return std::make_shared<const std::vector<RowAxis>>(
          find_row_axes(loop_->body(), loop_->state_count));
    });
  }

  [[nodiscard]] int count() const { return rows_ ? 1 + static_cast<int>(rows_->size()) : 0; }
  [[nodiscard]] std::int64_t length(int way) const {
    if (way == between_turns) return loop_->length;
    const RowAxis& rows = (*rows_)[way - 1];
    const bool ends_by_row = loop_->form == Form::Scan || rows.of_value[0] == 0 ||
                             element_count(loop_->body().inputs[0].shape) == 1;
    return ends_by_row ? rows.size : 0;
  }

  [[nodiscard]] Cut of_result(int way, std::size_t index) const {
    return of_value(way, loop_->body().outputs[index], index >= loop_->state_count);
  }

  [[nodiscard]] std::optional<ChunkAxes> split(int way) const {
    if (length(way) < 2) return std::nullopt;
    ChunkAxes split{{way}, {}, length(way)};
    for (std::size_t i = 0; i < loop_->body().inputs.size(); ++i) {
      const bool is_sequence = i >= loop_->state_count && i < loop_->first_constant();
      split.inputs.push_back(of_value(way, static_cast<ValueId>(i), is_sequence));
    }
    if (way == between_turns) split.carry = loop_->reverse ? Carry::Backward : Carry::Forward;
    return split;
  }

  [[nodiscard]] std::shared_ptr<const Subgraph> shortened(int way, std::int64_t length) const {
    Subgraph chunk = *loop_;
    if (way == between_turns) {
      chunk.length = length;
    } else {
      chunk.graphs.front() = with_rows(chunk.body(), (*rows_)[way - 1], length);
    }
    return sealed(std::move(chunk));
  }

 private:
  using Rows = std::shared_ptr<const std::vector<RowAxis>>;

  [[nodiscard]] Cut of_value(int way, ValueId value, bool is_stacked) const {
    if (way == between_turns) return is_stacked ? Cut{0} : Cut{};
    const int axis = (*rows_)[way - 1].of_value[value];
    return axis == RowAxis::none ? Cut{} : Cut{axis + (is_stacked ? 1 : 0)};
  }

  const Subgraph* loop_;
  Rows rows_;
};

bool is_of_loop(const Tape& tape, EntryId id) {
  return tape[id].kind == Kind::Custom || tape[id].kind == Kind::Output;
}

std::optional<ChunkAxes> split_of_output(const Tape& tape, EntryId id, int way) {
  const LoopCuts cuts(tape, node_inputs(tape, id).front());
  if (cuts.length(way) < 2) return std::nullopt;
  const Cut cut = cuts.of_result(way, tape.node(id).as<OutputAttributes>().index);
  return ChunkAxes{cut, {{way}}, cuts.length(way)};
}

/// It goes on from the carry as if that were its first element.
Array scan_chunk(const Node& node, const Array& input, Arrays& carry) {
  const auto [op, axis, reverse, inclusive] = node.as<ScanAttributes>();
  const DeviceId device = node.device;
  const std::int64_t length = input.shape(axis);
  const bool goes_on = !carry.empty();
  Arrays parts{astype(input, is_half(node.dtype) ? Dtype::Float32 : node.dtype, device)};
  if (goes_on) parts.insert(reverse ? parts.end() : parts.begin(), carry.front());
  const Array joined = make_concatenate(parts, axis, device);
  const Array totals = make_scan(op, joined, axis, reverse, true, device);
  const std::int64_t last = reverse ? 0 : totals.shape(axis) - 1;
  carry = {stored_apart(part_of(totals, {axis}, {last, last + 1}))};
  const std::int64_t first = inclusive != reverse ? 1 : 0;
  const Array result = goes_on     ? part_of(totals, {axis}, {first, first + length})
                       : inclusive ? totals
                                   : make_scan(op, joined, axis, reverse, false, device);
  return astype(result, node.dtype, device);
}

}  // namespace

std::optional<ChunkAxes> split_along(const Tape& tape, EntryId id, Cut cut) {
  if (tape[id].kind == Kind::Custom) return LoopCuts(tape, id).split(cut.axis);
  if (tape[id].kind != Kind::Output) return chunk_along(tape, id, cut);
  for (int way = 0; way < LoopCuts(tape, node_inputs(tape, id).front()).count(); ++way) {
    std::optional<ChunkAxes> split = split_of_output(tape, id, way);
    if (split && split->cut == cut) return split;
  }
  return std::nullopt;
}

std::optional<ChunkAxes> split_through(const Tape& tape, EntryId id, std::size_t input, Cut cut) {
  if (tape[id].kind == Kind::Output) return split_of_output(tape, id, cut.axis);
  if (tape[id].kind != Kind::Custom) return chunk_through(tape, id, input, cut);
  const LoopCuts cuts(tape, id);
  for (int way = 0; way < cuts.count(); ++way) {
    std::optional<ChunkAxes> split = cuts.split(way);
    if (split && split->inputs[input] == cut) return split;
  }
  return std::nullopt;
}

std::int64_t length_of(const Tape& tape, EntryId id, const ChunkAxes& split) {
  return is_of_loop(tape, id) ? split.units : chunked_length(tape, id, split);
}

Range computed_range(const Tape& tape, EntryId id, const ChunkAxes& split, Range range) {
  return is_of_loop(tape, id) ? range : whole_units(tape, id, split, range);
}

Range input_range(const Tape& tape, EntryId id, const ChunkAxes& split, Range range,
                  std::size_t input) {
  return is_of_loop(tape, id) ? range : needed_range(tape, id, split, range, input);
}

Arrays compute_chunk(const Tape& tape, EntryId id, const ChunkAxes& split, Range range,
                     std::span<const Array> inputs, Arrays& carry) {
  if (tape[id].kind != Kind::Custom) {
    return {split.carry != Carry::None ? scan_chunk(tape.node(id), inputs.front(), carry)
                                       : apply_to_chunk(tape, id, split, range, inputs)};
  }
  const auto loop = LoopCuts(tape, id).shortened(split.cut.axis, range.length());
  Arrays operands(inputs.begin(), inputs.end());
  std::ranges::copy(carry, operands.begin());
  Arrays results = make_subgraph_op(loop, operands);
  if (split.carry != Carry::None)
    carry.assign(results.begin(), results.begin() + static_cast<std::ptrdiff_t>(loop->state_count));
  return results;
}

std::size_t carry_bytes(const Tape& tape, EntryId id, const ChunkAxes& split) {
  const Node& node = tape.node(id);
  if (split.carry == Carry::None) return 0;
  if (tape[id].kind != Kind::Custom) return node.size_bytes() / node.shape[split.cut.axis];
  std::size_t total = 0;
  for (const EntryId state : tape.inputs(id).first(node.subgraph()->state_count))
    total += tape.node(state).size_bytes();
  return total;
}

Array with_runs_apart(const Array& a, Cut cut) {
  Shape shape = a.shape();
  shape[cut.axis] /= cut.outer;
  shape.insert(shape.begin() + cut.axis, cut.outer);
  return make_reshape(a, shape, a.device());
}

Array with_runs_merged(const Array& a, Cut cut) {
  Shape shape = a.shape();
  shape[cut.axis + 1] *= cut.outer;
  shape.erase(shape.begin() + cut.axis);
  return make_reshape(a, shape, a.device());
}

Array part_of(const Array& a, Cut cut, Range range) {
  if (cut.outer == 1) return make_slice(a, range.window_in(a.shape(), cut.axis));
  if (range.length() == cut.length_in(a.shape())) return a;
  const Array apart = with_runs_apart(a, cut);
  return with_runs_merged(make_slice(apart, range.window_in(apart.shape(), cut.axis + 1)), cut);
}

Array stored_apart(const Array& a) {
  const Array copy = is_view(a.node()->kind)
                         ? make_map(MapOp::Cast, a.dtype(), a.shape(), {&a, 1}, a.device())
                         : a;
  return make_alias(copy, copy.dtype(), copy.shape(), copy.strides());
}

}  // namespace ferrule::detail
