// Giving a formula the processor's registers. See Note [Assembled strips].
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/cpu/elementwise/assembly/formula.h"

namespace ferrule::detail::cpu {

struct Allocation {
  std::vector<Term> terms;
  int spill_slots = 0;
};

/// Each term is done for so many vectors before the next is for any, as the processor does not look
/// far enough ahead to overlap long formulas by itself. What depends only on constants and on the
/// `uniform` ports is done once for them all. The registers are numbered from 0.
Allocation allocate_registers(std::span<const Term> formula, std::uint64_t uniform, int vectors,
                              int registers);

}  // namespace ferrule::detail::cpu
