#include "linalg/tangents.h"

#include <algorithm>
#include <cmath>

#include "ferrule/linalg.h"
#include "ferrule/ops.h"
#include "ferrule/transforms.h"
#include "graph/trace.h"
#include "ops/checks.h"
#include "ops/indexing/windows.h"

namespace ferrule::detail {
namespace {

using linalg::solve_triangular;
using linalg::Triangle;

Array rows_of(const Array& a, std::int64_t first, std::int64_t end) {
  return slice_axis(a, a.ndim() - 2, {first, end});
}

Array columns_of(const Array& a, std::int64_t first, std::int64_t end) {
  return slice_axis(a, a.ndim() - 1, {first, end});
}

/// Cut or filled with zeros to size by size.
Array squared_off(const Array& a, std::int64_t size) {
  const Array corner = columns_of(rows_of(a, 0, size), 0, size);
  std::vector<PadWidth> widths(a.ndim());
  for (const int axis : {a.ndim() - 2, a.ndim() - 1})
    widths[axis].second = size - corner.shape(axis);
  return pad(corner, widths);
}

Array times_inverse_of_upper(const Array& x, const Array& upper) {
  return matrix_transpose(solve_triangular(matrix_transpose(upper), matrix_transpose(x)));
}

/// `gaps` between `values`, made fit to divide by. One that is within rounding of 0 gives NaN where
/// that matters, and otherwise 0.
Array as_divisors(const Array& gaps, const Array& values, const Array& matters) {
  const Array largest = expand_dims(max(abs(values), -1, true), -1);
  const Array is_tie = abs(gaps) <= largest * (32 * limits_of(values.dtype()).epsilon);
  return where(is_tie, where(matters, NAN, INFINITY), gaps);
}

/// Whether either of two different vectors is used.
Array used_pairs(const Array& is_used) {
  return (expand_dims(is_used, -1) || expand_dims(is_used, -2)) &&
         !identity(is_used.shape(-1), Dtype::Bool);
}

/// values[j] - values[i] in row i and column j.
Array gaps_between(const Array& values, const Array& is_used) {
  return as_divisors(expand_dims(values, -2) - expand_dims(values, -1), values,
                     used_pairs(is_used));
}

/// For the cotangent of vectors that lie along `axis`. Zeros tell that a vector is unused only if
/// it was left out by indexing: in V log(S) V' a cotangent is 0 at S = 1, and the vector still
/// counts.
Array used_vectors(const Array& cotangent, int axis) {
  const Node* node = cotangent.node();
  while (is_view(node->kind) && !node->inputs.empty()) node = node->inputs.front().node();
  const bool is_indexed = node->kind == Kind::Constant || node->kind == Kind::SliceUpdate ||
                          node->kind == Kind::Scatter;
  return any(cotangent, axis) || !is_indexed;
}

}  // namespace

Array adjoint(const Array& a) { return conjugate(matrix_transpose(a)); }

Arrays with_spectral_tangents(const Array& a, Arrays factors, const SpectralTangents& tangents) {
  if (a.size() == 0) return factors;
  const std::int64_t count = std::max(a.shape(-2), a.shape(-1));
  const auto forward = [=](const Arrays& in, const Arrays& t) {
    return tangents(in[0], t[0], ones({count}, Dtype::Bool));
  };
  const auto backward = [=](const Arrays& in, const Arrays& cotangents, const Arrays& /*results*/) {
    Array is_used = zeros({count}, Dtype::Bool);
    for (std::size_t i = 1; i < cotangents.size(); ++i) {
      const Array own = used_vectors(cotangents[i], i == 1 ? -2 : -1);
      std::vector<PadWidth> widths(own.ndim());
      widths.back().second = count - own.shape(-1);
      is_used = is_used || pad(own, widths);
    }
    const auto linear = [&](const Arrays& t) { return tangents(in[0], t[0], is_used); };
    return vjp(linear, {zeros_like(in[0])}, cotangents).second;
  };
  return with_rules({a}, std::move(factors), {backward, forward});
}

Arrays with_tangents(const Array& a, Arrays factors, const FactorTangents& tangents) {
  if (a.size() == 0) return factors;
  const auto forward = [=](const Arrays& in, const Arrays& t) { return tangents(in[0], t[0]); };
  const auto backward = [=](const Arrays& in, const Arrays& cotangents, const Arrays& /*results*/) {
    return vjp([&](const Arrays& t) { return forward(in, t); }, {zeros_like(in[0])}, cotangents)
        .second;
  };
  return with_rules({a}, std::move(factors), {backward, forward});
}

/// With A = L L', dL = L half(inv(L) dA inv(L')), where `half` keeps the lower triangle and half
/// the diagonal.
Arrays cholesky_tangents(const Array& a, const Array& tangent) {
  const Array factor = linalg::cholesky(a);
  const Array left = solve_triangular(factor, tril(tangent) + matrix_transpose(tril(tangent, -1)));
  const Array both = solve_triangular(factor, matrix_transpose(left));
  return {matmul(factor, (tril(both) + tril(both, -1)) * 0.5)};
}

/// inv(L) P dA inv(U) is inv(L) dL below its diagonal, and dU inv(U) from there up.
Arrays lu_tangents(const Array& packed, const Array& rows, const Array& tangent) {
  const std::int64_t height = packed.shape(-2);
  const std::int64_t width = packed.shape(-1);
  const Array lower = squared_off(tril(packed, -1), height) + identity(height, packed.dtype());
  const Array upper =
      squared_off(triu(packed), width) + diag(astype(arange(width) >= height, packed.dtype()));
  const Array permuted = take_along_axis(tangent, expand_dims(argsort(rows, -1), -1), -2);
  const Array both = times_inverse_of_upper(solve_triangular(lower, permuted), upper);
  return {matmul(lower, tril(both, -1)) + matmul(triu(both), upper)};
}

/// Q' dQ is antisymmetric and dR inv(R) is upper triangular, which tells them apart in their sum.
Arrays qr_tangents(const Array& a, const Array& tangent) {
  const auto [q, r] = linalg::qr(a);
  const std::int64_t least = q.shape(-1);
  const Array scaled =
      times_inverse_of_upper(columns_of(tangent, 0, least), columns_of(r, 0, least));
  const Array both = matmul(matrix_transpose(q), scaled);
  const Array below = tril(both, -1);
  const Array dq = matmul(q, below - matrix_transpose(below) - both) + scaled;
  return {dq, triu(matmul(matrix_transpose(q), tangent) + matmul(matrix_transpose(dq), a))};
}

/// Golub and Pereyra (1973), for a rank that does not change.
Arrays pinv_tangents(const Array& a, const Array& tangent) {
  const Array p = linalg::pinv(a);
  const Array left = matmul(matmul(p, adjoint(p)), adjoint(tangent));
  const Array right = matmul(adjoint(tangent), matmul(adjoint(p), p));
  return {left - matmul(matmul(left, a), p) + right - matmul(p, matmul(a, right)) -
          matmul(matmul(p, tangent), p)};
}

/// U' dA V has a Hermitian part, which turns both bases alike, and a skew one, which turns them
/// apart.
Arrays svd_tangents(const Array& values, const Array& u, const Array& vt, const Array& tangent,
                    const Array& is_used) {
  const std::int64_t height = u.shape(-2);
  const std::int64_t least = values.shape(-1);
  if (height < vt.shape(-1)) {
    const Arrays turned = svd_tangents(values, adjoint(vt), adjoint(u), adjoint(tangent), is_used);
    return {turned[0], adjoint(turned[2]), adjoint(turned[1])};
  }
  const Array moved = matmul(tangent, adjoint(vt));
  const Array seen = matmul(adjoint(u), moved);
  const Array top = rows_of(seen, 0, least);
  const Array row = expand_dims(values, -2);
  const Array is_paired_used = columns_of(is_used, 0, least);
  const Array alike = (top + adjoint(top)) * 0.5 / gaps_between(values, is_paired_used);
  const Array apart =
      (top - adjoint(top)) * 0.5 /
      as_divisors(row + expand_dims(values, -1), values, used_pairs(is_paired_used));
  const Array dvalues = real(diagonal(top, 0, -2, -1));
  const Array dvt = matmul(adjoint(alike - apart), vt);
  if (u.shape(-1) < height) {  // What leaves a thin basis is what its vectors do not span.
    const Array leaving =
        (moved - matmul(u, seen)) / as_divisors(row, values, expand_dims(is_paired_used, -2));
    return {dvalues, matmul(u, alike + apart) + leaving, dvt};
  }
  // The vectors past the last value are those of further values of 0.
  const Array matters =
      expand_dims(columns_of(is_used, least, height), -1) || expand_dims(is_paired_used, -2);
  const Array leaving = rows_of(seen, least, height) / as_divisors(row, values, matters);
  const Array within = matmul(u, concatenate({alike + apart, leaving}, -2));
  const Array beyond = -matmul(columns_of(u, 0, least), adjoint(leaving));
  return {dvalues, concatenate({within, beyond}, -1), dvt};
}

Arrays eigen_tangents(const Array& values, const Array& vectors, const Array& dual,
                      const Array& tangent, const Array& is_used) {
  const Array seen = matmul(matmul(dual, tangent), vectors);
  const Array turning = matmul(vectors, seen / gaps_between(values, is_used));
  const Array lengthening = real(sum(conjugate(vectors) * turning, -2, true));
  return {astype(diagonal(seen, 0, -2, -1), values.dtype()), turning - vectors * lengthening};
}

}  // namespace ferrule::detail
