// Matrix products.
#include "ferrule/ops/products.h"

#include <nanobind/stl/string.h>

#include "bindings.h"
#include "ferrule/error.h"

namespace ferrule::python {
namespace {

void def_product(nb::module_& m, const char* name, decltype(&matmul) op, const char* doc) {
  m.def(
      name, [op](const Array& a, const Array& b, StreamArgument s) { return op(a, b, s); }, "a"_a,
      "b"_a, nb::kw_only(), stream_keyword(), doc);
}

Array contract(const Array& a, const Array& b, nb::handle axes, StreamArgument s) {
  if (!is_list_or_tuple(axes)) return tensordot(a, b, to_axis(axes), s);
  if (nb::len(axes) != 2)
    throw InvalidArgument("tensordot: axes must be a count, or two lists of axes.");
  return tensordot(a, b, AxesArgument{axes[0]}.axes(), AxesArgument{axes[1]}.axes(), s);
}

nb::tuple describe_path(const std::string& subscripts, const nb::args& operands) {
  const EinsumPath path = einsum_path(subscripts, to_arrays(operands));
  nb::list steps;
  for (const auto& [first, second] : path.pairs) steps.append(nb::make_tuple(first, second));
  if (path.pairs.empty()) steps.append(nb::make_tuple(0));
  const nb::str text("{}: {:.0f} multiplications, against {:.0f} for a single loop");
  return nb::make_tuple(steps,
                        text.format(subscripts, path.multiplications, path.naive_multiplications));
}

void bind_partial_products(nb::module_& m) {
  using Optional = const std::optional<Array>&;
  m.def(
      "block_masked_mm",
      [](const Array& a, const Array& b, std::int64_t block_size, Optional out, Optional left,
         Optional right, StreamArgument s) {
        return block_masked_mm(a, b, block_size, {out, left, right}, s);
      },
      "a"_a, "b"_a, "block_size"_a = 64, "mask_out"_a = nb::none(), "mask_lhs"_a = nb::none(),
      "mask_rhs"_a = nb::none(), nb::kw_only(), stream_keyword(),
      "A matrix product, with square blocks of the operands and of the result zeroed or scaled by "
      "masks.");
  m.def(
      "gather_mm",
      [](const Array& a, const Array& b, Optional left, Optional right, bool /*sorted*/,
         StreamArgument s) { return gather_mm(a, b, left, right, s); },
      "a"_a, "b"_a, "lhs_indices"_a = nb::none(), "rhs_indices"_a = nb::none(), nb::kw_only(),
      "sorted_indices"_a = false, stream_keyword(),
      "The products of the matrices that the indices pick from the flattened leading axes.");
  m.def(
      "segmented_mm",
      [](const Array& a, const Array& b, const Array& segments, StreamArgument s) {
        return segmented_mm(a, b, segments, s);
      },
      "a"_a, "b"_a, "segments"_a, nb::kw_only(), stream_keyword(),
      "a[:, start:stop] @ b[start:stop], for each pair on the last axis of `segments`.");
  m.def(
      "hadamard_transform",
      [](const Array& a, std::optional<double> scale, StreamArgument s) {
        return hadamard_transform(a, scale, s);
      },
      "a"_a, "scale"_a = nb::none(), nb::kw_only(), stream_keyword(),
      "The last axis times a Hadamard matrix, by default scaled to be orthogonal. Its length is a "
      "power of two times 1, 12, 20 or 28.");
}

}  // namespace

void bind_products(nb::module_& m) {
  m.def(
      "einsum",
      [](const std::string& subscripts, const nb::args& operands, StreamArgument s) {
        return einsum(subscripts, to_arrays(operands), s);
      },
      "subscripts"_a, "operands"_a, stream_keyword(),
      "Sums of products in Einstein's notation, such as 'bij,bjk->bik', two operands at a time.");
  m.def("einsum_path", &describe_path, "subscripts"_a, "operands"_a,
        "The pairs that `einsum` multiplies, each product joining the end of the list, and their "
        "cost as text.");
  bind_partial_products(m);
  def_product(m, "matmul", matmul,
              "Multiplies the last two axes and broadcasts the others.\n\n"
              "A vector is a row on the left and a column on the right. Integers are refused.");
  def_product(m, "inner", inner, "Sums products over the last axis of both.");
  def_product(m, "outer", outer, "Every element of `a` times every element of `b`, as a matrix.");
  m.def(
      "addmm",
      [](const Array& c, const Array& a, const Array& b, double alpha, double beta,
         StreamArgument s) { return addmm(c, a, b, alpha, beta, s); },
      "c"_a, "a"_a, "b"_a, "alpha"_a = 1.0, "beta"_a = 1.0, nb::kw_only(), stream_keyword(),
      "alpha * (a @ b) + beta * c.");
  m.def(
      "tensordot", &contract, "a"_a, "b"_a, "axes"_a = 2, nb::kw_only(), stream_keyword(),
      "Sums products over two lists of axes, or over a count of the last of `a` and first of `b`.");
}

}  // namespace ferrule::python
