// The launch of a linear recurrence, or of its gradient. See Note [Recurrences].
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "base/recurrence_shape.h"
#include "kernels/launches/operand.h"

namespace ferrule::detail {

/// For float32, float16 and bfloat16, computed in float32. An axis of size 1 has the stride 0, and
/// otherwise the last has 1.
struct RecurrenceLaunch {
  struct Gradient {
    Operand of_outputs;
    Operand of_state;
    Location out;
  };

  RecurrenceShape shape;
  std::array<Operand, RecurrenceOperand::most> operands = {};
  // It has one or both of these two, or else the third.
  std::optional<Location> outputs = {};
  std::optional<Location> state = {};
  std::optional<Gradient> gradient = {};

  /// Of one pass over the positions.
  [[nodiscard]] Work work() const {
    const std::uint64_t states = shape.batch * shape.rows() * shape.key_size;
    const std::uint64_t moved =
        2 * shape.batch * shape.length * (shape.rows() + shape.key_heads * shape.key_size);
    return {2 * states * sizeof(float) + moved * size_of(shape.dtype),
            states * shape.length * (shape.rule == RecurrenceRule::Additive ? 5 : 7)};
  }
};

}  // namespace ferrule::detail
