// The derivative of each kind of node, forward and in reverse. The rules run on the op's device.
#pragma once

#include <optional>

#include "ops/remaking.h"

namespace ferrule::detail {

/// None stands for zeros.
using Tangent = std::optional<Array>;
using Tangents = SmallVector<Tangent, 4>;

/// An op where it is differentiated.
struct Site {
  const Op& op;
  std::span<const Array> inputs;
  const Array& output;
};

/// At least one input has a tangent.
Tangent jvp_rule(const Site& site, const Tangents& tangents);
/// For the inputs that are wanted, in their shapes and dtypes.
using Wanted = SmallVector<bool, 8>;
Tangents vjp_rule(const Site& site, const Wanted& wanted, const Array& cotangent);

// The rules of some kinds have files of their own.
/// For a Scan that is no sum.
Array jvp_scan(const Site& site, const Array& tangent);
Tangents vjp_scan(const Site& site, const Wanted& wanted, const Array& cotangent);

Tangent jvp_indexed(const Site& site, const Tangents& tangents);
Tangents vjp_indexed(const Site& site, const Wanted& wanted, const Array& cotangent);
Tangent jvp_composite(const Site& site, const Tangents& tangents);
Tangents vjp_composite(const Site& site, const Wanted& wanted, const Array& cotangent);

/// For a rule that has only its forward form, which is linear and so can be transposed.
Tangents vjp_by_transposing(const Site& site, const Wanted& wanted, const Array& cotangent);
/// Through any function that gives the output from the inputs.
Tangents vjp_through(const Function& function, std::span<const Array> inputs, const Wanted& wanted,
                     const Array& cotangent);

/// The op on the tangents, for one that is linear in its first `count` inputs together.
Array jvp_linear(const Site& site, const Tangents& tangents, std::size_t count);
void add_to(Tangent& total, const Array& term);

}  // namespace ferrule::detail
