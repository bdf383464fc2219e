// Machine code for a loop over a formula, on x86-64. See Note [Assembled strips].
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/cpu/elementwise/assembly/formula.h"

namespace ferrule::detail::cpu {

#if defined(__x86_64__) && defined(__linux__)
inline constexpr bool has_assembler = true;
#else
inline constexpr bool has_assembler = false;
#endif

/// How many a turn of the loop takes.
inline constexpr int vectors_in_turn = 4;

struct LoopSpec {
  std::vector<Term> formula;
  std::span<const Port> ports;
  std::uint64_t uniform;       ///< A bit for each port.
  std::uint64_t non_temporal;  ///< These outputs are aligned to 64 bytes.
  /// The size of an element of each array that the loop only asks the cache for.
  std::vector<int> prefetched_sizes;
  int prefetched_sixteenths;  ///< Of as many elements as it computes.
  int lanes;                  ///< 8 for AVX2, or 16 for AVX-512.
};

/// It takes the addresses of the ports and then of the prefetched arrays, and a range of elements
/// that is one or more whole turns.
using AssembledLoop = void (*)(const std::byte* const* addresses, std::int64_t begin,
                               std::int64_t end);

/// The code of an AssembledLoop, which runs at any address.
std::vector<std::uint8_t> assemble(const LoopSpec& spec);

}  // namespace ferrule::detail::cpu
