#include "kernels/cpu/quantized/runs.h"

#include <numeric>
#include <tuple>

#include "kernels/cpu/support.h"

namespace ferrule::detail::cpu {

RowOrder::RowOrder(const QuantizedMatmulShape& shape, const std::uint32_t* lefts,
                   const std::uint32_t* rights)
    : shape_(shape), lefts_(lefts), rights_(rights) {
  if (rights == nullptr || std::is_sorted(rights, rights + shape.pairs)) return;
  pairs_.resize(shape.pairs);
  std::iota(pairs_.begin(), pairs_.end(), 0);
  std::sort(pairs_.begin(), pairs_.end(), [&](std::int64_t a, std::int64_t b) {
    return std::tie(rights[a], a) < std::tie(rights[b], b);
  });
}

SmallVector<Run, 16> RowOrder::runs(std::int64_t most_rows) const {
  SmallVector<Run, 16> runs;
  for (std::int64_t begin = 0, end = 0; begin < shape_.pairs; begin = end) {
    const std::int64_t own = matrix(pair(begin));
    while (end < shape_.pairs && matrix(pair(end)) == own) ++end;
    const std::int64_t piece = equal_piece((end - begin) * shape_.m, most_rows);
    for (std::int64_t first = begin * shape_.m; first < end * shape_.m; first += piece) {
      Run run{own, first, std::min(piece, end * shape_.m - first), true, true};
      // Only where a pair starts can there be a gap.
      for (std::int64_t at = round_up(first + 1, shape_.m); at < first + run.count;
           at += shape_.m) {
        run.has_dense_x &= x_row(at) == x_row(at - 1) + 1;
        run.has_dense_out &= out_row(at) == out_row(at - 1) + 1;
      }
      runs.push_back(run);
    }
  }
  return runs;
}

}  // namespace ferrule::detail::cpu
