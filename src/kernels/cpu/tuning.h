// Tuning by processor: the one table of what differs between makes of core.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace ferrule::detail::cpu {

/// The order of reads in which a core gets the most from memory, for GEMV and for transposing.
enum class ReadOrder : std::uint8_t {
  OneRun,   ///< Prefetched well ahead.
  FewRuns,  ///< Long ones, side by side.
  /// Intel's cores follow a run in each of 32 pages by themselves. Prefetching far ahead slows
  /// them, as each request holds one of the first cache's few places for misses.
  ManyRuns,
};

struct Tuning {
  std::string_view name;
  ReadOrder read_order;
  /// With more operands, an element-wise loop runs faster if the hardware alone prefetches them.
  int most_prefetched_operands;
  /// What it takes to pack an element for a GEMM, in multiply-adds.
  int packing_cost;
  /// Where rows are a multiple of 1 KiB apart. On Zen 3 that is 1.05 to 1.5 times as fast as bands.
  bool transposes_in_blocks;
  /// Whether prefetched bands beat small tiles for an array that stays in the last cache.
  bool transposes_cached_in_bands;
};

/// Each x86 row was measured on the core that it names, and serves that maker's others with the
/// same vectors. Intel's AVX2 row joins Ice Lake's reads and Zen 3's packing.
inline constexpr std::array tunings{
    Tuning{"Zen 3 (AVX2)", ReadOrder::FewRuns, 2, 12, true, false},
    Tuning{"Zen 4 (AVX-512)", ReadOrder::OneRun, 64, 36, false, true},
    Tuning{"Intel (AVX2)", ReadOrder::ManyRuns, 2, 12, true, false},
    Tuning{"Ice Lake (AVX-512)", ReadOrder::ManyRuns, 2, 36, true, false},
    // Untuned: these are Zen 3's values, and nothing has been measured on ARM.
    Tuning{"ARM", ReadOrder::FewRuns, 2, 12, true, false},
};

/// The row for this processor and the SIMD target in use.
const Tuning& tuning();
/// For tests: kernels use this row from now on, or the processor's own if it is null.
void select_tuning(const Tuning* row);

}  // namespace ferrule::detail::cpu
