#include "plan/fit/fitted_graph.h"

#include <algorithm>

#include "graph/file_parts.h"
#include "plan/fit/round.h"

namespace ferrule::detail {
namespace {

std::int64_t state_of_leaf(const Tape& tape, EntryId id) {
  const Node& node = tape.node(id);
  return is_scalar(tape, id) ? static_cast<std::int64_t>(node.as<ConstantAttributes>().bits)
                             : node.layout.offset;
}

}  // namespace

FittedGraph::FittedGraph(const Tape& tape, const Draft& draft, const Tape& source,
                         bool has_read_scalars)
    : entries_(tape.size()) {
  // For each entry of the source.
  std::vector<EntryId> reused_as(source.size(), no_entry);
  std::vector<std::uint32_t> old_edges(source.size());
  for (EntryId id = 0; id < tape.size(); ++id) {
    if (tape[id].kind == Kind::Result) continue;
    const Node& node = tape.node(id);
    const std::span<const EntryId> inputs = node_inputs(tape, id);
    Entry& entry = entries_[id] = {.origin = draft.origin_of(node),
                                   .inputs = {inputs.begin(), inputs.end()},
                                   .offset = node.layout.offset,
                                   .is_replaced = node.is_replaced,
                                   .is_anchor = tape[id].is_anchor};
    if (const Draft::Part* part = draft.part_at(node)) {
      entry.part = std::make_shared<const Draft::Part>(*part);
      continue;
    }
    if (entry.origin == no_entry) {
      entry.model = clone_node(tape.node(id), {});
      if (tape[id].kind != Kind::Input || node.size == 0) continue;
      has_data_ = true;
      // With a second owner, later dry runs of the draft would not see it freed.
      if (const auto file = node.storage->source(); file && !tape.spills())
        entry.model.node()->storage = make_storage(file, node.storage->size_bytes());
      continue;
    }
    reused_as[entry.origin] = id;
    for (const EntryId input : inputs) {
      if (entries_[input].origin != no_entry) ++old_edges[entries_[input].origin];
    }
  }
  for (EntryId id = 0; id < source.size(); ++id) {
    if (!is_leaf(source, id)) continue;
    const EntryId own = reused_as[id];
    if (own == no_entry ||
        (has_read_scalars && is_scalar(source, id) &&
         (old_edges[id] != source[id].edges || old_edges[id] != tape[own].edges)))
      fixed_.emplace_back(id, state_of_leaf(source, id));
  }
}

bool FittedGraph::suits(const Tape& tape) const {
  return std::ranges::all_of(
      fixed_, [&](const auto& leaf) { return state_of_leaf(tape, leaf.first) == leaf.second; });
}

Array FittedGraph::node_for(const Entry& entry, const Tape& tape, const Arrays& nodes) const {
  if (entry.part) return load_window(tape[entry.part->whole].array, entry.part->window);
  SmallVector<Array, 3> inputs;
  for (const EntryId input : entry.inputs) inputs.push_back(nodes[input]);
  if (entry.origin != no_entry) {
    Node& node = tape.node(entry.origin);
    if (tape[entry.origin].kind != Kind::Input) {
      node.inputs = std::move(inputs);
      node.is_replaced |= entry.is_replaced;
    }
    return tape[entry.origin].array;
  }
  const Node& model = *entry.model.node();
  Array result = clone_node(model, inputs);
  if (is_view(model.kind) && model.kind != Kind::Output) {
    // It may lie in a leaf that has moved.
    const Node& input = *inputs.front().node();
    const std::int64_t moved = input.layout.offset - entries_[entry.inputs.front()].offset;
    result.node()->layout.offset += moved * static_cast<std::int64_t>(size_of(input.dtype)) /
                                    static_cast<std::int64_t>(size_of(model.dtype));
  }
  return result;
}

void FittedGraph::apply_to(Tape& tape) const {
  Arrays nodes;
  Arrays anchors;
  nodes.reserve(entries_.size());
  for (const Entry& entry : entries_) {
    const bool is_result = entry.origin == no_entry && entry.model.node() == nullptr && !entry.part;
    nodes.push_back(is_result ? Array(nullptr) : node_for(entry, tape, nodes));
    if (entry.is_anchor) anchors.push_back(nodes.back());
  }
  std::erase_if(nodes, [](const Array& node) { return node.node() == nullptr; });
  tape.rerecord(std::move(nodes), std::move(anchors));
}

}  // namespace ferrule::detail
