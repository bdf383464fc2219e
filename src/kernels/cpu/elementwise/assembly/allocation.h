// Giving a formula the processor's registers. See Note [Assembled strips].
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/cpu/elementwise/assembly/formula.h"

namespace ferrule::detail::cpu {

/// A term for one vector, with registers in place of terms. A result may have an argument's.
struct PlacedTerm {
  Operation operation;
  int result = -1;
  std::array<int, 3> args{-1, -1, -1};
  std::uint32_t immediate = 0;
  int vector = 0;  ///< Which of those that a turn of the loop takes.
};

struct Allocation {
  std::vector<PlacedTerm> terms;
  int spill_slots = 0;
};

/// Each term is done for so many vectors before the next is for any, as the processor does not look
/// far enough ahead to overlap long formulas by itself. What depends only on constants and on the
/// `uniform` ports is done once for them all. The registers are numbered from 0.
Allocation allocate_registers(std::span<const Term> formula, std::uint64_t uniform, int vectors,
                              int registers);

}  // namespace ferrule::detail::cpu
