// Arrays that are larger than the limit, with spilling on.
//
// Note [Pieces]
// Such an array is computed a range of its first axis at a time, each by an eval of its own. The
// pieces are spilled like any array. Its storage has them as its source, so later work reads it in
// chunks, as it does an array in a file.
#pragma once

#include "plan/plan.h"

namespace ferrule::detail {

/// Unwinds an eval, with nothing run. Its caller then calls `compute_in_pieces`, and tries again.
struct NeedsPieces {
  Array array;
};

/// Throws NeedsPieces, if the plan stores any value that is too large for that memory.
void ask_for_pieces(const Tape& tape, const Plan& plan, DeviceId memory);
void compute_in_pieces(const Array& a);

/// Collects the elements of an array, in order.
class Pieces {
 public:
  /// Evaluates it.
  void add(const Array& piece);
  [[nodiscard]] std::shared_ptr<const Source> joined() &&;

 private:
  std::vector<Run> runs_;
  std::size_t size_bytes_ = 0;
};

/// Adds the values of a vector in the order of a stable sort, or for an ArgSort their indices. It
/// is an external merge sort, which has `count` elements in memory at a time.
void add_sorted(const Array& elements, std::int64_t start, std::int64_t length, Kind kind,
                std::int64_t count, Pieces& pieces);

}  // namespace ferrule::detail
