#include "plan/rewrite/expansion.h"

#include <algorithm>

#include "graph/formula.h"
#include "graph/subgraph.h"
#include "ops/remaking.h"

namespace ferrule::detail {
namespace {

/// Beyond this, calls of small arrays stay as they are, and each runs as one launch.
constexpr std::size_t most_inlined_instructions = 50'000;

/// Ops cannot fold the value of a scalar behind a Mark, so it may change under an executable.
Arrays operands_of(const Node& node) {
  Arrays operands(node.inputs.begin(), node.inputs.end());
  for (Array& operand : operands) {
    if (operand.node()->kind == Kind::Constant && operand.node()->size == 1)
      operand = make_mark(operand, Mark::Barrier);
  }
  return operands;
}

void replace(Node& node, Array value) {
  // So that the turns of a loop are still found in the order of their making.
  if (value.node()->references == 1) value.node()->serial = node.serial;
  node.stand_for(std::move(value));
}

/// Null unless it is a call that no transform has yet to read.
const Subgraph* call_at(const Tape& tape, EntryId id) {
  if (tape[id].kind != Kind::Custom || tape.node(id).keeps_inputs) return nullptr;
  const Subgraph* subgraph = tape.node(id).subgraph();
  return subgraph != nullptr && subgraph->form == Subgraph::Form::Call ? subgraph : nullptr;
}

/// The call's Results stand for the values, for any Outputs that are not on the tape.
void inline_call(Tape& tape, EntryId id, const Subgraph& call) {
  Node& node = tape.node(id);
  Arrays values = run(call.body(), operands_of(node), {});
  for (Array& value : values) {
    replace(tape.node(++id), std::move(value));
    if (tape[id].is_held) tape.anchor(id);
  }
  node.inputs.clear();
  node.is_replaced = true;
}

/// So that patterns match as if an expansion had been written out.
void bypass_replaced_inputs(const Tape& tape, EntryId id) {
  const std::span<const EntryId> inputs = tape.inputs(id);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Tape::Entry& input = tape[inputs[i]];
    if (input.kind == Kind::Input || input.kind == Kind::Replaced || input.is_held) continue;
    if (const Node& node = *input.array.node(); node.is_replaced)
      tape.node(id).inputs[i] = node.inputs.front();
  }
}

void expand_entry(Tape& tape, EntryId id, bool inlines_all) {
  if (tape[id].kind == Kind::Result) return;
  Node& node = tape.node(id);
  if (tape[id].kind == Kind::Output) {
    const Node& result = tape.node(tape.inputs(id).front());
    if (result.is_replaced) node.stand_for(result.inputs.front());
    return;
  }
  bypass_replaced_inputs(tape, id);
  if (tape[id].kind == Kind::Formula) {
    const auto& attributes = node.as<FormulaAttributes>();
    replace(node, attributes.formula->expand(operands_of(node), attributes, node.device));
  } else if (const Subgraph* call = call_at(tape, id)) {
    if (inlines_all || !call->has_small_arrays || call->needs_host) inline_call(tape, id, *call);
  }
}

bool expand_once(Tape& tape) {
  std::size_t instructions = 0;
  std::size_t calls = 0;
  bool must_expand = false;
  for (EntryId id = 0; id < tape.size(); ++id) {
    must_expand |= tape[id].kind == Kind::Formula;
    const Subgraph* call = call_at(tape, id);
    if (call == nullptr) continue;
    must_expand |= !call->has_small_arrays || call->needs_host;
    instructions += call->body().code.size();
    ++calls;
  }
  const bool inlines_all = calls < 4 || instructions <= most_inlined_instructions;
  if (!must_expand && (calls == 0 || !inlines_all)) return false;
  for (EntryId id = 0; id < tape.size(); ++id) expand_entry(tape, id, inlines_all);
  tape.rerecord();
  return true;
}

}  // namespace

void expand(Tape& tape) {
  while (expand_once(tape)) {
  }
}

}  // namespace ferrule::detail
