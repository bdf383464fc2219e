// The derivatives of the factorizations.
#pragma once

#include <functional>

#include "ferrule/function.h"

namespace ferrule::detail {

/// The tangents of the factors of `a`, for a tangent of `a`.
using FactorTangents = std::function<Arrays(const Array& a, const Array& tangent)>;

/// The factors, with `tangents` as their rule forwards and its transpose in reverse.
Arrays with_tangents(const Array& a, Arrays factors, const FactorTangents& tangents);

// Where eigenvalues or singular values are equal, their vectors are taken not to turn into one
// another. That is right for any function that does not depend on the choice of those vectors.

/// Of the lower factor.
Arrays cholesky_tangents(const Array& a, const Array& tangent);
/// Of the packed factors.
Arrays lu_tangents(const Array& packed, const Array& rows, const Array& tangent);
Arrays qr_tangents(const Array& a, const Array& tangent);
Arrays pinv_tangents(const Array& a, const Array& tangent);
/// Of the values and the square bases, as `svd` gives them.
Arrays svd_tangents(const Array& values, const Array& u, const Array& vt, const Array& tangent);
/// Of the values and the vectors. `dual` is the inverse of `vectors`.
Arrays eigen_tangents(const Array& values, const Array& vectors, const Array& dual,
                      const Array& tangent);

Array adjoint(const Array& a);

}  // namespace ferrule::detail
