// The nodes of a linear recurrence. See Note [Recurrences].
#pragma once

#include <span>
#include <utility>

#include "base/recurrence_shape.h"
#include "ferrule/function.h"
#include "graph/composite.h"

namespace ferrule::detail {

RecurrenceShape recurrence_shape(std::span<const Array> inputs,
                                 const RecurrenceParameters& parameters);
/// Whether a node could have these inputs.
bool suits_recurrence(std::span<const Array> inputs, const RecurrenceParameters& parameters);

/// The outputs and the last state, on the default device.
std::pair<Array, Array> recurrence(std::span<const Array> operands, RecurrenceRule rule,
                                   RecurrenceGate gate);

/// The gradient of each operand of a State or an Outputs node, given the cotangent of that node.
Arrays recurrence_gradients(std::span<const Array> inputs, const RecurrenceParameters& parameters,
                            const Array& cotangent);

/// The decomposition of every part: a scan over the positions.
Array scan_positions(std::span<const Array> inputs, const CompositeParameters& parameters,
                     DeviceId device);

}  // namespace ferrule::detail
