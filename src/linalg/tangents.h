// The derivatives of the factorizations.
#pragma once

#include <functional>

#include "ferrule/function.h"

namespace ferrule::detail {

/// The tangents of the factors of `a`, for a tangent of `a`.
using FactorTangents = std::function<Arrays(const Array& a, const Array& tangent)>;

/// The factors, with `tangents` as their rule forwards and its transpose in reverse.
Arrays with_tangents(const Array& a, Arrays factors, const FactorTangents& tangents);

/// The same for eigenvalues or singular values, and then any vectors: as columns, but as rows for
/// the third factor. `is_used` has a bool for each vector. See Note [Equal values].
using SpectralTangents =
    std::function<Arrays(const Array& a, const Array& tangent, const Array& is_used)>;
Arrays with_spectral_tangents(const Array& a, Arrays factors, const SpectralTangents& tangents);

// Note [Equal values]
// Where two values are equal within rounding, their vectors have no derivative. A function that
// does not depend on the choice of them has one, but it is a limit of 0 / 0 that the cotangents do
// not determine. So the tangents of such vectors are NaN, except in a gradient that uses neither.

/// Of the lower factor.
Arrays cholesky_tangents(const Array& a, const Array& tangent);
/// Of the packed factors.
Arrays lu_tangents(const Array& packed, const Array& rows, const Array& tangent);
Arrays qr_tangents(const Array& a, const Array& tangent);
Arrays pinv_tangents(const Array& a, const Array& tangent);
/// Of the values and the bases, as `svd` gives them.
Arrays svd_tangents(const Array& values, const Array& u, const Array& vt, const Array& tangent,
                    const Array& is_used);
/// Of the values and the vectors. `dual` is the inverse of `vectors`.
Arrays eigen_tangents(const Array& values, const Array& vectors, const Array& dual,
                      const Array& tangent, const Array& is_used);

Array adjoint(const Array& a);

}  // namespace ferrule::detail
