// The interpreter's steps that reduce rows, over one tile or many, and in one task or several.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cpu/elementwise/job.h"
#include "kernels/cpu/elementwise/registers.h"

namespace ferrule::detail::cpu {

/// How much of its rows a sweep has taken.
struct Progress {
  std::int64_t tiles = 0;
  std::int64_t terms = 0;
};

class Reducer {
 public:
  Reducer(const FusedJob& job, const TileCursor& cursor, Registers& registers)
      : job_(job), tiling_(job.tiling), cursor_(cursor), registers_(registers) {}

  /// These take the cursor's tile, after so many earlier ones.
  void reduce(const Step& step, std::int64_t earlier);
  void locate(const Step& step, std::int64_t earlier);
  /// Gives each Reduce of a sweep its value so far. The sweep may go on afterwards.
  void add_up(const Section& sweep, std::int64_t tiles);

  // See Note [Chunks].
  void find_centres(const Section& centres, std::int64_t terms);
  void absorb(const Section& absorbs, std::int64_t terms, bool is_first);
  void settle(const Step& step);

  /// Keeps the results of the only pass in the scratch space.
  void save_part(std::int64_t unit, std::int64_t part);
  /// Adds the other parts' totals to the first's, in one of so many slices of them.
  void merge_parts(std::int64_t unit, std::int64_t slice, std::int64_t slices);
  /// After that, gives the pass's steps their values.
  void restore_parts(std::int64_t unit);

 private:
  const std::byte* dense_tile(const Step& step);
  void reduce_tile(const Step& step, bool is_first);
  const std::byte* reduce_by_halves(const Step& step, const std::byte* in, std::byte* out);
  void merge(const Step& step, std::byte* total, const std::byte* addend, bool is_first) const;
  void finish(const Step& step, const std::byte* total);
  void restore_indices(const Step& step, std::int64_t unit);
  [[nodiscard]] std::byte* partial(const Step& step, std::int64_t unit, std::int64_t part) const;

  const FusedJob& job_;
  const Tiling& tiling_;
  const TileCursor& cursor_;
  Registers& registers_;
};

}  // namespace ferrule::detail::cpu
