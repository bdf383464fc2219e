#include "plan/offload/file_copies.h"

#include <algorithm>

#include "plan/fusion/access.h"

namespace ferrule::detail {
namespace {

/// Shorter runs are slower to read one by one than a spilled copy would be.
constexpr std::size_t shortest_mean_run_bytes = 512;
constexpr std::size_t runs_of_any_length = 256;

bool only_moves(const Node& node) {
  if (node.is_replaced || node.keeps_inputs) return false;
  return node.kind == Kind::Concatenate ||
         (node.is_map(MapOp::Cast) && node.inputs[0].dtype() == node.dtype &&
          node.inputs[0].shape() == node.shape);
}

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

bool leave_in_files(const Tape& tape) {
  // For each entry, the bytes that its layout is over.
  std::vector<std::shared_ptr<const Source>> sources;
  std::vector<EntryId> joined;
  for (EntryId id = 0; id < tape.size(); ++id) {
    const Node& node = tape.node(id);
    if (node.size_bytes() < fewest_bytes_evicted || tape[id].kind == Kind::Input) continue;
    if (!only_moves(node)) continue;
    sources.resize(tape.size());
    const int axis = node.kind == Kind::Concatenate ? node.as<ConcatenateAttributes>().axis : 0;
    std::vector<Run> runs;
    std::int64_t first = 0;
    const auto add_part = [&](EntryId input) {
      const Node& part = tape.node(input);
      const EntryId base = tape.base_of(input);
      std::shared_ptr<const Source> source = sources[base];
      if (tape[base].kind == Kind::Input && tape.node(base).storage->is_unplaced())
        source = tape.node(base).storage->source();
      if (!source || !source->reads_parts() || !add_runs(part, source, node, first, runs))
        return false;
      if (node.kind == Kind::Concatenate) first += part.shape[axis] * node.layout.strides[axis];
      return true;
    };
    if (!std::all_of(tape.inputs(id).begin(), tape.inputs(id).end(), add_part)) continue;
    sources[id] = joined_source(std::move(runs));
    joined.push_back(id);
  }
  for (const EntryId id : joined)
    tape.node(id).set_evaluated(make_storage(sources[id], tape.node(id).size_bytes()));
  return !joined.empty();
}

}  // namespace ferrule::detail
