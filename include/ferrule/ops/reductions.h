// Reductions. With `keepdims` the reduced axes stay, with size 1. 16-bit floats are reduced in
// float32 and rounded once.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "ferrule/ops/arguments.h"

namespace ferrule {

// Bool and integers of 8 and 16 bits widen to 32 bits.
Array sum(const Array& a, const AxisChoice& axes = {}, bool keepdims = false,
          StreamOrDevice where = {});
Array prod(const Array& a, const AxisChoice& axes = {}, bool keepdims = false,
           StreamOrDevice where = {});

// NaN wins. The axes must not be empty.
Array max(const Array& a, const AxisChoice& axes = {}, bool keepdims = false,
          StreamOrDevice where = {});
Array min(const Array& a, const AxisChoice& axes = {}, bool keepdims = false,
          StreamOrDevice where = {});
std::pair<Array, Array> minmax(const Array& a, const AxisChoice& axes = {}, bool keepdims = false,
                               StreamOrDevice where = {});

// The first place of the extreme value or of a NaN, as uint32. With no axis, in the flat array.
Array argmax(const Array& a, std::optional<int> axis = {}, bool keepdims = false,
             StreamOrDevice where = {});
Array argmin(const Array& a, std::optional<int> axis = {}, bool keepdims = false,
             StreamOrDevice where = {});

// Any value but zero is true.
Array all(const Array& a, const AxisChoice& axes = {}, bool keepdims = false,
          StreamOrDevice where = {});
Array any(const Array& a, const AxisChoice& axes = {}, bool keepdims = false,
          StreamOrDevice where = {});

/// int32.
Array count_nonzero(const Array& a, const AxisChoice& axes = {}, bool keepdims = false,
                    StreamOrDevice where = {});

// These give float32 for bool and integers.
Array mean(const Array& a, const AxisChoice& axes = {}, bool keepdims = false,
           StreamOrDevice where = {});
/// The sum of squared deviations over (count - ddof).
Array var(const Array& a, const AxisChoice& axes = {}, bool keepdims = false, std::int64_t ddof = 0,
          StreamOrDevice where = {});
Array std(const Array& a, const AxisChoice& axes = {}, bool keepdims = false, std::int64_t ddof = 0,
          StreamOrDevice where = {});
Array logsumexp(const Array& a, const AxisChoice& axes = {}, bool keepdims = false,
                StreamOrDevice where = {});
Array softmax(const Array& a, const AxisChoice& axes = {}, StreamOrDevice where = {});

}  // namespace ferrule
