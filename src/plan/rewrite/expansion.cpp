#include "plan/rewrite/expansion.h"

#include <algorithm>

#include "graph/formula.h"
#include "graph/nodes.h"

namespace ferrule::detail {
namespace {

/// Ops cannot fold the value of a scalar behind a Mark, so it may change under an executable.
Arrays operands_of(const Node& node) {
  Arrays operands(node.inputs.begin(), node.inputs.end());
  for (Array& operand : operands) {
    if (operand.node()->kind == Kind::Constant && operand.node()->size == 1)
      operand = make_mark(operand, Mark::Barrier);
  }
  return operands;
}

/// So that patterns match as if an expansion had been written out.
void bypass_replaced_inputs(const Tape& tape, EntryId id) {
  if (tape[id].kind == Kind::Result || tape[id].kind == Kind::Output) return;
  const std::span<const EntryId> inputs = tape.inputs(id);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Tape::Entry& input = tape[inputs[i]];
    if (input.kind == Kind::Formula && !input.is_held)
      tape.node(id).inputs[i] = input.array.node()->inputs.front();
  }
}

bool expand_once(Tape& tape) {
  EntryId id = 0;
  while (id < tape.size() && tape[id].kind != Kind::Formula) ++id;
  if (id == tape.size()) return false;
  for (; id < tape.size(); ++id) {
    bypass_replaced_inputs(tape, id);
    if (tape[id].kind != Kind::Formula) continue;
    Node& node = tape.node(id);
    const auto& attributes = node.as<FormulaAttributes>();
    node.stand_for(attributes.formula->expand(operands_of(node), attributes, node.device));
  }
  tape.rerecord();
  return true;
}

}  // namespace

void expand(Tape& tape) {
  while (expand_once(tape)) {
  }
}

}  // namespace ferrule::detail
