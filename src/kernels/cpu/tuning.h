// The traits of the processor that kernels suit themselves to. None changes a result.
#pragma once

#include <cstdint>
#include <optional>

namespace ferrule::detail::cpu {

/// Of the SIMD target in use.
std::int64_t vector_bytes();

/// The order of reads in which a core gets the most from memory.
enum class ReadOrder : std::uint8_t {
  OneRun,   ///< Asked for well ahead. Zen 4.
  FewRuns,  ///< Long ones, side by side. Zen 3.
  /// Intel's cores follow a run in each of 32 pages by themselves. Asking far ahead slows them, as
  /// each request holds one of the first cache's few places for misses. Measured on Ice Lake.
  ManyRuns,
};

ReadOrder best_fetching();
/// For tests: kernels fetch this way from now on, or with none, as suits the processor.
void select_fetching(std::optional<ReadOrder> fetching);

}  // namespace ferrule::detail::cpu
