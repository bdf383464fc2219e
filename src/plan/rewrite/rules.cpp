// The rewrite rules. A new one is a function and a row of the table at the end.
#include <algorithm>

#include "ferrule/ops.h"
#include "kernels/kernel_set.h"
#include "ops/indexing/gathers.h"
#include "ops/remaking.h"
#include "plan/execute/attention_rules.h"
#include "plan/execute/composites.h"
#include "plan/offload/file_copies.h"
#include "plan/offload/partial_fetch.h"
#include "plan/rewrite/narrowing.h"
#include "plan/rewrite/products.h"
#include "plan/rewrite/rewrite.h"
#include "plan/rewrite/scatters.h"
#include "plan/rewrite/short_axes.h"
#include "plan/rewrite/top_k.h"
#include "runtime/device_scope.h"

namespace ferrule::detail {
namespace {

using Replacement = std::optional<Array>;

Replacement decompose(const Match& match) {
  const Node& node = match.root();
  // A factorization has no decomposition but the CPU's kernel.
  const bool wants_kernel = match.tape.fusion() == Fusion::On || is_checking() ||
                            node.composite<LinalgParameters>() != nullptr;
  if (wants_kernel && has_fast_kernel(node)) return {};
  const auto& composite = node.as<CompositeAttributes>();
  return composite.decomposition(node.inputs, composite.parameters, node.device);
}

/// It spares writing all of the wide array out, as with the logits of a loss.
Replacement gather_before_widening(const Match& match) {
  const Node& gather = match.root();
  const Array& wide = match['w'];
  const Array& narrow = match['x'];
  if (gather.size >= wide.size() || narrow.itemsize() >= wide.itemsize() ||
      narrow.shape() != wide.shape() || wide.device() != gather.device)
    return {};
  return gather_as(narrow, gather.dtype, indexing_of(gather, gather.inputs), gather.device);
}

/// The 16-bit array that an entry is a widened copy of, seen through the same views.
Replacement before_widening(const Tape& tape, EntryId id) {
  SmallVector<EntryId, 4> views;
  for (; tape[id].kind == Kind::Transpose || tape[id].kind == Kind::Reshape;
       id = tape.inputs(id).front())
    views.push_back(id);
  if (tape[id].kind != Kind::Map) return {};
  Array narrow = tape.node(id).inputs.front();
  if (!is_half(narrow.dtype()) || narrow.shape() != tape.node(id).shape) return {};
  for (; !views.empty(); views.pop_back())
    narrow = apply_one(tape.node(views.back()), {&narrow, 1});
  return narrow;
}

/// A matmul sums in float32 anyway, and is much faster on the 16-bit operands themselves.
Replacement matmul_before_widening(const Match& match) {
  const Node& matmul = match.root();
  if (matmul.inputs[0].dtype() != Dtype::Float32) return {};
  const Replacement a = before_widening(match.tape, match.tape.inputs(match.id)[0]);
  const Replacement b = before_widening(match.tape, match.tape.inputs(match.id)[1]);
  if (!a || !b || a->dtype() != b->dtype()) return {};
  return make_matmul(*a, *b, matmul.dtype, matmul.shape, matmul.device);
}

/// `sort` is a gather by `argsort`, for its derivatives. Alone, it need not carry the indices
/// along.
Replacement sort_values(const Match& match) {
  const Node& gather = match.root();
  const Tape::Entry& order = match.tape[match.entry('o')];
  if (order.is_held || order.edges != 1 || !reorders_rows(gather, match['x']) ||
      !kernels_for(gather.device).has_sort(gather.dtype, gather.shape.back()))
    return {};
  return make_sort(match['x'], gather.device);
}

/// Whether an entry has its elements where it would have them as a part of `joined`, from `offset`
/// on, and only plain views lie between it and `whole`.
bool lies_in_place(const Tape& tape, EntryId part, EntryId whole, const Node& joined,
                   std::int64_t offset) {
  const Node& node = tape.node(part);
  for (; part != whole; part = tape.inputs(part).front()) {
    const Kind kind = tape[part].kind;
    if (!is_view(kind) || is_identity(kind) || kind == Kind::Alias || kind == Kind::Output)
      return false;
  }
  for (std::size_t i = 0; i < node.shape.size(); ++i) {
    if (node.shape[i] != 1 && node.layout.strides[i] != joined.layout.strides[i]) return false;
  }
  return node.layout.offset == offset;
}

/// Parts that already lie side by side in one array need no copy. So it is with the gradients of q,
/// k and v where one projection made all three.
Replacement rejoin_parts(const Match& match) {
  const Node& joined = match.root();
  const Array& whole = match['x'];
  if (whole.is_evaluated() || whole.size() != joined.size || whole.device() != joined.device)
    return {};
  const int axis = joined.as<ConcatenateAttributes>().axis;
  std::int64_t offset = 0;
  for (const EntryId part : match.tape.inputs(match.id)) {
    if (!lies_in_place(match.tape, part, match.entry('x'), joined, offset)) return {};
    offset += match.tape.node(part).shape[axis] * joined.layout.strides[axis];
  }
  return make_reshape(whole, joined.shape, joined.device);
}

/// Each of many thin columns would be written to every cache line of the result. On a GPU it is
/// quicker to join them as rows, and transpose those.
Replacement join_columns_as_rows(const Match& match) {
  constexpr std::int64_t fewest_elements = 1 << 20;
  const Node& joined = match.root();
  const int axis = joined.as<ConcatenateAttributes>().axis;
  if (joined.device == cpu || joined.size < fewest_elements || axis == 0 ||
      axis + 1 != std::ssize(joined.shape) ||
      !std::ranges::all_of(joined.inputs, [](const Array& a) { return a.shape(-1) == 1; }))
    return {};
  const DeviceScope scope(joined.device);
  Arrays rows;
  for (const Array& column : joined.inputs) rows.push_back(moveaxis(column, axis, 0));
  return make_contiguous(moveaxis(concatenate(rows, 0), 0, axis), joined.device);
}

}  // namespace

std::span<const Rule> rewrite_rules() {
  using namespace pattern;
  using enum Rule::When;
  const auto stored = [] { return view_of(op(Kind::Input)); };
  const auto mapped = [] { return view_of(op(Kind::Map)); };
  const auto order = [] { return op(Kind::ArgSort, {any('x')}).named('o'); };
  // Threads may outlive static destructors.
  static const auto& rules = *new std::vector<Rule>{
      {"fuse attention", Fusing, op(Kind::Matmul, {mapped()}), fuse_attention},
      {"fuse transposed attention", Fusing, op(Kind::Matmul, {any(), mapped()}), fuse_attention},
      {"fuse attention that divides last", Fusing,
       op(MapOp::Divide, {op(Kind::Matmul, {mapped()})}), fuse_attention},
      {"fuse quantized attention", Fusing, op(Kind::Composite, {mapped()}), fuse_attention},
      {"shrink attention's masks", Fusing, op(Kind::Composite, {any(), any(), any(), mapped()}),
       shrink_attention_masks},
      {"decompose", Always, op(Kind::Composite), decompose},
      {"gather before widening", Fusing, op(Kind::Gather, {op(MapOp::Cast, {any('x')}).named('w')}),
       gather_before_widening},
      {"matmul before widening", Fusing,
       op(Kind::Matmul, {view_of(op(MapOp::Cast)), view_of(op(MapOp::Cast))}),
       matmul_before_widening},
      {"rejoin parts", Fusing, op(Kind::Concatenate, {view_of(any('x')), view_of(any('x'))}),
       rejoin_parts},
      {"join columns as rows", Fusing,
       op(Kind::Concatenate, std::vector(most_fused_parts + 1, any())), join_columns_as_rows},
      {"slice of an argsort", Fusing, op(Kind::Slice, {view_of(order())}), select_for_slice},
      {"slice of a sort", Fusing, op(Kind::Slice, {view_of(op(Kind::Gather, {any('x'), order()}))}),
       select_for_slice},
      {"sort values", Fusing, op(Kind::Gather, {any('x'), order()}), sort_values},
      {"compute only a slice", Fusing, op(Kind::Slice, {only(any())}), compute_only_slice},
      {"map only picks", Fusing, op(Kind::Gather, {only(op(Kind::Map)).named('t')}),
       map_only_picks},
      {"multiply only picks", Fusing,
       op(Kind::Gather, {view_of(only(op(Kind::Matmul)).named('p'))}), multiply_only_picks},
      {"sum as a matmul", Fusing,
       op(Kind::Reduce, {only(op(MapOp::Multiply, {any('a'), any('b')}))}), sum_as_matmul},
      {"unroll a short axis", Fusing, op(Kind::Reduce, {only(op(Kind::Map))}), unroll_short_axis},
      {"chain scatters", Fusing, op(MapOp::Add, {any(), only(op(Kind::Scatter))}), chain_scatters},
      {"chain narrowed scatters", Fusing,
       op(MapOp::Add, {any(), only(op(MapOp::Cast, {op(Kind::Scatter)}))}), chain_scatters},
      {"chain widened scatters", Fusing,
       op(MapOp::Add, {any(), only(op(MapOp::Cast, {op(MapOp::Cast, {op(Kind::Scatter)})}))}),
       chain_scatters},
      {"join matmuls", Fusing,
       op(MapOp::Add, {only(op(MapOp::Add)), only(view_of(op(Kind::Matmul)))}), join_matmuls},
      {"join widened matmuls", Fusing,
       op(MapOp::Add, {only(op(MapOp::Add)), only(op(MapOp::Cast, {view_of(op(Kind::Matmul))}))}),
       join_matmuls},
      {"unroll a matmul", Fusing, op(Kind::Matmul), unroll_matmul},
      {"matmul as sums", Fusing, op(Kind::Matmul), matmul_as_sums},
      {"leave a join in its files", Spilling, op(Kind::Concatenate, {stored()}), leave_in_files},
      {"leave a copy in its file", Spilling, op(MapOp::Cast, {stored()}), leave_in_files},
      {"multiply in bands", Spilling, op(Kind::Matmul, {any(), stored()}), multiply_in_bands},
      {"multiply quantized bands", Spilling, op(Kind::Composite, {any(), stored()}),
       multiply_in_bands},
      {"read picked rows", Picking, op(Kind::Gather, {stored(), op(Kind::Input)}), read_picks},
      {"read picked experts", Picking, op(Kind::Composite, {any(), stored()}), read_picks},
  };
  return rules;
}

}  // namespace ferrule::detail
