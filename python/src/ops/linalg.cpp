// The submodule `linalg`.
#include "ferrule/linalg.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include "bindings.h"
#include "ferrule/error.h"

namespace ferrule::python {
namespace {

using linalg::Triangle;

Triangle triangle_of(bool upper) { return upper ? Triangle::Upper : Triangle::Lower; }

Triangle triangle_of(const std::string& letter) {
  if (letter != "L" && letter != "U" && letter != "l" && letter != "u")
    throw InvalidArgument("eigh: UPLO is 'L' or 'U', not '" + letter + "'.");
  return triangle_of(letter == "U" || letter == "u");
}

linalg::NormOrder order_of(nb::handle order) {
  if (order.is_none()) return {};
  if (!nb::isinstance<nb::str>(order)) return static_cast<double>(nb::float_(order));
  const auto name = nb::cast<std::string>(order);
  if (name == "fro" || name == "f") return linalg::Frobenius{};
  if (name == "nuc") return linalg::Nuclear{};
  throw InvalidArgument("norm: the order is a number, 'fro' or 'nuc', not '" + name + "'.");
}

template <typename Result>
void def_plain(nb::module_& m, const char* name, Result (*op)(const Array&, StreamOrDevice),
               const char* doc) {
  m.def(
      name, [op](const Array& a, StreamArgument s) { return op(a, s); }, "a"_a, nb::kw_only(),
      stream_keyword(), doc);
}

template <typename Choice, typename Result, typename Keyword>
void def_with_triangle(nb::module_& m, const char* name,
                       Result (*op)(const Array&, Triangle, StreamOrDevice), const Keyword& keyword,
                       const char* doc) {
  m.def(
      name,
      [op](const Array& a, const Choice& choice, StreamArgument s) {
        return op(a, triangle_of(choice), s);
      },
      "a"_a, keyword, nb::kw_only(), stream_keyword(), doc);
}

nb::object singular(const Array& a, bool has_bases, bool is_square, StreamArgument s) {
  if (!has_bases) return nb::cast(linalg::svdvals(a, s));
  const linalg::Svd parts =
      linalg::svd(a, is_square ? linalg::Bases::Square : linalg::Bases::Thin, s);
  return nb::make_tuple(parts.u, parts.s, parts.vt);
}

void bind_factorizations(nb::module_& m) {
  const auto upper = "upper"_a = false;
  const auto letter = "UPLO"_a = "L";
  def_with_triangle<bool>(
      m, "cholesky", linalg::cholesky, upper,
      "L with L @ L.T = a, or with `upper` its transpose. The matrix is positive semi-definite.");
  def_with_triangle<bool>(m, "cholesky_inv", linalg::cholesky_inv, upper,
                          "The inverse of the matrix whose Cholesky factor is `a`.");
  def_with_triangle<bool>(m, "tri_inv", linalg::tri_inv, upper,
                          "The inverse of a triangular matrix.");
  def_with_triangle<std::string>(m, "eigh", linalg::eigh, letter,
                                 "A Hermitian matrix's rising eigenvalues, and its eigenvectors as "
                                 "columns. Only one triangle is read.");
  def_with_triangle<std::string>(m, "eigvalsh", linalg::eigvalsh, letter, "The values of `eigh`.");
  def_plain(m, "eig", linalg::eig,
            "The eigenvalues, and the eigenvectors as columns, in complex64.");
  def_plain(m, "eigvals", linalg::eigvals, "The values of `eig`.");
  def_plain(m, "qr", linalg::qr,
            "Q with orthonormal columns and an upper triangular R, with Q @ R = a.");
  def_plain(m, "lu_factor", linalg::lu_factor,
            "Both factors of `lu` in one matrix, and for each row in turn the one that it was "
            "swapped with.");
  m.def(
      "lu",
      [](const Array& a, StreamArgument s) {
        const linalg::Lu parts = linalg::lu(a, s);
        return std::tuple(parts.rows, parts.l, parts.u);
      },
      "a"_a, nb::kw_only(), stream_keyword(),
      "Row numbers p and triangular L and U, with L[p] @ U = a.");
  m.def("svd", &singular, "a"_a, "compute_uv"_a = true, nb::kw_only(), "full_matrices"_a = true,
        stream_keyword(),
        "U, the falling singular values, and Vt; without `compute_uv`, only the values. The bases "
        "are square, or without `full_matrices` have a vector for each value.");
}

}  // namespace

void bind_linalg(nb::module_& core) {
  nb::module_ m = core.def_submodule("linalg", "Linear algebra over the last two axes.");
  bind_factorizations(m);
  def_plain(m, "inv", linalg::inv,
            "The inverse. For a singular matrix, evaluating it raises RuntimeError.");
  def_plain(m, "pinv", linalg::pinv, "The Moore-Penrose inverse, of any matrix.");
  def_plain(m, "det", linalg::det, "The determinant.");
  def_plain(m, "slogdet", linalg::slogdet,
            "The determinant's sign, and the logarithm of its magnitude.");
  m.def(
      "solve",
      [](const Array& a, const Array& b, StreamArgument s) { return linalg::solve(a, b, s); },
      "a"_a, "b"_a, nb::kw_only(), stream_keyword(),
      "x with a @ x = b, where `b` is one vector, or matrices.");
  m.def(
      "solve_triangular",
      [](const Array& a, const Array& b, bool upper, StreamArgument s) {
        return linalg::solve_triangular(a, b, triangle_of(upper), s);
      },
      "a"_a, "b"_a, nb::kw_only(), "upper"_a = false, stream_keyword(),
      "As `solve`, for a triangular matrix.");
  m.def(
      "cross",
      [](const Array& a, const Array& b, int axis, StreamArgument s) {
        return linalg::cross(a, b, axis, s);
      },
      "a"_a, "b"_a, "axis"_a = -1, nb::kw_only(), stream_keyword(),
      "The cross product of vectors with 3 elements. Those with 2 get a third of 0.");
  m.def(
      "norm",
      [](const Array& a, nb::handle order, AxesArgument axes, bool keepdims, StreamArgument s) {
        return linalg::norm(a, order_of(order), axes, keepdims, s);
      },
      "a"_a, "ord"_a = nb::none(), "axis"_a = nb::none(), "keepdims"_a = false, nb::kw_only(),
      stream_keyword(),
      "The norm of vectors along one axis or of matrices along two, by NumPy's orders. With no "
      "order, the root of the sum of squares.");
  core.attr("matrix_norm") = m.attr("norm");
}

}  // namespace ferrule::python
