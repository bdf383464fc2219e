// The derivatives of each Composite: by another Composite where there is one, and otherwise through
// its decomposition.
#include <algorithm>

#include "ferrule/ops.h"
#include "ferrule/transforms.h"
#include "ops/attention/attention_backward.h"
#include "ops/checks.h"
#include "ops/composites.h"
#include "ops/conv/plain_convolution.h"
#include "ops/elementwise/slopes.h"
#include "ops/fft/plain_fft.h"
#include "ops/indexing/windows.h"
#include "ops/matmul/masked_matmul.h"
#include "ops/quantized/quantized_matmul.h"
#include "ops/recurrence/recurrence.h"
#include "transforms/derivatives.h"

namespace ferrule::detail {
namespace {

Function decomposition_of(const Op& op) {
  return [&op](const Arrays& inputs) {
    const auto& composite = op.as<CompositeAttributes>();
    return Arrays{composite.decomposition(inputs, composite.parameters, op.device)};
  };
}

Tangents vjp_of(const Site& site, RopeParameters rope, const Wanted& wanted,
                const Array& cotangent) {
  if (wanted.size() > 1 && wanted[1])
    return vjp_through(decomposition_of(site.op), site.inputs, wanted, cotangent);
  rope.scale = -rope.scale;
  Operands operands(site.inputs.begin(), site.inputs.end());
  operands[0] = cotangent;
  Tangents results(wanted.size());
  results[0] = composite_of(operands, rope);
  return results;
}

/// For an input that is whole and of its kind's own dtype.
Array adjoint_fft(const Array& cotangent, const FftParameters& fft) {
  const FftShape& shape = fft.shape;
  const Shape lengths(shape.lengths.begin(), shape.lengths.begin() + shape.rank);
  const auto run = [&](const Array& x, FftKind kind) {
    return plain_fft(x, kind, cotangent.ndim() - 1 - shape.rank, lengths, fft.scale);
  };
  if (!is_real(shape.kind) || shape.rank > 1)
    return run(cotangent, is_inverse(shape.kind) ? FftKind::Forward : FftKind::Inverse);
  // Each term but the first and the middle one stands for its mirror image too.
  const Array k = reshape(arange(lengths[0] / 2 + 1), {-1, 1});
  const Array is_single = k == 0 || k * 2 == lengths[0];
  return shape.kind == FftKind::RealForward
             ? run(cotangent * where(is_single, 1.0, 0.5), FftKind::RealInverse)
             : run(cotangent, FftKind::RealForward) * where(is_single, 1.0, 2.0);
}

Tangents vjp_of(const Site& site, const FftParameters& fft, const Wanted& /*wanted*/,
                const Array& cotangent) {
  const Array& input = site.inputs[0];
  return {astype(slice_axis(adjoint_fft(cotangent, fft), input.ndim() - 2, {0, input.shape(-2)}),
                 input.dtype())};
}

/// Its op attaches rules, so only an imported function comes here.
[[noreturn]] void refuse_factorization() {
  refuse("import_function",
         "a factorization in it has no derivative. Export the gradient itself, or put a "
         "custom_function around the imported one.");
}

Tangents vjp_of(const Site& /*site*/, const LinalgParameters& /*linalg*/, const Wanted& /*wanted*/,
                const Array& /*cotangent*/) {
  refuse_factorization();
}

Tangents vjp_of(const Site& /*site*/, const SelectionParameters& /*selection*/,
                const Wanted& wanted, const Array& /*cotangent*/) {
  return Tangents(wanted.size());
}

/// The three passes are the derivatives of one form, which is linear in each of its three arrays.
Tangents vjp_of(const Site& site, const ConvolutionParameters& convolution, const Wanted& wanted,
                const Array& cotangent) {
  using enum ConvolutionPass;
  const ConvolutionShape& shape = convolution.shape;
  const Array& input = shape.pass == InputGradient ? cotangent : site.inputs[0];
  const Array& weights = shape.pass == WeightGradient ? cotangent : site.inputs[1];
  const Array& output =
      shape.pass == Forward ? cotangent : site.inputs[shape.pass == InputGradient ? 0 : 1];
  const auto run = [&](ConvolutionPass pass) {
    return plain_convolution(pass == InputGradient ? output : input,
                             pass == WeightGradient ? output : weights, shape.for_pass(pass));
  };
  Tangents results(2);
  if (wanted[0]) results[0] = run(shape.pass == InputGradient ? Forward : InputGradient);
  if (wanted[1]) results[1] = run(shape.pass == WeightGradient ? Forward : WeightGradient);
  return results;
}

Tangents vjp_of(const Site& site, const AttentionParameters& attention, const Wanted& wanted,
                const Array& of_result) {
  const Array cotangent = swapaxes(of_result, 1, 2);
  Tangents results(wanted.size());
  const AttentionBackward backward(site.inputs, attention, site.output, cotangent);
  const Arrays found = backward.of_operands();
  std::copy_n(found.begin(), 3, results.begin());
  if (attention.has_sinks) results.back() = found.back();
  for (int step = 0; step < attention.steps.count; ++step) {
    const std::size_t input = 3 + attention.steps.arrays_before(step);
    if (attention.steps[step].op == ScoreOp::Array && wanted[input])
      results[input] = backward.of_bias(step);
  }
  return results;
}

Tangents vjp_of(const Site& site, const StackedQuantizedMatmulParameters& /*product*/,
                const Wanted& wanted, const Array& cotangent) {
  return vjp_through(decomposition_of(site.op), site.inputs, wanted, cotangent);
}

/// Whether the indices pick each of that many matrices in its place, as the default ones do.
bool picks_in_place(const Array& indices, std::int64_t count) {
  const Node* node = indices.node();
  while (!node->inputs.empty() && (node->kind == Kind::Reshape || node->kind == Kind::Broadcast))
    node = node->inputs.front().node();
  if (node->kind == Kind::Map && node->as<MapAttributes>().op == MapOp::Cast &&
      !node->inputs.empty())
    node = node->inputs.front().node();
  return node->kind == Kind::Iota && node->size == count && indices.size() == count;
}

Array clamped(const Array& indices, const Array& stack) {
  return minimum(indices, stack.shape(0) - 1);
}

/// Of the weights' parts, for a matmul with indices.
Tangents vjp_of_experts(const Site& site, const QuantizedMatmulParameters& product,
                        const Wanted& wanted, const Array& cotangent) {
  const Array& x = site.inputs[0];
  const Array& lefts = *(site.inputs.end() - 2);
  const std::span<const Array> parts = site.inputs.subspan(1, product.format.parts());
  const Array rows = picks_in_place(lefts, x.shape(0)) ? x : take(x, clamped(lefts, x), 0);
  const Array of_weights = sums_of_outer_products(
      product.across_groups ? rows : cotangent, product.across_groups ? cotangent : rows,
      clamped(site.inputs.back(), parts[0]), parts[0].shape(0));
  if (!product.format.has_scales()) return {of_weights};
  const auto unpack = [&](const Arrays& given) {
    return Arrays{unpacked_weights(given, product.format, x.dtype())};
  };
  return vjp_through(unpack, parts, Wanted(wanted.begin() + 1, wanted.begin() + 1 + parts.size()),
                     of_weights);
}

Tangents vjp_of(const Site& site, QuantizedMatmulParameters product, Wanted wanted,
                const Array& cotangent) {
  const bool wants_x = std::exchange(wanted[0], false);
  const bool wants_weights = std::find(wanted.begin(), wanted.end(), true) != wanted.end();
  Tangents results(wanted.size());
  if (wants_weights && product.has_indices) {
    std::ranges::copy(vjp_of_experts(site, product, wanted, cotangent), results.begin() + 1);
  } else if (wants_weights) {
    results = vjp_through(decomposition_of(site.op), site.inputs, wanted, cotangent);
  }
  if (!wants_x) return results;
  product.across_groups = !product.across_groups;
  Operands operands(site.inputs.begin(), site.inputs.end());
  operands[0] = cotangent;
  if (product.has_indices) *(operands.end() - 2) = arange(cotangent.shape(0), Dtype::UInt32);
  results[0] = composite_of(operands, product);
  const Array& x = site.inputs[0];
  const Array& lefts = *(site.inputs.end() - 2);
  if (product.has_indices && !picks_in_place(lefts, x.shape(0)))
    results[0] = update_items(zeros_like(x), {clamped(lefts, x)}, Update::Add, *results[0]);
  return results;
}

Tangents vjp_of(const Site& site, const MaskedMatmulParameters& product, const Wanted& wanted,
                const Array& cotangent) {
  if (product.block_size == 0)
    return vjp_through(decomposition_of(site.op), site.inputs, wanted, cotangent);
  const Array& kept = site.inputs[2];
  Tangents results(wanted.size());
  if (wanted[0]) {
    results[0] = composite_of(
        Arrays{cotangent, matrix_transpose(site.inputs[1]), swapaxes(kept, 2, 3)}, product);
  }
  if (wanted[1]) {
    results[1] = composite_of(
        Arrays{matrix_transpose(site.inputs[0]), cotangent, swapaxes(kept, 1, 3)}, product);
  }
  return results;
}

/// For an op that only the first `count` inputs have a bearing on.
Tangents vjp_through_first(std::size_t count, const Site& site, const Wanted& wanted,
                           const Array& cotangent) {
  Tangents results = vjp_through(decomposition_of(site.op), site.inputs.first(count),
                                 Wanted(wanted.begin(), wanted.begin() + count), cotangent);
  results.resize(wanted.size());
  return results;
}

Tangents vjp_of(const Site& site, const AttentionGradientParameters& gradient, const Wanted& wanted,
                const Array& cotangent) {
  return vjp_through_first(gradient.input_count() + 1, site, wanted, cotangent);
}

Tangents vjp_of(const Site& site, const AttentionBiasGradientParameters& gradient,
                const Wanted& wanted, const Array& cotangent) {
  return vjp_through_first(gradient.input_count() + 1, site, wanted, cotangent);
}

Tangents vjp_of(const Site& site, const AttentionLogsumexpParameters& logsumexp,
                const Wanted& wanted, const Array& cotangent) {
  return vjp_through_first(logsumexp.input_count(), site, wanted, cotangent);
}

Tangents vjp_of(const Site& site, const RecurrenceParameters& recurrence, const Wanted& wanted,
                const Array& cotangent) {
  if (recurrence.part == RecurrencePart::Gradient)
    return vjp_through(decomposition_of(site.op), site.inputs, wanted, cotangent);
  const Arrays found = recurrence_gradients(site.inputs, recurrence, cotangent);
  Tangents results(wanted.size());
  std::ranges::copy(found, results.begin());
  return results;
}

}  // namespace

Tangent jvp_composite(const Site& site, const Tangents& tangents) {
  const CompositeParameters& parameters = site.op.as<CompositeAttributes>().parameters;
  if (std::holds_alternative<LinalgParameters>(parameters)) refuse_factorization();
  if (std::holds_alternative<SelectionParameters>(parameters)) return {};
  if (std::holds_alternative<ConvolutionParameters>(parameters) ||
      std::holds_alternative<MaskedMatmulParameters>(parameters)) {
    Tangent total;
    for (const int side : {0, 1}) {
      if (!tangents[side]) continue;
      Operands operands(site.inputs.begin(), site.inputs.end());
      operands[side] = *tangents[side];
      add_to(total, apply_one(site.op, operands));
    }
    return total;
  }
  const bool is_linear = attention_in(parameters) == nullptr &&
                         !std::holds_alternative<RecurrenceParameters>(parameters) &&
                         std::none_of(tangents.begin() + 1, tangents.end(),
                                      [](const Tangent& tangent) { return tangent.has_value(); });
  if (is_linear) return jvp_linear(site, tangents, 1);
  Arrays filled;
  for (const Array& input : site.inputs)
    filled.push_back(tangents[filled.size()].value_or(zeros_like(input)));
  return jvp(decomposition_of(site.op), Arrays(site.inputs.begin(), site.inputs.end()), filled)
      .second.front();
}

Tangents vjp_composite(const Site& site, const Wanted& wanted, const Array& cotangent) {
  return std::visit(
      [&](const auto& parameters) { return vjp_of(site, parameters, wanted, cotangent); },
      site.op.as<CompositeAttributes>().parameters);
}

}  // namespace ferrule::detail
