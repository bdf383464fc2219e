// Making Map nodes by the dtype rules in the table of element-wise ops.
#pragma once

#include <string_view>

#include "base/map_ops.h"
#include "ferrule/ops/arguments.h"

namespace ferrule::detail {

/// `name` is for messages, and is by default that of `op`.
Array apply_map(MapOp op, const Array& a, StreamOrDevice where, std::string_view name = {});
Array apply_map(MapOp op, const ArrayOrScalar& a, const ArrayOrScalar& b, StreamOrDevice where,
                std::string_view name = {});

/// For a Map that broadcasts it. See Note [Size reads].
const Shape& operand_shape(const ArrayOrScalar& operand);

/// What to subtract from logits whose maximum is `largest`. It is finite, so that an infinite
/// maximum gives its limit and no NaN. On the default device.
Array finite_shift(const Array& largest);

/// From two float32 arrays.
Array complex_from_parts(const Array& real, const Array& imaginary, StreamOrDevice where);

[[noreturn]] void refuse_dtype(std::string_view op, Dtype dtype);

}  // namespace ferrule::detail
