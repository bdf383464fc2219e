#include "ops/recurrence/recurrence.h"

#include <algorithm>

#include "ferrule/ops.h"
#include "graph/node.h"
#include "ops/checks.h"
#include "ops/composites.h"
#include "ops/indexing/windows.h"
#include "runtime/device_scope.h"

namespace ferrule::detail {
namespace {

using In = RecurrenceOperand;

/// A gradient takes so many positions at a time, which bounds the states that its kernels keep.
constexpr std::int64_t segment_length = 256;

Shape state_shape(const RecurrenceShape& shape) {
  return {shape.batch, shape.heads, shape.value_size, shape.key_size};
}

Shape operand_shape(const RecurrenceShape& shape, std::size_t operand) {
  Shape sizes{shape.batch, shape.length, shape.heads, 1};
  switch (operand) {
    case In::state: return state_shape(shape);
    case In::rate: break;
    case In::v: sizes[3] = shape.value_size; break;
    case In::decay:
      if (shape.gate != RecurrenceGate::Head) sizes[3] = shape.key_size;
      if (shape.gate == RecurrenceGate::Selective) sizes[1] = 1;
      break;
    default: return {shape.batch, shape.length, shape.key_heads, shape.key_size};
  }
  return sizes;
}

bool has_positions(std::size_t operand, RecurrenceGate gate) {
  return operand != In::state && (operand != In::decay || gate != RecurrenceGate::Selective);
}

/// One operand's part of a Gradient, summed over all that shares the operand.
Array unpack_gradient(const Array& packed, const RecurrenceShape& shape, std::size_t operand) {
  const Array part =
      slice_axis(packed, 1, {shape.gradient_offset(operand), shape.gradient_offset(operand + 1)});
  const Shape own = operand_shape(shape, operand);
  if (part.size() == element_count(own)) return reshape(part, own);
  return sum(reshape(part, {own[0], own[1], own[2], -1, own[3]}), 3);
}

/// In the working dtype.
Arrays gradients_at_once(Arrays inputs, RecurrenceRule rule, RecurrenceGate gate,
                         const Array& of_outputs, const Array& of_state) {
  if (gate == RecurrenceGate::Selective) {
    const Array exponents = inputs[In::decay];
    inputs[In::decay] = exp(inputs[In::rate] * exponents);
    Arrays found = gradients_at_once(inputs, rule, RecurrenceGate::Channel, of_outputs, of_state);
    const Array of_logarithm = found[In::decay] * inputs[In::decay];
    found[In::decay] = sum(of_logarithm * inputs[In::rate], 1, true);
    found[In::rate] = found[In::rate] + sum(of_logarithm * exponents, 3, true);
    return found;
  }
  const RecurrenceParameters parameters{rule, gate, RecurrencePart::Gradient};
  const RecurrenceShape shape = recurrence_shape(inputs, parameters);
  inputs.insert(inputs.end(), {of_outputs, of_state});
  const Array packed = composite_of(inputs, parameters);
  Arrays found;
  for (std::size_t i = 0; i < shape.operand_count(); ++i)
    found.push_back(unpack_gradient(packed, shape, i));
  return found;
}

Slice positions_of_segment(std::int64_t segment) {
  return {segment * segment_length, (segment + 1) * segment_length};
}

/// The operands of each segment, with the state that it starts from.
std::vector<Arrays> cut_into_segments(std::span<const Array> operands,
                                      const RecurrenceShape& shape) {
  std::vector<Arrays> segments;
  for (std::int64_t segment = 0; segment * segment_length < shape.length; ++segment) {
    Arrays own(operands.begin(), operands.end());
    for (std::size_t i = 0; i < own.size(); ++i) {
      if (has_positions(i, shape.gate))
        own[i] = slice_axis(own[i], 1, positions_of_segment(segment));
    }
    if (segment > 0) {
      own[In::state] = composite_of(
          segments.back(), RecurrenceParameters{shape.rule, shape.gate, RecurrencePart::State});
    }
    segments.push_back(std::move(own));
  }
  return segments;
}

}  // namespace

RecurrenceShape recurrence_shape(std::span<const Array> inputs,
                                 const RecurrenceParameters& parameters) {
  const Shape& k = inputs[In::k].shape();
  const Shape& v = inputs[In::v].shape();
  return {
      parameters.rule, parameters.gate, inputs[In::v].dtype(), k[0], k[1], k[2], v[2], k[3], v[3]};
}

bool suits_recurrence(std::span<const Array> inputs, const RecurrenceParameters& parameters) {
  const auto [rule, gate, part] = parameters;
  const bool is_gradient = part == RecurrencePart::Gradient;
  const bool may_select = !is_gradient && rule == RecurrenceRule::Additive;
  std::vector<std::size_t> like(In::count(rule));  // For each input, the operand that it is like.
  for (std::size_t i = 0; i < like.size(); ++i) like[i] = i;
  if (is_gradient) like.push_back(In::v);
  if (part != RecurrencePart::State) like.push_back(In::state);
  if (rule > RecurrenceRule::LowRank || part > RecurrencePart::Gradient ||
      gate > (may_select ? RecurrenceGate::Selective : RecurrenceGate::Channel) ||
      inputs.size() != like.size() || inputs[In::k].ndim() != 4 || inputs[In::v].ndim() != 4)
    return false;
  const RecurrenceShape shape = recurrence_shape(inputs, parameters);
  const auto is_like = [&](const Array& input, std::size_t operand) {
    const bool is_wide = operand >= In::decay && operand <= In::state;
    return input.shape() == operand_shape(shape, operand) &&
           input.dtype() == (is_wide ? working_dtype(shape.dtype) : shape.dtype);
  };
  return is_inexact(shape.dtype) && shape.dtype != Dtype::Complex64 &&
         shape.heads % shape.key_heads == 0 && std::ranges::equal(inputs, like, is_like);
}

Array composite_of(std::span<const Array> inputs, const RecurrenceParameters& parameters) {
  const RecurrenceShape shape = recurrence_shape(inputs, parameters);
  const bool is_outputs = parameters.part == RecurrencePart::Outputs;
  const Shape result = parameters.part == RecurrencePart::Gradient
                           ? Shape{shape.batch, shape.gradient_size()}
                           : operand_shape(shape, is_outputs ? In::v : In::state);
  return make_composite(parameters, scan_positions, inputs, result, default_device(),
                        is_outputs ? shape.dtype : working_dtype(shape.dtype));
}

std::pair<Array, Array> recurrence(std::span<const Array> operands, RecurrenceRule rule,
                                   RecurrenceGate gate) {
  const Array& v = operands[In::v];
  if (operands[In::k].size() == 0 || v.size() == 0) return {zeros_like(v), operands[In::state]};
  const Array state =
      composite_of(operands, RecurrenceParameters{rule, gate, RecurrencePart::State});
  // The two share any copies that the first has made of its operands.
  Arrays inputs(state.node()->inputs.begin(), state.node()->inputs.end());
  inputs.push_back(state);
  return {composite_of(inputs, RecurrenceParameters{rule, gate, RecurrencePart::Outputs}), state};
}

Arrays recurrence_gradients(std::span<const Array> inputs, const RecurrenceParameters& parameters,
                            const Array& cotangent) {
  const RecurrenceShape shape = recurrence_shape(inputs, parameters);
  const std::span<const Array> operands = inputs.first(shape.operand_count());
  const auto nothing_like = [](const Array& a) {
    return broadcast_to(zeros({a.shape(3)}, a.dtype()), a.shape());
  };
  const bool is_outputs = parameters.part == RecurrencePart::Outputs;
  const Array of_outputs = is_outputs ? cotangent : nothing_like(operands[In::v]);
  Arrays totals;
  for (const Array& operand : operands) totals.push_back(zeros_like(operand));
  totals[In::state] = is_outputs ? nothing_like(operands[In::state]) : cotangent;

  const std::vector<Arrays> segments = cut_into_segments(operands, shape);
  for (auto segment = std::ssize(segments); segment-- > 0;) {
    const Slice positions = positions_of_segment(segment);
    const Arrays found = gradients_at_once(segments[segment], shape.rule, shape.gate,
                                           slice_axis(of_outputs, 1, positions), totals[In::state]);
    for (std::size_t i = 0; i < totals.size(); ++i) {
      const Array part = astype(found[i], totals[i].dtype());
      if (i == In::state || segments.size() == 1) {
        totals[i] = part;
      } else if (has_positions(i, shape.gate)) {
        // A concatenation would keep the gradients of all the segments until their last.
        Window window = whole_window(totals[i].shape());
        narrow(window, 1, positions);
        totals[i] = make_slice_update(totals[i], part, window, default_device());
      } else {
        totals[i] = totals[i] + part;
      }
    }
  }
  return totals;
}

}  // namespace ferrule::detail
