// How a cut across one axis of a node's result goes on through its inputs.
#pragma once

#include <optional>

#include "plan/tape.h"

namespace ferrule::detail {

/// Any fraction of the result along `axis` is the node's op on that fraction of each input.
struct Cut {
  static constexpr int none = -1;

  /// None if the node sums the cut away, and the fractions give parts of its whole result.
  int axis = none;
  /// For each input; none if all of it is read.
  Axes input_axes;
  /// Fractions are multiples of one over this.
  std::int64_t units = 0;
};

std::optional<Cut> cut_along(const Tape& tape, EntryId id, int axis);
/// The cut that goes through this axis of one input.
std::optional<Cut> cut_through(const Tape& tape, EntryId id, std::size_t input, int axis);

/// The node's op on those fractions of its inputs. `length` is the fraction's along `cut.axis`.
Array apply_to_fraction(const Tape& tape, EntryId id, const Cut& cut, std::int64_t length,
                        std::span<const Array> inputs);

}  // namespace ferrule::detail
