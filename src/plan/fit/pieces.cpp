#include "plan/fit/pieces.h"

#include <algorithm>

#include "ferrule/eval.h"
#include "graph/nodes.h"
#include "plan/eval.h"
#include "plan/execute/host_access.h"
#include "plan/rewrite/narrowing.h"
#include "runtime/device_scope.h"
#include "runtime/device_state.h"
#include "storage/stored_source.h"

namespace ferrule::detail {
namespace {

/// A piece's sources and temporaries need room too.
constexpr std::size_t pieces_in_limit = 8;
/// An element that is sorted, with its index, their copies and the kernel's scratch space.
constexpr std::size_t bytes_for_sorting = 96;

/// The arrays whose pieces this thread is computing. Those may have to be read from their whole.
thread_local std::vector<const Node*> in_progress;

std::size_t limit_of(DeviceId device) { return Device::get(device).state().allocator.limit(); }

bool has_long_rows(const Node& node) {
  return !node.is_replaced && (node.kind == Kind::Sort || node.kind == Kind::ArgSort) &&
         node.shape.back() * bytes_for_sorting > 2 * limit_of(node.device);
}

/// Null if another thread has evaluated it.
Array input_to_sort(const Array& a) {
  const Tape claim({&a, 1}, current_fusion());
  return !a.is_evaluated() && has_long_rows(*a.node()) ? a.node()->inputs.front() : Array(nullptr);
}

Pieces pieces_of(const Array& a) {
  const DeviceScope scope(a.device());
  const std::size_t limit = limit_of(a.device());
  Pieces pieces;
  if (const Array input = input_to_sort(a); input.node() != nullptr) {
    const Array elements = make_reshape(input, {a.size()}, a.device());
    for (std::int64_t start = 0; start < a.size(); start += a.shape(-1)) {
      add_sorted(elements, start, a.shape(-1), a.node()->kind,
                 static_cast<std::int64_t>(limit / bytes_for_sorting), pieces);
    }
    return pieces;
  }
  int axis = 0;
  while (a.shape(axis) == 1) ++axis;
  const std::int64_t length = a.shape(axis);
  const auto count = std::max<std::int64_t>(limit / pieces_in_limit / (a.nbytes() / length), 1);
  for (std::int64_t start = 0; start < length; start += count)
    pieces.add(chunk_by_itself(a, axis, {start, std::min(start + count, length)}));
  return pieces;
}

}  // namespace

void Pieces::add(const Array& piece) {
  const Array dense = make_contiguous(piece, piece.device());
  compute({&dense, 1}, Commit::WillWait);
  const Node& node = *dense.node();
  wait_for_value(*node.storage);
  runs_.push_back({size_bytes_, node.size_bytes(), stored_source(node.storage),
                   node.layout.offset * dense.itemsize()});
  size_bytes_ += node.size_bytes();
}

std::shared_ptr<const Source> Pieces::joined() && { return joined_source(std::move(runs_)); }

void ask_for_pieces(const Tape& tape, const Plan& plan, DeviceId memory) {
  const std::size_t limit = limit_of(memory);
  // Fitting may do without the others, once these are out of the way.
  std::optional<EntryId> other;
  for (const Step& step : plan.steps) {
    for (const EntryId value : step.writes) {
      const Node& node = tape.node(value);
      if (node.kind == Kind::Result || std::ranges::count(in_progress, &node) != 0) continue;
      const bool is_large = node.size_bytes() > limit / 4;
      if (has_long_rows(node) || (is_large && plan.values[value].is_kept))
        throw NeedsPieces{tape[value].array};
      if (is_large && !other) other = value;
    }
  }
  if (other) throw NeedsPieces{tape[*other].array};
}

void compute_in_pieces(const Array& a) {
  struct Progress {
    explicit Progress(const Array& array) { in_progress.push_back(array.node()); }
    Progress(const Progress&) = delete;
    Progress& operator=(const Progress&) = delete;
    ~Progress() { in_progress.pop_back(); }
  } const progress(a);
  std::shared_ptr<const Source> source = pieces_of(a).joined();
  const Tape claim({&a, 1}, current_fusion());
  if (!a.is_evaluated()) a.node()->set_evaluated(make_storage(std::move(source), a.nbytes()));
}

}  // namespace ferrule::detail
