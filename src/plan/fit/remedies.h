// Choosing what one round of the search does. See Note [Fitting].
#pragma once

#include "plan/fit/round.h"

namespace ferrule::detail {

enum class Remedy : std::uint8_t {
  None,
  Partial,   ///< Another round may do more.
  Complete,  ///< It is expected to be enough.
};

/// What to try first where rematerialization is not enough.
enum class Tactic : std::uint8_t {
  /// Regions that leave it all that it could save. An exit is dear to compute again.
  Tidy,
  Chunk,  ///< The regions that save the most, whatever they cost.
};

/// Chunks regions while that is the cheaper way to save memory, or else rematerializes.
Remedy apply_remedies(Round& round, Tactic tactic);

}  // namespace ferrule::detail
