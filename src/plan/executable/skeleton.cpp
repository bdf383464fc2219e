#include "plan/executable/skeleton.h"

#include <algorithm>

#include "base/prefetch.h"
#include "graph/live_traces.h"
#include "plan/claims.h"
#include "plan/making_order.h"
#include "plan/op_word.h"

namespace ferrule::detail {
namespace {

/// How far ahead a match asks for an input, which was not made along with the other nodes.
constexpr std::ptrdiff_t prefetch_distance = 8;

SmallVector<std::uint32_t, 8> details_of(const Node& node, Kind kind) {
  SmallVector<std::uint32_t, 8> details{node.unit_axes};
  if (kind == Kind::Reduce) details.push_back(node.as<ReduceAttributes>().axes);
  if (kind == Kind::Output) details.push_back(node.as<OutputAttributes>().index);
  if (kind == Kind::Transpose) {
    const Axes& order = node.as<TransposeAttributes>().order;
    details.append(order.begin(), order.end());
  }
  return details;
}

bool only_squeezes(const Node& node, Kind kind) {
  return kind == Kind::Reshape && have_same_squeezed_shape(node, *node.inputs.front().node());
}

/// Whether it is the node that was expected there, or the first.
bool place(Node*& slot, Node* node) {
  Node* const earlier = std::exchange(slot, node);
  return earlier == nullptr || earlier == node;
}

}  // namespace

Skeleton::Skeleton(const Tape& tape, std::span<const Array> targets) {
  for (EntryId id = 0; id < tape.size(); ++id) {
    const auto details = details_of(tape.node(id), tape[id].kind);
    first_detail_.push_back(details_.size());
    details_.insert(details_.end(), details.begin(), details.end());
    kinds_.push_back(tape[id].kind);
  }
  const auto add = [&](EntryId id) {
    const Tape::Entry& entry = tape[id];
    const std::span<const EntryId> inputs =
        tape.inputs(id).first(entry.kind == Kind::Result ? 0 : entry.input_count);
    order_.push_back({id, tape.op_word(id), entry.edges, static_cast<std::uint32_t>(inputs.size()),
                      entry.kind, entry.is_held, only_squeezes(tape.node(id), entry.kind)});
    for (const EntryId input : inputs)
      inputs_.push_back(entry.kind == Kind::Output ? tape.inputs(input).front() : input);
    owned_count_ += entry.is_held || entry.kind == Kind::Input ? 1 : 0;
  };
  std::vector<EntryId> order = in_order_of_making(tape);
  std::ranges::reverse(order);
  for (EntryId id : order) {
    if (tape[id].kind == Kind::Result) continue;
    const bool has_results = tape[id].kind == Kind::Custom;
    add(id);
    while (has_results && ++id < tape.size() && tape[id].kind == Kind::Result) add(id);
  }
  for (const Array& target : targets) {
    if (!target.is_evaluated()) targets_.push_back(target.node()->entry);
  }
}

bool Skeleton::find_targets(std::span<const Array> targets, SourceGraph& source) const {
  auto expected = targets_.begin();
  for (const Array& target : targets) {
    if (target.is_evaluated()) continue;
    if (expected == targets_.end() || !place(source.nodes_[*expected++], target.node()))
      return false;
  }
  return expected == targets_.end();
}

bool Skeleton::find_results(EntryId custom, const Node& node, SourceGraph& source) const {
  std::size_t id = custom + 1;
  const auto is_result = [&] { return id < kinds_.size() && kinds_[id] == Kind::Result; };
  for (const Array& result : node.as<CustomAttributes>().results) {
    if (!is_result()) return false;
    source.nodes_[id++] = result.node();
  }
  return !is_result();
}

bool Skeleton::has_details(EntryId id, const Node& node, Kind kind) const {
  const auto details = details_of(node, kind);
  return std::equal(details.begin(), details.end(), details_.begin() + first_detail_[id]);
}

bool Skeleton::match(std::span<const Array> targets, const Signature& signature,
                     SourceGraph& source, std::vector<EntryId>& changed) const {
  if (is_inside_eval() || are_traces_live()) return false;
  source.nodes_.resize(order_.size());
  source.is_held_.resize(order_.size());
  source.owned_.reserve(owned_count_);
  changed.clear();
  Claims& all = claims();
  const std::lock_guard lock(all.mutex);
  if (!find_targets(targets, source)) return false;
  const std::uint64_t claim = ++all.last;
  Node** const nodes = source.nodes_.data();
  const EntryId* next_input = inputs_.data();

  const auto is_as_expected = [&](Node& node, const Expected& expected, bool is_held) {
    if (std::exchange(node.claim, claim) == claim) return false;  // It stands for two entries.
    if (expected.kind == Kind::Input) return true;
    if ((node.is_replaced ? Kind::Replaced : node.kind) != expected.kind ||
        is_held != expected.is_held || node.inputs.size() != expected.input_count ||
        only_squeezes(node, expected.kind) != expected.only_squeezes)
      return false;
    node.prefetch_earlier<3>();
    for (const Array& input : node.inputs) {
      if (!place(nodes[*next_input++], input.node())) return false;
    }
    return expected.kind != Kind::Custom || find_results(expected.id, node, source);
  };

  for (const Expected& expected : order_) {
    Node& node = *nodes[expected.id];
    bool is_held = expected.is_held;
    if (expected.kind != Kind::Result) {
      const bool is_evaluated = node.is_evaluated();
      if (is_evaluated != (expected.kind == Kind::Input) ||
          (!is_evaluated && all.is_running(node.claim)))
        return false;
      is_held = node.references.load(std::memory_order_acquire) > expected.edges;
      if (!is_as_expected(node, expected, is_held)) return false;
    }
    if (op_word(expected.kind, node) != expected.word) return false;
    if (signature.differs(expected.id, node, expected.kind)) {
      if (!has_details(expected.id, node, expected.kind)) return false;
      changed.push_back(expected.id);
    }
    if (expected.kind == Kind::Input && &order_.back() - &expected >= prefetch_distance)
      prefetch_object(nodes[(&expected)[prefetch_distance].id]);
    if (is_held || expected.kind == Kind::Input) source.owned_.push_back(node.share());
    source.is_held_[expected.id] = is_held ? 1 : 0;
  }
  std::ranges::sort(changed);
  all.begin(source.claim_ = claim);
  return true;
}

}  // namespace ferrule::detail
