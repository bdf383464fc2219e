#include "transforms/saved_values.h"

namespace ferrule::detail {
namespace {

/// Below this, more ops cost more than the memory that they save.
constexpr std::int64_t fewest_elements = 4096;
constexpr int most_ops = 24;

}  // namespace

SavedValues::SavedValues(const Traced& traced)
    : originals_(traced.values),
      facts_(originals_.size()),
      copies_(originals_.size(), Array(nullptr)) {
  for (const TracedGraph::Instruction& instruction : traced.graph.code) {
    const bool fuses = instruction.op.kind == Kind::Map || instruction.op.kind == Kind::Reduce ||
                       instruction.op.kind == Kind::Call || instruction.op.kind == Kind::Mark;
    for (const ValueId input : instruction.inputs) {
      // The planner picks before it widens.
      const bool is_spared = instruction.op.kind == Kind::Gather && facts_[input].is_widened;
      facts_[input].is_stored |= !fuses && !is_spared;
    }
    facts_[instruction.result].is_widened =
        instruction.op.is_map(MapOp::Cast) &&
        size_of(instruction.op.dtype) > originals_[instruction.inputs[0]].itemsize();
    facts_[instruction.result].is_reduced = instruction.op.kind == Kind::Reduce;
  }
  for (const ValueId output : traced.graph.outputs) facts_[output].is_stored = true;
  for (const TracedGraph::Instruction& instruction : traced.graph.code) {
    if (instruction.op.kind == Kind::Map) consider(instruction);
  }
}

void SavedValues::consider(const TracedGraph::Instruction& instruction) {
  const Array& value = originals_[instruction.result];
  Facts& facts = facts_[instruction.result];
  if (facts.is_stored || value.is_evaluated() || value.size() < fewest_elements) return;
  ValueId anchor = none;
  int cost = 1;
  for (const ValueId input : instruction.inputs) {
    const Facts& source = facts_[input];
    if (originals_[input].size() != value.size()) continue;
    facts.is_reduced |= source.is_reduced;
    const ValueId own = source.instruction != nullptr ? source.anchor : input;
    if (anchor != none && anchor != own) return;
    anchor = own;
    cost += source.cost;
  }
  if (anchor == none || facts.is_reduced || cost > most_ops) return;
  facts = {&instruction, anchor, cost};
}

Array SavedValues::for_chain(ValueId id) {
  Array& copy = copies_[id];
  if (copy.node() != nullptr) return copy;
  const TracedGraph::Instruction* instruction = facts_[id].instruction;
  if (instruction == nullptr) return copy = make_mark(originals_[id], Mark::Barrier);
  Operands operands;
  for (const ValueId input : instruction->inputs)
    operands.push_back(originals_[input].size() == originals_[id].size() ? for_chain(input)
                                                                         : originals_[input]);
  return copy = apply_one(instruction->op, operands);
}

const Array& SavedValues::operator[](ValueId id) {
  if (facts_[id].instruction == nullptr) return originals_[id];
  for_chain(id);
  return copies_[id];
}

}  // namespace ferrule::detail
