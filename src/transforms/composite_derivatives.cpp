// The derivatives of each Composite: by another Composite where there is one, and otherwise through
// its decomposition.
#include <algorithm>

#include "ferrule/ops.h"
#include "ferrule/transforms.h"
#include "ops/checks.h"
#include "ops/composites.h"
#include "ops/plain_fft.h"
#include "ops/windows.h"
#include "transforms/derivatives.h"

namespace ferrule::detail {
namespace {

Function decomposition_of(const Op& op) {
  return [&op](const Arrays& inputs) {
    const auto& composite = op.payload_as<CompositePayload>();
    return Arrays{composite.decomposition(inputs, composite.parameters, op.device)};
  };
}

Tangents pull(const Site& site, RopeParameters rope, const Wanted& wanted, const Array& cotangent) {
  if (wanted.size() > 1 && wanted[1])
    return pull_through(decomposition_of(site.op), site.inputs, wanted, cotangent);
  rope.scale = -rope.scale;
  Operands operands(site.inputs.begin(), site.inputs.end());
  operands[0] = cotangent;
  Tangents results(wanted.size());
  results[0] = composite_of(operands, rope);
  return results;
}

Tangents pull(const Site& /*site*/, const FftParameters& fft, const Wanted& /*wanted*/,
              const Array& cotangent) {
  const FftShape& shape = fft.shape;
  const Shape lengths(shape.lengths.begin(), shape.lengths.begin() + shape.rank);
  if (!is_real(shape.kind))
    return {plain_fft(cotangent, is_inverse(shape.kind) ? FftKind::Forward : FftKind::Inverse, 1,
                      lengths)};
  if (shape.kind == FftKind::RealForward) {
    std::vector<PadWidth> widths(cotangent.ndim());
    widths[shape.rank].second = lengths.back() - cotangent.shape(shape.rank);
    return {real(plain_fft(pad(cotangent, widths), FftKind::Inverse, 1, lengths))};
  }
  // Each term but the first and the middle one stands for its mirror image too.
  const Array k = reshape(arange(lengths[0] / 2 + 1), {-1, 1});
  return {plain_fft(cotangent, FftKind::RealForward, 1, lengths) *
          where(k == 0 || k * 2 == lengths[0], 1.0, 2.0)};
}

Tangents pull(const Site& site, const ConvolutionParameters& convolution, const Wanted& wanted,
              const Array& cotangent) {
  const ConvolutionShape& shape = convolution.shape;
  Tangents results(2);
  if (wanted[1])
    results = pull_through(decomposition_of(site.op), site.inputs, {false, true}, cotangent);
  if (!wanted[0]) return results;
  ConvolutionOptions options{{1}, {}, {}, {}, {}, shape.groups, true};
  for (const ConvolutionAxis& axis : shape.axes) {
    const std::int64_t overhang = (axis.taps - 1) * axis.dilation;
    options.padding_before.push_back(overhang - axis.padding);
    options.padding_after.push_back(overhang + axis.input + axis.padding - axis.reach());
    options.kernel_dilation.push_back(axis.dilation);
    options.input_dilation.push_back(axis.stride);
  }
  const Array by_group = unflatten(site.inputs[1], 0, {shape.groups, -1});
  results[0] = conv_general(cotangent, flatten(swapaxes(by_group, 1, -1), 0, 1), options);
  return results;
}

/// Block by block, each after the one before, so that only one block's scores exist at a time.
Tangents pull(const Site& site, const AttentionParameters& attention, const Wanted& wanted,
              const Array& cotangent) {
  const Dtype working = working_dtype(cotangent.dtype());
  Arrays wide(site.inputs.begin(), site.inputs.end());
  Tangents totals(wide.size());
  for (std::size_t i = 0; i < wide.size(); ++i) {
    if (i == 1 || i == 2) wide[i] = astype(make_mark(wide[i], Mark::Identity), working);
    if (wanted[i]) totals[i] = zeros_like(wide[i]);
  }
  const auto attend = [&](const Arrays& parts) {
    return Arrays{attend_to_block(parts, attention)};
  };
  Arrays earlier{cotangent};
  for (const AttentionBlock& block : attention_blocks(site.inputs, attention)) {
    Arrays parts;
    for (const Array& input : wide)
      parts.push_back(part_for_block(input, parts.size(), block, attention));
    const Arrays delayed = depends({parts[0], slice_axis(cotangent, 2, block.queries)}, earlier);
    parts[0] = delayed[0];
    const Tangents found = pull_through(attend, parts, wanted, delayed[1]);
    earlier.clear();
    for (std::size_t i = 0; i < wide.size(); ++i) {
      if (!wanted[i]) continue;
      Window window = whole_window(wide[i].shape());
      if (found[i]->shape() != window.shape)
        narrow(window, wide[i].ndim() - 2, i == 1 || i == 2 ? block.keys : block.queries);
      const Array sum = i == 0 ? *found[i] : make_slice(*totals[i], window) + *found[i];
      totals[i] = make_slice_update(*totals[i], sum, window, default_device());
      earlier.push_back(*found[i]);
    }
  }
  for (std::size_t i = 0; i < wide.size(); ++i) {
    if (wanted[i]) totals[i] = astype(*totals[i], site.inputs[i].dtype());
  }
  return totals;
}

}  // namespace

Tangent push_composite(const Site& site, const Tangents& tangents) {
  const CompositeParameters& parameters = site.op.payload_as<CompositePayload>().parameters;
  if (std::holds_alternative<ConvolutionParameters>(parameters)) {
    Tangent total;
    if (tangents[0]) add_to(total, apply_one(site.op, Arrays{*tangents[0], site.inputs[1]}));
    if (tangents[1]) add_to(total, apply_one(site.op, Arrays{site.inputs[0], *tangents[1]}));
    return total;
  }
  const bool is_linear = !std::holds_alternative<AttentionParameters>(parameters) &&
                         (tangents.size() == 1 || !tangents[1]);
  if (is_linear) return push_linear(site, tangents, 1);
  Arrays filled;
  for (const Array& input : site.inputs)
    filled.push_back(tangents[filled.size()].value_or(zeros_like(input)));
  return jvp(decomposition_of(site.op), Arrays(site.inputs.begin(), site.inputs.end()), filled)
      .second.front();
}

Tangents pull_composite(const Site& site, const Wanted& wanted, const Array& cotangent) {
  return std::visit(
      [&](const auto& parameters) { return pull(site, parameters, wanted, cotangent); },
      site.op.payload_as<CompositePayload>().parameters);
}

}  // namespace ferrule::detail
