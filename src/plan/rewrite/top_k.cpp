#include "plan/rewrite/top_k.h"

#include "ferrule/ops.h"
#include "ops/reduce/selection.h"
#include "runtime/device_scope.h"

namespace ferrule::detail {
namespace {

/// Below this length, or above this share of it, the sort is as quick.
constexpr std::int64_t shortest_row = 32;
constexpr std::int64_t least_ratio = 4;

/// The first and the last place of a row that a chain of views reads.
std::pair<std::int64_t, std::int64_t> places_read(const Tape& tape,
                                                  std::span<const EntryId> views) {
  int axis = static_cast<int>(tape.node(views.front()).shape.size()) - 1;
  std::int64_t start = 0;
  std::int64_t step = 1;
  for (const EntryId id : views) {
    const Node& view = tape.node(id);
    if (view.kind == Kind::Transpose) {
      const Axes& order = view.as<TransposeAttributes>().order;
      axis = static_cast<int>(std::ranges::find(order, axis) - order.begin());
    } else {
      start += step * view.as<SliceAttributes>().axes[axis].start;
      step *= view.as<SliceAttributes>().axes[axis].step;
    }
  }
  const std::int64_t end = start + step * (tape.node(views.back()).shape[axis] - 1);
  return {std::min(start, end), std::max(start, end)};
}

}  // namespace

bool reorders_rows(const Node& gather, const Array& x) {
  const int last = x.ndim() - 1;
  if (gather.shape != x.shape() || gather.places().indexed_axes != Axes{last}) return false;
  for (int axis = 0; axis < last; ++axis) {
    if (gather.shape[axis] != 1 && gather.places().walked_axes[axis] != axis) return false;
  }
  return true;
}

/// The selection takes its place in rows of zeros, which nothing reads.
std::optional<Array> select_for_slice(const Match& match) {
  const Tape& tape = match.tape;
  const Array& x = match['x'];
  SmallVector<EntryId, 4> views;
  EntryId base = match.id;
  while (tape[base].kind == Kind::Slice || tape[base].kind == Kind::Transpose) {
    views.insert(views.begin(), base);
    base = tape.inputs(base).front();
    if (!has_one_reader(tape, base)) return {};
  }
  const bool gathers = tape[base].kind == Kind::Gather;
  if (gathers ? !reorders_rows(tape.node(base), x) : base != match.entry('o')) return {};
  const auto [first, last] = places_read(tape, views);
  const std::int64_t length = x.shape(-1);
  const SelectionKind kind = first == last           ? SelectionKind::Element
                             : first + last < length ? SelectionKind::Smallest
                                                     : SelectionKind::Largest;
  const std::int64_t kth = kind == SelectionKind::Smallest ? last : first;
  const SelectionShape shape = selection_shape(x, {kind, kth});
  if (length < shortest_row || shape.count() * least_ratio > length ||
      !has_one_reader(tape, match.entry('o')))
    return {};

  const DeviceScope scope(tape.node(base).device);
  const Array indices = select_along_rows(x, kind, kth, default_device());
  std::vector<PadWidth> widths(x.ndim());
  widths.back() = {shape.first(), length - shape.end()};
  return pad(gathers ? take_along_axis(x, indices, -1) : indices, widths);
}

}  // namespace ferrule::detail
