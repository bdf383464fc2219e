// Machine code for a loop over a formula, on x86-64. See Note [Assembled strips].
#pragma once

#include <array>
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

inline constexpr int most_ports = 64;
inline constexpr int most_prefetched = 6;

/// How a tile comes to a loop. The masks have a bit for each port.
struct LoopForm {
  bool operator==(const LoopForm&) const = default;
  /// The inputs of which one vector serves a whole turn.
  [[nodiscard]] std::uint64_t shared() const { return uniform | (is_banded ? 0 : spread); }

  std::uint64_t uniform = 0;
  std::uint64_t spread = 0;        ///< These inputs have one word for each row.
  std::uint64_t non_temporal = 0;  ///< The rows of these outputs are whole cache lines.
  /// The size of an element of each array that the loop only asks the cache for, and then zeros.
  std::array<std::uint8_t, most_prefetched> prefetched_sizes{};
  /// A turn takes one vector from each row of a *band*, and not several from one row.
  bool is_banded = false;
};

struct LoopSpec {
  std::vector<Term> formula;
  std::span<const Port> ports;
  LoopForm form;
  int prefetched_sixteenths;  ///< Of as many elements as it computes.
  int lanes;
  bool is_wide;  ///< With AVX-512, in which 8 lanes are doubles. Otherwise AVX2.
};

struct LoopFrame {
  /// Of the ports, and then of the prefetched arrays.
  std::array<const std::byte*, most_ports + most_prefetched> addresses;
  std::array<std::int64_t, most_ports> row_bytes;
};

/// It takes the beginning and the end of one or more whole turns. A banded one takes the numbers of
/// rows and of columns instead, which without AVX-512's masks must be whole bands and vectors.
using AssembledLoop = void (*)(const LoopFrame* frame, std::int64_t first, std::int64_t second);

/// The code of an AssembledLoop, which runs at any address.
std::vector<std::uint8_t> assemble(const LoopSpec& spec);

}  // namespace ferrule::detail::cpu
