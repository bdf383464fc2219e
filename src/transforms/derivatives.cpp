#include "transforms/derivatives.h"

#include <algorithm>

#include "ferrule/ops.h"
#include "ferrule/transforms.h"
#include "ops/checks.h"
#include "ops/elementwise/maps.h"
#include "ops/elementwise/primitives.h"
#include "ops/elementwise/slopes.h"
#include "ops/indexing/windows.h"

namespace ferrule::detail {
namespace {

Tangent jvp_map(const Site& site, const Tangents& tangents) {
  const MapOp op = site.op.as<MapAttributes>().op;
  if (op == MapOp::Cast || op == MapOp::Imag || op == MapOp::MakeComplex)
    return jvp_linear(site, tangents, tangents.size());
  Tangent total;
  for (std::size_t i = 0; i < tangents.size(); ++i) {
    if (!tangents[i]) continue;
    if (const Tangent term = times_slope(op, i, site.inputs, site.output, *tangents[i]))
      add_to(total, *term);
  }
  if (total) total = broadcast_to(*total, site.op.shape);
  return total;
}

Tangent vjp_map(const Site& site, std::size_t index, const Array& cotangent) {
  const MapOp op = site.op.as<MapAttributes>().op;
  if (op == MapOp::Cast) return cotangent;
  if (op == MapOp::Imag) return complex_from_parts(Array(0.0F), cotangent, {});
  if (op == MapOp::MakeComplex) return index == 0 ? real(cotangent) : imag(cotangent);
  const Tangent term = times_slope(op, index, site.inputs, site.output, conjugate(cotangent));
  return term ? Tangent(conjugate(*term)) : std::nullopt;
}

/// For each element, the product of the others along the axes.
Array products_of_others(const Array& x, const Axes& axes) {
  Array others = ones_like(x);
  Array rest = x;
  for (const int axis : axes) {
    others = others * cumprod(rest, {axis, false, false}) * cumprod(rest, {axis, true, false});
    rest = prod(rest, axis, true);
  }
  return others;
}

/// `t` times the derivative of a Reduce by each element. Ties share equally. It may be in the
/// working dtype.
Array times_share(const Site& site, const Array& t) {
  const Array& x = site.inputs[0];
  const ReduceOp op = site.op.as<ReduceAttributes>().op;
  if (op == ReduceOp::Sum) return broadcast_to(t, x.shape());
  const Dtype working = working_dtype(x.dtype());
  if (op == ReduceOp::Product)
    return astype(t, working) * products_of_others(astype(x, working), reduced_axes(site.op));
  const Array wins = x == site.output;
  return where(wins, t / astype(sum(wins, reduced_axes(site.op), true), working), 0);
}

bool is_column_major(const Array& a) { return a.strides()[a.ndim() - 2] == 1 && a.shape(-2) > 1; }

/// left @ right, summed over the leading axes that `like` lacks, and laid out as that is.
Array product_for(const Array& like, Array left, Array right) {
  if (like.ndim() == 2 && left.ndim() > 2 &&
      left.size() / left.shape(-2) == right.size() / right.shape(-1)) {
    left = matrix_transpose(flatten(matrix_transpose(left), 0, -2));
    right = flatten(right, 0, -2);
  }
  const Array product =
      is_column_major(like)
          ? matrix_transpose(matmul(matrix_transpose(right), matrix_transpose(left)))
          : matmul(left, right);
  return summed_to(product, like);
}

/// Only a view of complex numbers as pairs of floats, or the reverse, keeps their values.
bool is_linear_alias(const Site& site) {
  const Dtype from = site.inputs[0].dtype();
  const Dtype to = site.op.dtype;
  return from == to ||
         (std::min(from, to) == Dtype::Float32 && std::max(from, to) == Dtype::Complex64);
}

Tangent vjp_alias(const Site& site, const Array& cotangent) {
  const Array& x = site.inputs[0];
  if (!is_linear_alias(site)) return std::nullopt;
  if (x.dtype() != cotangent.dtype()) return view(cotangent, x.dtype());
  const auto& [strides, offset_bytes] = site.op.as<AliasAttributes>();
  const Array places = as_strided(arange(x.size()), site.op.shape, strides,
                                  offset_bytes / static_cast<std::int64_t>(x.itemsize()));
  return reshape(update_items(zeros({x.size()}, x.dtype()), {places}, Update::Add, cotangent),
                 x.shape());
}

Tangent vjp_input(const Site& site, std::size_t index, const Array& cotangent) {
  const Op& op = site.op;
  const Array& x = site.inputs[index];
  switch (op.kind) {
    case Kind::Map: {
      const Tangent whole = vjp_map(site, index, cotangent);
      return whole ? Tangent(summed_to(*whole, x)) : std::nullopt;
    }
    case Kind::Reduce: return astype(conjugate(times_share(site, conjugate(cotangent))), op.dtype);
    case Kind::Scan: {
      const auto& scan = op.as<ScanAttributes>();
      return make_scan(ScanOp::Sum, cotangent, scan.axis, !scan.reverse, scan.inclusive, op.device);
    }
    case Kind::Mark:
    case Kind::Replaced: return cotangent;
    case Kind::Reshape: return reshape(cotangent, x.shape());
    case Kind::Transpose: {
      Axes order(x.ndim());
      for (int axis = 0; axis < x.ndim(); ++axis)
        order[op.as<TransposeAttributes>().order[axis]] = axis;
      return transpose(cotangent, order);
    }
    case Kind::Broadcast: return summed_to(cotangent, x);
    case Kind::Slice:
      return make_slice_update(zeros_like(x), cotangent, window_of(op, op.shape), op.device);
    case Kind::Alias: return vjp_alias(site, cotangent);
    case Kind::SliceUpdate: {
      const Window window = window_of(op, site.inputs[1].shape());
      return index == 1 ? make_slice(cotangent, window)
                        : make_slice_update(cotangent, zeros({}, op.dtype), window, op.device);
    }
    case Kind::Matmul:
      return index == 0 ? product_for(x, cotangent, matrix_transpose(site.inputs[1]))
                        : product_for(x, matrix_transpose(site.inputs[0]), cotangent);
    default: return std::nullopt;
  }
}

Tangents vjp_parts(const Site& site, const Array& cotangent) {
  const int axis = site.op.as<ConcatenateAttributes>().axis;
  Tangents parts;
  std::int64_t first = 0;
  for (const Array& input : site.inputs) {
    parts.push_back(slice_axis(cotangent, axis, {first, first + input.shape(axis)}));
    first += input.shape(axis);
  }
  return parts;
}

}  // namespace

void add_to(Tangent& total, const Array& term) { total = total ? *total + term : term; }

Array jvp_linear(const Site& site, const Tangents& tangents, std::size_t count) {
  Operands operands(site.inputs.begin(), site.inputs.end());
  for (std::size_t i = 0; i < count; ++i)
    operands[i] = tangents[i] ? *tangents[i] : zeros_like(operands[i]);
  return apply_one(site.op, operands);
}

Tangent jvp_rule(const Site& site, const Tangents& tangents) {
  const Op& op = site.op;
  switch (op.kind) {
    case Kind::Map: return jvp_map(site, tangents);
    case Kind::Reduce:
      return astype(sum(times_share(site, *tangents[0]), reduced_axes(op), true), op.dtype);
    case Kind::Scan:
      return op.as<ScanAttributes>().op == ScanOp::Sum ? jvp_linear(site, tangents, 1)
                                                       : jvp_scan(site, *tangents[0]);
    case Kind::Alias:
      return is_linear_alias(site) ? Tangent(jvp_linear(site, tangents, 1)) : std::nullopt;
    case Kind::Mark:
    case Kind::CallResult:
    case Kind::Replaced:
    case Kind::Reshape:
    case Kind::Transpose:
    case Kind::Broadcast:
    case Kind::Slice:
    case Kind::SliceUpdate:
    case Kind::Concatenate: return jvp_linear(site, tangents, tangents.size());
    case Kind::Gather:
    case Kind::Scatter: return jvp_indexed(site, tangents);
    case Kind::Matmul: {
      Tangent total;
      if (tangents[0]) add_to(total, matmul(*tangents[0], site.inputs[1]));
      if (tangents[1]) add_to(total, matmul(site.inputs[0], *tangents[1]));
      return total;
    }
    case Kind::Composite: return jvp_composite(site, tangents);
    case Kind::Sort:  // Traced nodes are not rewritten to it.
    // These give integers, have no inputs, or have several results, which the sweeps see to.
    case Kind::ArgReduce:
    case Kind::ArgSort:
    case Kind::Input:
    case Kind::Capture:
    case Kind::Constant:
    case Kind::Iota:
    case Kind::Placeholder:
    case Kind::Formula:
    case Kind::Custom:
    case Kind::Result:
    case Kind::Output:
    case Kind::Call: break;
  }
  return std::nullopt;
}

Tangents vjp_rule(const Site& site, const Wanted& wanted, const Array& cotangent) {
  const Kind kind = site.op.kind;
  if (kind == Kind::Gather || kind == Kind::Scatter) return vjp_indexed(site, wanted, cotangent);
  if (kind == Kind::Composite) return vjp_composite(site, wanted, cotangent);
  if (kind == Kind::Concatenate) return vjp_parts(site, cotangent);
  if (kind == Kind::Scan && site.op.as<ScanAttributes>().op != ScanOp::Sum)
    return vjp_scan(site, wanted, cotangent);
  Tangents results(wanted.size());
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    if (wanted[i]) results[i] = vjp_input(site, i, cotangent);
  }
  return results;
}

