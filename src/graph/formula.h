// One node in the place of the several that a formula of other ops would make.
//
// Note [Formulas]
// A Formula is *expanded* into those ops as the first step of planning, so it fuses as they do and
// no other pass meets it. An eval that has an executable never expands it, which is the gain. No
// transform meets one either: while anything is traced, the ops are made at the call.
#pragma once

#include <span>
#include <string_view>

#include "graph/op.h"

namespace ferrule::detail {

struct Formula {
  std::string_view name;
  /// It must depend on its arguments alone, and neither throw for them nor evaluate anything.
  Array (*expand)(std::span<const Array> inputs, const FormulaAttributes& attributes,
                  DeviceId device);
};

/// `dtype` and `shape` are those of the expansion, which must be dense.
Array make_formula(FormulaAttributes attributes, std::span<const Array> inputs, Dtype dtype,
                   const Shape& shape, DeviceId device);
/// The same, with the dtype and shape that an expansion had for such inputs. So the first call with
/// them is expanded, and may throw.
Array infer_formula(const Formula& formula, double number, std::span<const Array> inputs,
                    DeviceId device);

}  // namespace ferrule::detail
