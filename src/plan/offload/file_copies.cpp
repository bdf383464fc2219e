#include "plan/offload/file_copies.h"

#include <algorithm>

#include "graph/file_parts.h"

namespace ferrule::detail {
namespace {

constexpr std::size_t runs_of_any_length = 256;

}  // namespace

std::optional<Array> leave_in_files(const Match& match) {
  const Tape& tape = match.tape;
  const Node& node = match.root();
  const bool joins = node.kind == Kind::Concatenate;
  if (node.size_bytes() < fewest_bytes_evicted ||
      (!joins && (node.inputs[0].dtype() != node.dtype || node.inputs[0].shape() != node.shape)))
    return {};
  const int axis = joins ? node.as<ConcatenateAttributes>().axis : 0;
  const std::size_t most_runs =
      std::max(runs_of_any_length, node.size_bytes() / shortest_mean_run_bytes);
  std::vector<Run> runs;
  std::int64_t first = 0;
  for (const EntryId input : tape.inputs(match.id)) {
    const EntryId base = tape.base_of(input);
    if (tape[base].kind != Kind::Input || !tape.node(base).storage->is_unplaced()) return {};
    const std::shared_ptr<const Source> source = tape.node(base).storage->source();
    const Node& part = tape.node(input);
    if (!source || !source->reads_parts() ||
        !add_runs(part.shape, node.dtype, source, part.layout, {node.layout.strides, first},
                  most_runs, runs))
      return {};
    first += part.shape[axis] * node.layout.strides[axis];
  }
  return make_load(joined_source(std::move(runs)), node.shape, node.dtype, node.device);
}

}  // namespace ferrule::detail
