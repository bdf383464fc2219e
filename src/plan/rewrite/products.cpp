#include "plan/rewrite/products.h"

#include <algorithm>
#include <array>

#include "base/sizes.h"
#include "ferrule/ops.h"
#include "graph/nodes.h"
#include "ops/checks.h"
#include "ops/indexing/windows.h"
#include "runtime/device_scope.h"

namespace ferrule::detail {
namespace {

/// The axes of a sum of products, by the operands that vary along them.
class Contraction {
 public:
  enum Role : std::uint8_t { Batch, Rows, Columns, Depth };

  /// Both have the shape of the products.
  static std::optional<Contraction> of(const Array& a, const Array& b, AxisMask summed) {
    Contraction found;
    for (int axis = 0; axis < a.ndim(); ++axis) {
      const bool in_a = a.strides()[axis] != 0 || a.shape(axis) == 1;
      const bool in_b = b.strides()[axis] != 0 || a.shape(axis) == 1;
      if (has_axis(summed, axis) ? !in_a || !in_b : !in_a && !in_b) return std::nullopt;
      const Role role = has_axis(summed, axis) ? Depth : !in_b ? Rows : !in_a ? Columns : Batch;
      found.axes_[role].push_back(axis);
      found.sizes[role] *= a.shape(axis);
    }
    return found;
  }

  /// The operand that has `own`, as (batch, own, depth).
  [[nodiscard]] Array as_matrices(const Array& operand, Role own) const {
    Window window = whole_window(operand.shape());
    for (const int axis : axes_[own == Rows ? Columns : Rows]) window.shape[axis] = 1;
    return reshape(make_transpose(make_slice(operand, window), order()),
                   {sizes[Batch], sizes[own], sizes[Depth]});
  }

  [[nodiscard]] Array from_matrices(const Array& matrices, const Shape& shape) const {
    Shape ordered;
    Axes back(shape.size());
    for (const int axis : order()) {
      back[axis] = static_cast<int>(ordered.size());
      ordered.push_back(shape[axis]);
    }
    return make_transpose(reshape(matrices, ordered), back);
  }

  std::array<std::int64_t, 4> sizes{1, 1, 1, 1};

 private:
  [[nodiscard]] Axes order() const {
    Axes all;
    for (const Axes& some : axes_) all.append(some.begin(), some.end());
    return all;
  }

  std::array<Axes, 4> axes_;
};

/// A matrix product that is a term of a sum, perhaps transposed and widened.
struct Term {
  static std::optional<Term> at(const Tape& tape, EntryId id, const Node& sum) {
    bool is_turned = false;
    for (; has_one_reader(tape, id) && tape.node(id).shape.size() == 2;
         id = tape.inputs(id).front()) {
      const Node& node = tape.node(id);
      if (node.size != sum.size || node.device != sum.device) break;
      if (tape[id].kind == Kind::Matmul) {
        const Array& a = node.inputs[0];
        const Array& b = node.inputs[1];
        const bool widens = is_half(a.dtype()) && sum.dtype == Dtype::Float32;
        if (a.dtype() != sum.dtype && !widens) break;
        return Term{a, b, is_turned};
      }
      if (tape[id].kind == Kind::Transpose) {
        is_turned = !is_turned;
      } else if (tape[id].kind != Kind::Map || !node.is_map(MapOp::Cast) ||
                 node.dtype != sum.dtype) {
        break;
      }
    }
    return std::nullopt;
  }

  [[nodiscard]] std::size_t operand_bytes() const { return a.nbytes() + b.nbytes(); }
  [[nodiscard]] bool is_like(const Term& other) const {
    return is_turned == other.is_turned && a.dtype() == other.a.dtype();
  }

