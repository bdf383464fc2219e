#include "plan/offload/file_copies.h"

#include <algorithm>

#include "graph/nodes.h"
#include "plan/access.h"

namespace ferrule::detail {
namespace {

/// Shorter runs are slower to read one by one than a spilled copy would be.
constexpr std::size_t shortest_mean_run_bytes = 512;
constexpr std::size_t runs_of_any_length = 256;

/// Adds the runs that copy `part` to the elements of `whole` from `first` on.
bool add_runs(const Node& part, const std::shared_ptr<const Source>& source, const Node& whole,
              std::int64_t first, std::vector<Run>& runs) {
  Shape shape = part.shape;
  Strides from = part.layout.strides;
  Strides to = whole.layout.strides;
  Strides* const both[] = {&from, &to};
  merge_axes(shape, both, shape.size());
  const bool has_rows = from.back() == 1 && to.back() == 1;
  const std::int64_t length = has_rows ? shape.back() : 1;
  if (has_rows) shape.pop_back();
  const std::int64_t count = element_count(shape);
  if (runs.size() + count >
      std::max(runs_of_any_length, whole.size_bytes() / shortest_mean_run_bytes))
    return false;

  const std::size_t item = size_of(whole.dtype);
  for (std::int64_t number = 0; number < count; ++number) {
    std::int64_t start = first;
    std::int64_t offset = part.layout.offset;
    std::int64_t rest = number;
    for (std::size_t axis = shape.size(); axis-- > 0; rest /= shape[axis]) {
      start += rest % shape[axis] * to[axis];
      offset += rest % shape[axis] * from[axis];
    }
    runs.push_back({start * item, length * item, source, offset * item});
  }
  return true;
}

}  // namespace

std::optional<Array> leave_in_files(const Match& match) {
  const Tape& tape = match.tape;
  const Node& node = match.root();
  const bool joins = node.kind == Kind::Concatenate;
  if (node.size_bytes() < fewest_bytes_evicted ||
      (!joins && (node.inputs[0].dtype() != node.dtype || node.inputs[0].shape() != node.shape)))
    return {};
  const int axis = joins ? node.as<ConcatenateAttributes>().axis : 0;
  std::vector<Run> runs;
  std::int64_t first = 0;
  for (const EntryId input : tape.inputs(match.id)) {
    const EntryId base = tape.base_of(input);
    if (tape[base].kind != Kind::Input || !tape.node(base).storage->is_unplaced()) return {};
    const std::shared_ptr<const Source> source = tape.node(base).storage->source();
    const Node& part = tape.node(input);
    if (!source || !source->reads_parts() || !add_runs(part, source, node, first, runs)) return {};
    first += part.shape[axis] * node.layout.strides[axis];
  }
  return make_load(joined_source(std::move(runs)), node.shape, node.dtype, node.device);
}

}  // namespace ferrule::detail
