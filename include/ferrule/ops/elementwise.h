// Element-wise ops. Operands broadcast against each other and meet in their promoted dtype.
#pragma once

#include <optional>
#include <utility>

#include "ferrule/ops/arguments.h"

namespace ferrule {

/// Floats go to integers by truncation, saturating, with NaN as 0. Complex numbers go to real ones
/// by their real part.
Array astype(const Array& a, Dtype dtype, StreamOrDevice where = {});
/// The value of `a`, as a constant for differentiation.
Array stop_gradient(const Array& a, StreamOrDevice where = {});
/// The values of `inputs`, computed after the dependencies. It costs a copy unless that is fused.
std::vector<Array> depends(const std::vector<Array>& inputs,
                           const std::vector<Array>& dependencies);

// Arithmetic. Integers wrap.
Array abs(const Array& a, StreamOrDevice where = {});
Array negative(const Array& a, StreamOrDevice where = {});
Array positive(const Array& a, StreamOrDevice where = {});
Array sign(const Array& a, StreamOrDevice where = {});
Array square(const Array& a, StreamOrDevice where = {});
Array add(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where = {});
Array subtract(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where = {});
Array multiply(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where = {});
/// Rounds the quotient down. An integer divided by 0 gives 0.
Array floor_divide(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where = {});
/// Has the divisor's sign.
Array remainder(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where = {});
std::pair<Array, Array> divmod(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where = {});
Array power(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where = {});

// Rounding keeps the dtype.
Array floor(const Array& a, StreamOrDevice where = {});
Array ceil(const Array& a, StreamOrDevice where = {});
Array trunc(const Array& a, StreamOrDevice where = {});
/// To a multiple of 10^-decimals, ties to even.
Array round(const Array& a, int decimals = 0, StreamOrDevice where = {});

// These give float32 for bool and integers.
Array divide(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where = {});
Array reciprocal(const Array& a, StreamOrDevice where = {});
Array sqrt(const Array& a, StreamOrDevice where = {});
Array rsqrt(const Array& a, StreamOrDevice where = {});
Array exp(const Array& a, StreamOrDevice where = {});
Array expm1(const Array& a, StreamOrDevice where = {});
Array log(const Array& a, StreamOrDevice where = {});
Array log1p(const Array& a, StreamOrDevice where = {});
Array sin(const Array& a, StreamOrDevice where = {});
Array cos(const Array& a, StreamOrDevice where = {});
Array tanh(const Array& a, StreamOrDevice where = {});
Array erf(const Array& a, StreamOrDevice where = {});
Array log2(const Array& a, StreamOrDevice where = {});
Array log10(const Array& a, StreamOrDevice where = {});
Array tan(const Array& a, StreamOrDevice where = {});
Array arcsin(const Array& a, StreamOrDevice where = {});
Array arccos(const Array& a, StreamOrDevice where = {});
Array arctan(const Array& a, StreamOrDevice where = {});
Array sinh(const Array& a, StreamOrDevice where = {});
Array cosh(const Array& a, StreamOrDevice where = {});
Array arcsinh(const Array& a, StreamOrDevice where = {});
Array arccosh(const Array& a, StreamOrDevice where = {});
Array arctanh(const Array& a, StreamOrDevice where = {});
Array erfinv(const Array& a, StreamOrDevice where = {});
/// The angle of the point (x, y), from -pi to pi.
Array arctan2(ArrayOrScalar y, ArrayOrScalar x, StreamOrDevice where = {});
Array sigmoid(const Array& a, StreamOrDevice where = {});
/// The logarithm of the gamma function's magnitude, and its derivative. Not for complex64.
Array lgamma(const Array& a, StreamOrDevice where = {});
Array digamma(const Array& a, StreamOrDevice where = {});
Array degrees(const Array& a, StreamOrDevice where = {});
Array radians(const Array& a, StreamOrDevice where = {});
/// log(exp(a) + exp(b)), without overflow.
Array logaddexp(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where = {});

// Complex numbers. A real array is its own real part and conjugate. They are ordered by their real
// and then their imaginary parts.
Array real(const Array& a, StreamOrDevice where = {});
Array imag(const Array& a, StreamOrDevice where = {});
Array conjugate(const Array& a, StreamOrDevice where = {});

// Choosing between values. NaN wins a maximum or minimum.
Array maximum(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where = {});
Array minimum(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where = {});
/// At least one bound must be given.
Array clip(const Array& a, std::optional<ArrayOrScalar> low, std::optional<ArrayOrScalar> high,
           StreamOrDevice where = {});
Array where(ArrayOrScalar condition, ArrayOrScalar if_true, ArrayOrScalar if_false,
            StreamOrDevice stream = {});
/// Infinities become the dtype's largest and lowest values, unless others are given.
Array nan_to_num(const Array& a, double nan = 0, std::optional<double> positive_infinity = {},
                 std::optional<double> negative_infinity = {}, StreamOrDevice where = {});

// Comparisons and tests give bool.
Array equal(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where = {});
Array not_equal(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where = {});
Array less(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where = {});
Array less_equal(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where = {});
Array greater(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where = {});
Array greater_equal(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where = {});
Array isnan(const Array& a, StreamOrDevice where = {});
Array isinf(const Array& a, StreamOrDevice where = {});
Array isposinf(const Array& a, StreamOrDevice where = {});
Array isneginf(const Array& a, StreamOrDevice where = {});
Array isfinite(const Array& a, StreamOrDevice where = {});
/// |a - b| <= atol + rtol * |b|. An infinity is close only to itself.
Array isclose(ArrayOrScalar a, ArrayOrScalar b, double rtol = 1e-5, double atol = 1e-8,
              bool equal_nan = false, StreamOrDevice where = {});
/// Whether `isclose` holds everywhere.
Array allclose(ArrayOrScalar a, ArrayOrScalar b, double rtol = 1e-5, double atol = 1e-8,
               bool equal_nan = false, StreamOrDevice where = {});
/// Whether the shapes and all elements are equal. The dtypes may differ.
Array array_equal(ArrayOrScalar a, ArrayOrScalar b, bool equal_nan = false,
                  StreamOrDevice where = {});

// Any value but zero is true.
Array logical_not(const Array& a, StreamOrDevice where = {});
Array logical_and(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where = {});
Array logical_or(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where = {});
Array logical_xor(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where = {});

// For bool and integers. A count that is negative or not below the width shifts every bit out.
Array bitwise_invert(const Array& a, StreamOrDevice where = {});
Array bitwise_and(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where = {});
Array bitwise_or(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where = {});
Array bitwise_xor(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where = {});
Array left_shift(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where = {});
Array right_shift(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where = {});

}  // namespace ferrule
