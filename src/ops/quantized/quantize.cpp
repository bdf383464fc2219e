#include "ferrule/ops/quantized.h"

#include <limits>
#include <numbers>

#include "ferrule/ops.h"
#include "graph/trace.h"
#include "ops/checks.h"
#include "ops/elementwise/slopes.h"
#include "ops/quantized/formats.h"
#include "runtime/device_scope.h"

namespace ferrule {

using namespace detail;

namespace {

/// float32, from the codes of a float with a sign bit and no infinities.
Array small_floats(const Array& codes, int exponent_bits, int fraction_bits) {
  const int sign = 1 << (exponent_bits + fraction_bits);
  const Array size = astype(codes, Dtype::Int32) & (sign - 1);
  const Array shift = maximum((size >> fraction_bits) - 1, 0);
  const int units_in_one = 1 << ((1 << (exponent_bits - 1)) - 2 + fraction_bits);
  const Array value = ((size - (shift << fraction_bits)) << shift) * (1.0 / units_in_one);
  return where((codes & sign) != 0, -value, value);
}

/// The nearest such codes, as int32, for float32 that is cut off at `largest`.
Array small_codes(const Array& x, int exponent_bits, int fraction_bits, double largest) {
  const int units_in_one = 1 << ((1 << (exponent_bits - 1)) - 2 + fraction_bits);
  const Array units = minimum(abs(x), largest) * units_in_one;
  // A logarithm that rounds across a power of two leads to the same code.
  const Array shift =
      maximum(astype(log(units) * std::numbers::log2e, Dtype::Int32), fraction_bits) -
      fraction_bits;
  const Array size = astype(round(units / (1 << shift)), Dtype::Int32) + (shift << fraction_bits);
  const int sign = 1 << (exponent_bits + fraction_bits);
  return where(isnan(x), sign - 1, size) | where(x < 0 || 1 / x < 0, sign, 0);
}

Array from_e4m3(const Array& codes) {
  return where((codes & 0x7f) == 0x7f, std::numeric_limits<float>::quiet_NaN(),
               small_floats(codes, 4, 3));
}

/// With an axis for the groups and two for their elements. No reshape follows the shift, so that it
/// fuses with what uses the codes.
Array unpacked(const QuantizedArray& w, QuantizedFormat format) {
  const std::uint32_t mask = (1U << format.bits) - 1;
  const Array words =
      unflatten(w.codes, -1, {w.scales.shape(-1), format.group_size * format.bits / 32});
  if (32 % format.bits == 0)
    return expand_dims(words, -1) >> arange(0, 32, format.bits, Dtype::UInt32) & mask;
  // A code may straddle two words. A shift by 32 gives 0.
  const Array start =
      expand_dims(arange(0, format.group_size * format.bits, format.bits, Dtype::UInt32), 0);
  const Array next = take(words, minimum((start >> 5) + 1, words.shape(-1) - 1), -1);
  return (take(words, start >> 5, -1) >> (start & 31) | next << (32 - (start & 31))) & mask;
}

/// The reverse of that, for the codes that `encode` makes of the elements. It is given a function
/// that spreads a value for each group over them. The elements are split before they are encoded,
/// so that the codes are never stored.
template <typename Encode>
Array packed(const Array& groups, int bits, const Encode& encode) {
  const std::int64_t size = groups.shape(-1);
  const bool straddles = 32 % bits != 0;
  const Array elements = unflatten(
      groups, -1, straddles ? Shape{size / 32, 1, 32} : Shape{size * bits / 32, 1, 32 / bits});
  const Array codes = astype(encode(elements,
                                    [](const Array& a) {
                                      return expand_dims(a, {-1, -2, -3});
                                    }),
                             Dtype::UInt32);
  if (!straddles) return flatten(sum(codes << arange(0, 32, bits, Dtype::UInt32), -1), -3);
  // Each of 32 codes against each of their words.
  const Array place = arange(0, 32 * bits, bits) - reshape(arange(0, 32 * bits, 32), {bits, 1});
  const Array shift = astype(abs(place), Dtype::UInt32);
  return flatten(sum(where(place >= 0, codes << shift, codes >> shift), -1), -3);
}

/// The biased exponents of the least powers of two that are no smaller, so that nothing is cut off.
Array exponents_above(const Array& sizes) {
  return astype(minimum((view(sizes, Dtype::UInt32) + 0x7fffffU) >> 23, 254), Dtype::UInt8);
}

/// The end of larger magnitude is kept exactly, and so is zero.
QuantizedArray affine_codes(const Array& groups, int bits, Dtype dtype) {
  const int top = (1 << bits) - 1;
  const Array high = astype(max(groups, -1), Dtype::Float32);
  const Array low = astype(min(groups, -1), Dtype::Float32);
  const Array starts_low = abs(low) > abs(high);
  const Array edge = where(starts_low, low, high);
  const Array width = maximum((high - low) / top, 1e-7);
  const Array step = where(starts_low, width, -width);
  const Array steps = round(edge / step);
  const Array scales = where(steps == 0, step, edge / steps);
  const Array biases = where(steps == 0, 0, edge);
  const auto encode = [&](const Array& x, const auto& spread) {
    return clip(round((x - spread(biases)) / spread(scales)), 0, top);
  };
  return {packed(groups, bits, encode), astype(scales, dtype), astype(biases, dtype)};
}

Array from_e8m0(const Array& codes) {
  const Array bits = astype(codes, Dtype::UInt32) << 23;
  return view(where(bits == 0, 1U << 22, bits), Dtype::Float32);
}

Array group_scales(const QuantizedArray& w, QuantizationMode mode) {
  if (mode == QuantizationMode::Affine) return astype(w.scales, working_dtype(w.scales.dtype()));
  Array scales = mode == QuantizationMode::Nvfp4 ? from_e4m3(w.scales) : from_e8m0(w.scales);
  if (is_traced(*w.scales.node())) {
    scales =
        with_slopes({astype(w.scales, Dtype::Float32)}, scales, [](const Arrays& /*x*/) -> Arrays {
          refuse("dequantize",
                 "scales that are stored as codes have no derivative. Freeze them, or use "
                 "stop_gradient.");
        });
  }
  if (w.global_scale) scales *= reshape(*w.global_scale, {}) / (largest_e4m3 * largest_e2m1);
  return scales;
}

}  // namespace

Array to_fp8(const Array& a, StreamOrDevice stream) {
  const DeviceScope scope(stream);
  if (!is_floating(a.dtype()))
    refuse("to_fp8", "it needs real floats, not {}.", name_of(a.dtype()));
  const Array x = astype(a, Dtype::Float32);
  // Only the bits tell the sign of a NaN.
  return astype(small_codes(x, 4, 3, largest_e4m3) | (view(x, Dtype::Int32) >> 24 & 0x80),
                Dtype::UInt8);
}

Array from_fp8(const Array& codes, Dtype dtype, StreamOrDevice where) {
  const DeviceScope scope(where);
  if (codes.dtype() != Dtype::UInt8 || !is_floating(dtype))
    refuse("from_fp8", "it turns uint8 into real floats, not {} into {}.", name_of(codes.dtype()),
           name_of(dtype));
  return astype(from_e4m3(codes), dtype);
}

QuantizedArray quantize(const Array& w, const Quantization& quantization,
                        const std::optional<Array>& global_scale, StreamOrDevice stream) {
  constexpr std::string_view op = "quantize";
  const DeviceScope scope(stream);
  const QuantizedFormat format = checked_format(op, quantization);
  if (!is_floating(w.dtype()) || w.ndim() < 2 || w.shape(-1) % format.group_size != 0) {
    refuse(op,
           "it needs floats with two axes or more, the last a multiple of the group size {}, but "
           "got {} of shape {}.",
           format.group_size, name_of(w.dtype()), w.shape());
  }
  if (global_scale && (format.coding != Coding::Nvfp4 || global_scale->size() != 1))
    refuse(op, "a global scale is one number, and only for nvfp4.");
  const Array groups =
      unflatten(astype(stop_gradient(w), is_half(w.dtype()) ? w.dtype() : Dtype::Float32), -1,
                {w.shape(-1) / format.group_size, format.group_size});
  if (format.has_biases()) return affine_codes(groups, format.bits, w.dtype());

  const double largest = format.bits == 8 ? largest_e4m3 : largest_e2m1;
  Array wanted = astype(max(abs(groups), -1), Dtype::Float32) / largest;
  if (global_scale)
    wanted *= largest_e4m3 * largest_e2m1 / astype(reshape(*global_scale, {}), Dtype::Float32);
  QuantizedArray result{w,
                        format.coding == Coding::Nvfp4 ? to_fp8(wanted) : exponents_above(wanted),
                        {},
                        global_scale};
  const Array scales = group_scales(result, quantization.mode);
  result.codes = packed(groups, format.bits, [&](const Array& x, const auto& spread) {
    const Array scaled = where(spread(scales) == 0, 0, x / spread(scales));
    return format.bits == 8 ? small_codes(scaled, 4, 3, largest)
                            : small_codes(scaled, 2, 1, largest);
  });
  return result;
}

Array fake_quantize(const Array& x, const Quantization& quantization,
                    const std::optional<Array>& global_scale, StreamOrDevice where) {
  const DeviceScope scope(where);
  const Array rounded =
      dequantize(quantize(atleast_2d(x), quantization, global_scale), quantization, x.dtype());
  return reshape(stop_gradient(rounded), x.shape()) + (x - stop_gradient(x));
}

Array dequantize(const QuantizedArray& w, const Quantization& quantization,
                 std::optional<Dtype> dtype, StreamOrDevice where) {
  constexpr std::string_view op = "dequantize";
  const DeviceScope scope(where);
  const QuantizedFormat format = checked_format(op, quantization);
  check_parts(op, w, format);
  if (!dtype)
    dtype = w.biases ? promote_types(w.scales.dtype(), w.biases->dtype()) : Dtype::BFloat16;
  if (!is_floating(*dtype)) refuse(op, "the result must be a real float, not {}.", name_of(*dtype));
  const Array codes = unpacked(w, format);
  const Array scales = expand_dims(group_scales(w, quantization.mode), {-1, -2});
  const Array values =
      w.biases ? codes * scales + expand_dims(*w.biases, {-1, -2})
               : (format.bits == 8 ? from_e4m3(codes) : small_floats(codes, 2, 1)) * scales;
  return flatten(astype(values, *dtype), -3);
}

}  // namespace ferrule