  Array a;
  Array b;
  bool is_turned;
};

/// Along the depth, in the layout that the parts have, so that each is copied as it lies.
Array joined_operand(std::span<const Term> terms, Array Term::*operand, int depth_axis) {
  const Array& first = terms.front().*operand;
  const bool is_column_major = first.strides()[1] != 1 || (depth_axis == 1 && first.shape(1) == 1);
  Arrays parts;
  for (const Term& term : terms)
    parts.push_back(is_column_major ? matrix_transpose(term.*operand) : term.*operand);
  const Array joined = concatenate(parts, is_column_major ? 1 - depth_axis : depth_axis);
  return is_column_major ? matrix_transpose(joined) : joined;
}

Array sum_of(std::span<const Term> terms, Dtype dtype) {
  const Array a = joined_operand(terms, &Term::a, 1);
  const Array b = joined_operand(terms, &Term::b, 0);
  const Array product = make_matmul(a, b, dtype, {a.shape(0), b.shape(1)}, default_device());
  return terms.front().is_turned ? matrix_transpose(product) : product;
}

}  // namespace

std::optional<Array> sum_as_matmul(const Match& match) {
  constexpr std::int64_t shortest_side = 8;
  constexpr std::int64_t fewest_products = 1 << 16;
  const Node& reduce = match.root();
  const Array& products = reduce.inputs.front();
  const auto [op, axes] = reduce.as<ReduceAttributes>();
  const auto is_repeated = [&](const Array& x) {
    return x.size() < products.size() || !x.is_contiguous();
  };
  if (op != ReduceOp::Sum || !is_floating(reduce.dtype) || products.size() < fewest_products ||
      !is_repeated(match['a']) || !is_repeated(match['b']))
    return {};
  const Array a = make_broadcast(match['a'], products.shape());
  const Array b = make_broadcast(match['b'], products.shape());
  const std::optional<Contraction> found = Contraction::of(a, b, axes);
  using enum Contraction::Role;
  if (!found ||
      std::min({found->sizes[Rows], found->sizes[Columns], found->sizes[Depth]}) < shortest_side)
    return {};
  const DeviceScope scope(reduce.device);
  return found->from_matrices(
      matmul(found->as_matrices(a, Rows), matrix_transpose(found->as_matrices(b, Columns))),
      reduce.shape);
}

std::optional<Array> unroll_matmul(const Match& match) {
  constexpr std::int64_t most_depth = 4;
  constexpr std::int64_t fewest_elements = 1024;
  /// A GEMM shares its loads among the elements of a tile. That pays on the CPU, and on a GPU for a
  /// large matrix with long sides.
  constexpr std::int64_t large = 1 << 22;
  constexpr std::int64_t long_side = 32;
  const Node& product = match.root();
  const std::int64_t depth = product.inputs[0].shape(-1);
  const bool suits_gemm = product.device == cpu ||
                          (product.size > large && std::min(product.inputs[0].shape(-2),
                                                            product.shape.back()) >= long_side);
  if (depth > most_depth || product.size < fewest_elements || (depth > 1 && suits_gemm)) return {};
  const DeviceScope scope(product.device);
  const auto line = [&](const Array& x, int axis, std::int64_t index) {
    return astype(slice_axis(x, x.ndim() + axis, {index, index + 1}), working_dtype(product.dtype));
  };
  std::optional<Array> total;
  for (std::int64_t i = 0; i < depth; ++i) {
    const Array term = line(product.inputs[0], -1, i) * line(product.inputs[1], -2, i);
    total = total ? *total + term : term;
  }
  return astype(*total, product.dtype);
}

std::optional<Array> matmul_as_sums(const Match& match) {
  constexpr std::int64_t most_columns = 4;
  constexpr std::int64_t fewest_rows = 256;
  constexpr std::int64_t longest_short_row = 128;
  constexpr std::int64_t fewest_elements = 1 << 20;
  const Node& product = match.root();
  const Array& a = product.inputs[0];
  const std::int64_t columns = product.shape.back();
  if (product.device == cpu || columns > most_columns || a.shape(-2) < fewest_rows ||
      a.size() < fewest_elements || a.size() / a.shape(-1) * columns != product.size)
    return {};
  const EntryId left = match.tape.inputs(match.id).front();
  const bool is_computed = match.tape[left].kind == Kind::Map && has_one_reader(match.tape, left);
  if (!is_computed && !(columns == 1 && a.shape(-1) <= longest_short_row && a.is_contiguous()))
    return {};
  const DeviceScope scope(product.device);
  const Dtype working = working_dtype(product.dtype);
  const Array wide = astype(a, working);
  const Array lines = make_contiguous(matrix_transpose(product.inputs[1]), product.device);
  Arrays sums;
  for (std::int64_t i = 0; i < columns; ++i) {
    const Array line = astype(slice_axis(lines, lines.ndim() - 2, {i, i + 1}), working);
    sums.push_back(astype(sum(wide * line, -1, true), product.dtype));
  }
  return reshape(concatenate(sums, -1), product.shape);
}

std::optional<Array> join_matmuls(const Match& match) {
  constexpr std::size_t fewest_terms = 4;
  /// Below this, a term's launches cost more than any copy of its operands.
  constexpr std::size_t few_bytes = 64 * kibibyte;
  const Tape& tape = match.tape;
  const Node& sum = match.root();
  // Copying the operands must move fewer bytes than adding up the products does.
  const auto term_at = [&](EntryId id, const std::vector<Term>& earlier) {
    std::optional<Term> term = Term::at(tape, id, sum);
    if (term && (term->operand_bytes() > std::max(2 * sum.size_bytes(), few_bytes) ||
                 (!earlier.empty() && !term->is_like(earlier.front()))))
      term.reset();
    return term;
  };

  std::vector<Term> terms;
  std::optional<Array> total;
  for (EntryId id = match.id;; id = tape.inputs(id).front()) {
    const bool adds = tape[id].kind == Kind::Map && tape.node(id).is_map(MapOp::Add) &&
                      (id == match.id || has_one_reader(tape, id));
    const std::optional<Term> term = term_at(adds ? tape.inputs(id).back() : id, terms);
    if (term) terms.push_back(*term);
    if (!term) total = tape[id].array;
    if (!term || !adds) break;
  }
  if (terms.size() < fewest_terms) return {};

  // All operands of one product are alive at once, so a long loop takes several.
  const std::size_t most_bytes = std::max(8 * sum.size_bytes(), 16 * mebibyte);
  const DeviceScope scope(sum.device);
  std::ranges::reverse(terms);
  for (std::size_t first = 0, end = 0; first < terms.size(); first = end) {
    for (std::size_t bytes = 0; end < terms.size() && bytes < most_bytes; ++end)
      bytes += terms[end].operand_bytes();
    const Array part = sum_of(std::span(terms).subspan(first, end - first), sum.dtype);
    total = total ? *total + part : part;
  }
  return total;
}

}  // namespace ferrule::detail
