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
  for (const Line& line : traced.recipe.code) {
    const bool fuses = line.op.kind == Kind::Map || line.op.kind == Kind::Reduce ||
                       line.op.kind == Kind::Call ||
                       (line.op.kind == Kind::Reshape && line.op.code != 0);
    for (const ValueId input : line.inputs) {
      // The planner picks before it widens.
      const bool is_spared = line.op.kind == Kind::Gather && facts_[input].is_widened;
      facts_[input].is_stored |= !fuses && !is_spared;
    }
    facts_[line.result].is_widened = line.op.kind == Kind::Map &&
                                     static_cast<MapOp>(line.op.code) == MapOp::Cast &&
                                     size_of(line.op.dtype) > originals_[line.inputs[0]].itemsize();
    facts_[line.result].is_reduced = line.op.kind == Kind::Reduce;
  }
  for (const ValueId output : traced.recipe.outputs) facts_[output].is_stored = true;
  for (const Line& line : traced.recipe.code) {
    if (line.op.kind == Kind::Map) consider(line);
  }
}

void SavedValues::consider(const Line& line) {
  const Array& value = originals_[line.result];
  Facts& facts = facts_[line.result];
  if (facts.is_stored || value.is_evaluated() || value.size() < fewest_elements) return;
  ValueId anchor = none;
  int cost = 1;
  for (const ValueId input : line.inputs) {
    const Facts& source = facts_[input];
    if (originals_[input].size() != value.size()) continue;
    facts.is_reduced |= source.is_reduced;
    const ValueId own = source.line != nullptr ? source.anchor : input;
    if (anchor != none && anchor != own) return;
    anchor = own;
    cost += source.cost;
  }
  if (anchor == none || facts.is_reduced || cost > most_ops) return;
  facts = {&line, anchor, cost};
}

Array SavedValues::for_chain(ValueId id) {
  Array& copy = copies_[id];
  if (copy.node() != nullptr) return copy;
  const Line* line = facts_[id].line;
  if (line == nullptr) return copy = make_mark(originals_[id], Mark::Identity);
  Operands operands;
  for (const ValueId input : line->inputs)
    operands.push_back(originals_[input].size() == originals_[id].size() ? for_chain(input)
                                                                         : originals_[input]);
  return copy = apply_one(line->op, operands);
}

const Array& SavedValues::operator[](ValueId id) {
  if (facts_[id].line == nullptr) return originals_[id];
  for_chain(id);
  return copies_[id];
}

}  // namespace ferrule::detail