Tangents vjp_through(const Function& function, std::span<const Array> inputs, const Wanted& wanted,
                     const Array& cotangent) {
  Arrays chosen;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (wanted[i]) chosen.push_back(inputs[i]);
  }
  const auto of_chosen = [&](const Arrays& given) {
    Arrays all(inputs.begin(), inputs.end());
    for (std::size_t i = 0, next = 0; i < all.size(); ++i) {
      if (wanted[i]) all[i] = given[next++];
    }
    return function(all);
  };
  const Arrays found = vjp(of_chosen, chosen, {cotangent}).second;
  Tangents results(inputs.size());
  for (std::size_t i = 0, next = 0; i < inputs.size(); ++i) {
    if (wanted[i]) results[i] = found[next++];
  }
  return results;
}

Tangents vjp_by_transposing(const Site& site, const Wanted& wanted, const Array& cotangent) {
  Arrays origin;
  for (const Array& input : site.inputs) origin.push_back(zeros_like(input));
  const auto forward = [&](const Arrays& given) {
    Tangents tangents(given.size());
    for (std::size_t i = 0; i < given.size(); ++i) {
      if (wanted[i]) tangents[i] = given[i];
    }
    return Arrays{*jvp_rule(site, tangents)};
  };
  return vjp_through(forward, origin, wanted, cotangent);
}

}  // namespace ferrule::detail
