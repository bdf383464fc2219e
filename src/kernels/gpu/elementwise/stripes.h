// Launches that write narrow windows of one large array, as a concatenation of columns does.
//
// A GPU that evicts a sector of which only a part was written must first read the rest. So the
// launches are cut into *stripes* of rows, and take turns: all finish one while it is in the cache.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/gpu/elementwise/program_traits.h"
#include "kernels/launches/fused.h"

namespace ferrule::detail {

class Stripes {
 public:
  /// There are none unless the launches are of that kind.
  Stripes(const ProgramTraits& traits, std::span<const FusedLaunch> whole);

  [[nodiscard]] std::span<const FusedLaunch> launches() const { return launches_; }

 private:
  void add(const ProgramTraits& traits, const FusedLaunch& whole, std::int64_t first_row,
           std::int64_t rows);

  std::vector<std::vector<FusedOperand>> operands_;
  std::vector<FusedLaunch> launches_;
};

}  // namespace ferrule::detail
