#include "plan/rewrite/scatters.h"

#include <algorithm>
#include <vector>

#include "ferrule/ops.h"
#include "graph/nodes.h"
#include "runtime/device_scope.h"

namespace ferrule::detail {
namespace {

/// The Scatter that a term of `sum` is, but for casts, if it adds to zeros. Otherwise null.
const Node* scatter_in(const Tape& tape, EntryId id, const Node& sum) {
  while (has_one_reader(tape, id) && tape.node(id).is_map(MapOp::Cast) &&
         is_floating(tape.node(id).dtype))
    id = tape.inputs(id).front();
  const Node& node = tape.node(id);
  if (!has_one_reader(tape, id) || node.kind != Kind::Scatter || node.shape != sum.shape ||
      node.device != sum.device || node.as<ScatterAttributes>().op != ScatterOp::Sum ||
      size_of(node.dtype) < size_of(sum.dtype) || is_floating(node.dtype) != is_floating(sum.dtype))
    return nullptr;
  const EntryId base = tape.base_of(tape.inputs(id).front());
  const bool is_zero =
      tape[base].kind == Kind::Constant && tape.node(base).as<ConstantAttributes>().bits == 0;
  return is_zero ? &node : nullptr;
}

}  // namespace

std::optional<Array> chain_scatters(const Match& match) {
  const Tape& tape = match.tape;
  const Node& sum = match.root();
  std::vector<const Node*> scatters;
  std::optional<Array> rest;
  for (EntryId id = match.id;; id = tape.inputs(id).front()) {
    const bool adds =
        id == match.id || (has_one_reader(tape, id) && tape.node(id).is_map(MapOp::Add) &&
                           tape.node(id).shape == sum.shape);
    const Node* scatter = scatter_in(tape, adds ? tape.inputs(id).back() : id, sum);
    if (scatter != nullptr && !scatters.empty() && scatter->dtype != scatters.front()->dtype)
      scatter = nullptr;
    if (scatter != nullptr) scatters.push_back(scatter);
    if (scatter == nullptr) rest = tape[id].array;
    if (scatter == nullptr || !adds) break;
  }
  if (scatters.size() < 2) return {};

  const DeviceScope scope(sum.device);
  std::ranges::reverse(scatters);
  Array table = scatters.front()->inputs.front();
  for (const Node* scatter : scatters) {
    table = make_scatter(table, scatter->inputs[1], indexing_of(*scatter, scatter->inputs),
                         sum.device, ReduceOp::Sum);
  }
  table = astype(table, sum.dtype);
  return rest ? *rest + table : table;
}

}  // namespace ferrule::detail
