// Rotary position embedding.
#include <cmath>

#include "ferrule/fast.h"
#include "ferrule/ops.h"
#include "ops/checks.h"
#include "ops/composites.h"
#include "ops/indexing/windows.h"

namespace ferrule::fast {

using namespace detail;

namespace {

constexpr std::string_view op = "rope";

Array angles(std::span<const Array> inputs, const RopeParameters& parameters, Dtype dtype,
             StreamOrDevice s) {
  const std::int64_t pairs = parameters.rotated / 2;
  const double decay = -std::log(double{parameters.base}) / static_cast<double>(pairs);
  const Array speeds = parameters.has_frequencies(inputs.size())
                           ? reciprocal(astype(inputs[1], dtype, s), s)
                           : exp(multiply(arange(pairs, dtype, s), decay, s), s);
  Array rows =
      add(expand_dims(arange(inputs[0].shape(2), Dtype::Int64, s), 1, s), parameters.offset, s);
  if (parameters.has_offsets)
    rows = add(rows, reshape(inputs.back(), {inputs.back().size(), 1, 1, 1}, s), s);
  return multiply(multiply(astype(rows, dtype, s), parameters.scale, s), speeds, s);
}

Array decompose(std::span<const Array> inputs, const CompositeParameters& given, DeviceId device) {
  const auto& parameters = std::get<RopeParameters>(given);
  const StreamOrDevice s = device;
  const Array& x = inputs[0];
  const Dtype working = working_dtype(x.dtype());
  const Array angle = angles(inputs, parameters, working, s);
  const Array cosine = cos(angle, s);
  const Array sine = sin(angle, s);

  const std::int64_t end = parameters.rotated;
  const bool interleaved = parameters.interleaved;
  const Array u =
      astype(slice_axis(x, 3, interleaved ? Slice{0, end, 2} : Slice{0, end / 2}), working, s);
  const Array v =
      astype(slice_axis(x, 3, interleaved ? Slice{1, end, 2} : Slice{end / 2, end}), working, s);
  std::vector<Array> parts{
      astype(subtract(multiply(u, cosine, s), multiply(v, sine, s), s), x.dtype(), s),
      astype(add(multiply(u, sine, s), multiply(v, cosine, s), s), x.dtype(), s)};
  if (interleaved) parts = {flatten(stack(parts, -1, s), -2, -1, s)};
  parts.push_back(slice_axis(x, 3, {end}));
  return concatenate(parts, 3, s);
}

void check_arguments(const Array& x, std::int64_t dims, std::optional<float> base,
                     const std::optional<Array>& frequencies) {
  if (x.ndim() < 3) {
    refuse(op, "the input has shape {}, but needs (batch, ..., positions, features).", x.shape());
  }
  if (!is_floating(x.dtype()))
    refuse(op, "the input must be floating, not {}.", name_of(x.dtype()));
  if (dims <= 0 || dims % 2 != 0 || dims > x.shape().back()) {
    refuse(op, "dims is {}, but must be positive, even and at most the last size of {}.", dims,
           x.shape());
  }
  if (base.has_value() == frequencies.has_value())
    refuse(op, "give exactly one of base and freqs.");
  if (base && !(*base > 0)) refuse(op, "the base must be positive, not {}.", *base);
  if (frequencies && frequencies->shape() != Shape{dims / 2}) {
    refuse(op, "dims is {}, so freqs must have shape ({},), not {}.", dims, dims / 2,
           frequencies->shape());
  }
}

Array batch_offsets(const Array& offset, std::int64_t batch, StreamOrDevice where) {
  if (!is_integer(offset.dtype()) || offset.ndim() > 1 ||
      (offset.size() != 1 && offset.size() != batch)) {
    refuse(
        op,
        "the offset must be one integer or {}, one for each of the batch, but is {} of shape {}.",
        batch, name_of(offset.dtype()), offset.shape());
  }
  return offset.dtype() == Dtype::Int32 ? offset : astype(offset, Dtype::Int64, where);
}

}  // namespace

Array rope(const Array& x, std::int64_t dims, bool traditional, std::optional<float> base,
           float scale, const RopeOffset& offset, const std::optional<Array>& frequencies,
           StreamOrDevice where) {
  check_arguments(x, dims, base, frequencies);
  const DeviceId device = where.device();
  const Shape& shape = x.shape();
  const std::int64_t heads = element_count(Shape(shape.begin() + 1, shape.end() - 2));
  SmallVector<Array, 3> operands;
  operands.push_back(with_shape(x, {shape.front(), heads, x.shape(-2), shape.back()}, device));
  if (frequencies) operands.push_back(operand_as(*frequencies, working_dtype(x.dtype()), device));

  RopeParameters parameters{
      .rotated = dims, .interleaved = traditional, .base = base.value_or(0), .scale = scale};
  if (const Array* offsets = std::get_if<Array>(&offset)) {
    operands.push_back(batch_offsets(*offsets, shape.front(), where));
    parameters.has_offsets = true;
  } else {
    parameters.offset = std::get<std::int64_t>(offset);
  }
  if (x.size() == 0) return x;
  const std::span<const Array> inputs(operands.data(), operands.size());
  // No device has a kernel for float64.
  const Array result = x.dtype() == Dtype::Float64 ? decompose(inputs, parameters, device)
                                                   : make_composite(parameters, decompose, inputs,
                                                                    inputs[0].shape(), device);
  return with_shape(result, shape, device);
}

}  // namespace ferrule::fast

ferrule::Array ferrule::detail::composite_of(std::span<const Array> inputs,
                                             const RopeParameters& parameters) {
  return make_composite(parameters, fast::decompose, inputs, inputs[0].shape(), default_device());
}
