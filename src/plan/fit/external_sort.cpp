// Sorting a vector that is larger than the limit: runs are sorted by themselves, and then merged.
//
// A round of the merge sorts the next block of every run together, in the order of the runs, so
// that it is stable. All that comes up to the end of any block is then in its place.
#include <algorithm>

#include "ferrule/eval.h"
#include "ferrule/ops.h"
#include "graph/nodes.h"
#include "plan/fit/pieces.h"
#include "plan/rewrite/narrowing.h"

namespace ferrule::detail {
namespace {

constexpr std::int64_t shortest_block = 256;

/// The next elements of each run that has any left.
class Blocks {
 public:
  Blocks(std::vector<Range>& runs, std::int64_t count) : runs_(runs) {
    const std::int64_t length = std::max(count / std::ssize(runs), shortest_block);
    for (const Range& run : runs)
      starts_.push_back(starts_.back() + std::min(length, run.length()));
  }

  [[nodiscard]] Array read(const std::shared_ptr<const Source>& source, Dtype dtype) const {
    const std::size_t item = size_of(dtype);
    std::vector<Run> parts;
    parts.reserve(runs_.size());
    for (std::size_t i = 0; i < runs_.size(); ++i) {
      parts.push_back(
          {starts_[i] * item, (starts_[i + 1] - starts_[i]) * item, source, runs_[i].start * item});
    }
    return make_load(joined_source(std::move(parts)), {starts_.back()}, dtype, default_device());
  }

  /// Takes the elements that are in their place out of the runs, and gives their number.
  std::int64_t take(std::span<const std::uint32_t> order) && {
    std::vector<std::uint32_t> run_of(order.size());
    for (std::size_t i = 0; i < runs_.size(); ++i)
      std::fill(run_of.begin() + starts_[i], run_of.begin() + starts_[i + 1], i);
    std::int64_t count = 0;
    for (const std::uint32_t index : order) {
      Range& run = runs_[run_of[index]];
      ++run.start;
      ++count;
      if (index + 1 == starts_[run_of[index] + 1] && !run.is_empty()) break;
    }
    std::erase_if(runs_, [](const Range& run) { return run.is_empty(); });
    return count;
  }

 private:
  std::vector<Range>& runs_;
  std::vector<std::int64_t> starts_{0};
};

}  // namespace

void add_sorted(const Array& elements, std::int64_t start, std::int64_t length, Kind kind,
                std::int64_t count, Pieces& pieces) {
  const bool gives_indices = kind == Kind::ArgSort;
  std::vector<Range> runs;
  Pieces sorted_values;
  Pieces sorted_indices;
  for (std::int64_t first = 0; first < length; first += count) {
    const Range run = runs.emplace_back(Range{first, std::min(first + count, length)});
    const Array part = chunk_by_itself(elements, 0, {start + run.start, start + run.end});
    const Array order = argsort(part, 0);
    sorted_values.add(take(part, order, 0));
    if (gives_indices) sorted_indices.add(order + first);
  }
  const std::shared_ptr<const Source> values = std::move(sorted_values).joined();
  const auto indices = gives_indices ? std::move(sorted_indices).joined() : nullptr;
  while (!runs.empty()) {
    Blocks blocks(runs, count);
    const Array keys = blocks.read(values, elements.dtype());
    const Array items = gives_indices ? blocks.read(indices, Dtype::UInt32) : keys;
    const Array order = argsort(keys, 0);
    const std::int64_t taken = std::move(blocks).take(order.to_vector<std::uint32_t>());
    pieces.add(take(items, make_slice(order, Range{0, taken}.window_in(order.shape(), 0)), 0));
  }
}

}  // namespace ferrule::detail
