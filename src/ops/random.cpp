// Random bits are an element-wise op, so they fuse into whatever uses them and take no memory.
#include "ferrule/random.h"

#include <cmath>
#include <numbers>
#include <random>

#include "base/threefry.h"
#include "ferrule/ops.h"
#include "graph/nodes.h"
#include "ops/checks.h"
#include "ops/elementwise/maps.h"
#include "ops/random_keys.h"

namespace ferrule::random {

using namespace detail;

namespace {

std::uint64_t& thread_state() {
  thread_local std::uint64_t state =
      std::uint64_t{std::random_device()()} << 32 | std::random_device()();
  return state;
}

/// The state is split in two: the first key is the next state, and the second is used.
std::uint64_t take_key() {
  const std::uint64_t before = thread_state();
  const auto row = [&](std::uint32_t first) {
    return std::uint64_t{random_word(before, first, 4)} << 32 | random_word(before, first + 1, 4);
  };
  thread_state() = row(0);
  return row(2);
}

thread_local std::function<Array()> key_source;

/// The checks and the bits of one call.
class Draw {
 public:
  Draw(std::string_view op, const Shape& shape, const Key& key, StreamOrDevice where)
      : op_(op), shape_(shape), key_(key), s_(where) {
    check_shape(op, shape);
    if (element_count(shape) > UINT32_MAX)
      refuse<SizeOverflow>(op, "one key gives fewer than 2^32 numbers, and the shape is {}.",
                           shape);
    if (key && (key->dtype() != Dtype::UInt32 || key->shape() != Shape{2})) {
      refuse(op, "a key is uint32 of shape (2), not {} of shape {}.", name_of(key->dtype()),
             key->shape());
    }
  }

  void require_floating(Dtype dtype) const {
    if (!is_floating(dtype)) refuse(op_, "the dtype must be a real float, not {}.", name_of(dtype));
  }

  [[nodiscard]] Array parameter(const ArrayOrScalar& value, Dtype dtype) const {
    if (!broadcasts_to(shape_of(value), shape_))
      refuse(op_, "a parameter of shape {} does not broadcast to the shape {}.", shape_of(value),
             shape_);
    return operand_as(value, dtype, s_.device());
  }

  /// Call it once, and after the checks: it moves the thread's state on.
  [[nodiscard]] Array words() const {
    const DeviceId device = s_.device();
    const std::int64_t count = element_count(shape_);
    const Array inputs[] = {
        packed_key(),
        make_reshape(astype(make_iota(count, index_dtype(count), device), Dtype::UInt32, s_),
                     shape_, device),
        make_constant(static_cast<std::uint32_t>(count), {}, device)};
    return make_map(MapOp::RandomWord, Dtype::UInt32, shape_, inputs, device);
  }

  /// From 0 up to 1.
  [[nodiscard]] Array unit(Dtype dtype) const {
    const int digits = dtype == Dtype::Float16 ? 11 : dtype == Dtype::BFloat16 ? 8 : 24;
    const Array share = multiply(astype(words(), Dtype::Float32, s_), 0x1p-32, s_);
    return astype(minimum(share, 1 - std::ldexp(1.0, -digits), s_), dtype, s_);
  }

  [[nodiscard]] Array between(const Array& low, const Array& high) const {
    return add(multiply(subtract(high, low, s_), unit(low.dtype()), s_), low, s_);
  }

  /// float32, strictly between -1 and 1.
  [[nodiscard]] Array signed_unit() const {
    const float low = std::nextafter(-1.0F, 0.0F);
    return add(multiply(unit(Dtype::Float32), 1.0F - low, s_), low, s_);
  }

  [[nodiscard]] Array gumbel(Dtype dtype) const {
    return negative(log(negative(log(unit(dtype), s_), s_), s_), s_);
  }

 private:
  [[nodiscard]] Array packed_key() const {
    if (!key_) return next_random_key(s_.device());
    const auto word = [&](std::int64_t index) {
      return astype(take(*key_, index, 0, s_), Dtype::UInt64, s_);
    };
    return bitwise_or(left_shift(word(0), 32, s_), word(1), s_);
  }

  std::string_view op_;
  Shape shape_;
  const Key& key_;
  StreamOrDevice s_;
};

/// One uniform number for each sample finds its class among the running totals.
Array sample_one_distribution(const Array& logits, const Shape& shape, const Key& key,
                              StreamOrDevice s) {
  const Array x = astype(flatten(logits, 0, -1, s), Dtype::Float32, s);
  const Array largest = max(x, {}, true, s);
  const Array weights = where(equal(x, largest, s), 1, exp(subtract(x, largest, s), s), s);
  const Array marks = multiply(Draw("categorical", shape, key, s).unit(Dtype::Float32),
                               sum(weights, {}, false, s), s);
  const Array starts = cumsum(weights, {.inclusive = false}, s);
  // Rounding must never give a class that has no weight.
  const Array is_reached =
      logical_and(less_equal(starts, expand_dims(marks, -1), s), greater(weights, 0, s), s);
  return max(where(is_reached, arange(x.size(), Dtype::UInt32, s), 0, s), -1, false, s);
}

Shape without_axis(const Shape& shape, int axis) {
  Shape rest(shape.begin(), shape.begin() + axis);
  rest.append(shape.begin() + axis + 1, shape.end());
  return rest;
}

}  // namespace

void seed(std::uint64_t value) { thread_state() = value; }
Array state() { return key(thread_state()); }
Array key(std::uint64_t seed) {
  return {static_cast<std::uint32_t>(seed >> 32), static_cast<std::uint32_t>(seed)};
}
Array split(const Array& key, std::int64_t count, StreamOrDevice where) {
  return Draw("split", {count, 2}, key, where).words();
}

Array uniform(ArrayOrScalar low, ArrayOrScalar high, const Shape& shape, Dtype dtype,
              const Key& key, StreamOrDevice where) {
  const Draw draw("uniform", shape, key, where);
  draw.require_floating(dtype);
  return draw.between(draw.parameter(low, dtype), draw.parameter(high, dtype));
}

Array normal(const Shape& shape, Dtype dtype, std::optional<ArrayOrScalar> mean,
             std::optional<ArrayOrScalar> scale, const Key& key, StreamOrDevice s) {
  const Draw draw("normal", shape, key, s);
  const bool is_complex = dtype == Dtype::Complex64;
  if (!is_complex) draw.require_floating(dtype);
  const Array shift = draw.parameter(mean.value_or(0), dtype);
  const Array factor = draw.parameter(scale.value_or(1), dtype);
  const auto draw_pairs = [&] {
    Shape pairs = shape;
    pairs.push_back(2);
    const Array parts = erfinv(Draw("normal", pairs, key, s).signed_unit(), s);
    return complex_from_parts(take(parts, 0, -1, s), take(parts, 1, -1, s), s);
  };
  const Array scaled = is_complex ? multiply(draw_pairs(), factor, s)
                                  : multiply(astype(erfinv(draw.signed_unit(), s), dtype, s),
                                             multiply(factor, std::numbers::sqrt2, s), s);
  return mean ? add(scaled, shift, s) : scaled;
}

Array truncated_normal(ArrayOrScalar lower, ArrayOrScalar upper, const std::optional<Shape>& shape,
                       Dtype dtype, const Key& key, StreamOrDevice s) {
  constexpr std::string_view op = "truncated_normal";
  const Draw draw(op, shape ? *shape : common_shape(op, shape_of(lower), shape_of(upper)), key, s);
  draw.require_floating(dtype);
  const Array low = draw.parameter(lower, dtype);
  const Array high = draw.parameter(upper, dtype);
  const auto share_below = [&](const Array& bound) {
    return erf(divide(bound, std::numbers::sqrt2, s), s);
  };
  const Array values = multiply(erfinv(draw.between(share_below(low), share_below(high)), s),
                                std::numbers::sqrt2, s);
  return maximum(minimum(values, high, s), low, s);
}

Array gumbel(const Shape& shape, Dtype dtype, const Key& key, StreamOrDevice where) {
  const Draw draw("gumbel", shape, key, where);
  draw.require_floating(dtype);
  return draw.gumbel(dtype);
}

Array laplace(const Shape& shape, Dtype dtype, double mean, double scale, const Key& key,
              StreamOrDevice s) {
  const Draw draw("laplace", shape, key, s);
  draw.require_floating(dtype);
  const Array u = draw.signed_unit();
  const Array values = astype(multiply(sign(u, s), log1p(negative(abs(u, s), s), s), s), dtype, s);
  return add(multiply(values, scale, s), mean, s);
}

Array randint(ArrayOrScalar low, ArrayOrScalar high, const Shape& shape, Dtype dtype,
              const Key& key, StreamOrDevice s) {
  const Draw draw("randint", shape, key, s);
  if (is_inexact(dtype))
    refuse("randint", "the dtype must be an integer or bool, not {}.", name_of(dtype));
  const Array values = floor(
      draw.between(draw.parameter(low, Dtype::Float32), draw.parameter(high, Dtype::Float32)), s);
  // The bounds are applied as integers, since a float32 may not hold them.
  const Dtype exact = dtype == Dtype::UInt64 ? dtype : Dtype::Int64;
  const Array below =
      minimum(astype(values, exact, s), subtract(draw.parameter(high, exact), 1, s), s);
  return astype(maximum(below, draw.parameter(low, exact), s), dtype, s);
}

Array bernoulli(ArrayOrScalar p, const std::optional<Shape>& shape, const Key& key,
                StreamOrDevice s) {
  const Draw draw("bernoulli", shape ? *shape : shape_of(p), key, s);
  if (!is_floating(p.dtype()))
    refuse("bernoulli", "the probability must be a float, not {}.", name_of(p.dtype()));
  // The float after 2^32, so that a probability of 1 is certain.
  const Array limit = multiply(draw.parameter(p, Dtype::Float32), 0x1.000002p32, s);
  return less(astype(draw.words(), Dtype::Float32, s), limit, s);
}

Array categorical(const Array& logits, int axis, const std::optional<Shape>& shape, const Key& key,
                  StreamOrDevice s) {
  constexpr std::string_view op = "categorical";
  axis = checked_axis(op, axis, logits.ndim());
  const Shape own = without_axis(logits.shape(), axis);
  const Shape& wanted = shape ? *shape : own;
  const std::int64_t classes = logits.shape(axis);
  if (logits.dtype() == Dtype::Complex64) refuse_dtype(op, logits.dtype());
  if (classes == 0)
    refuse(op, "there is no class along axis {} of shape {}.", axis, logits.shape());
  if (!broadcasts_to(own, wanted))
    refuse(op, "the distributions have shape {}, which does not broadcast to {}.", own, wanted);
  if (logits.size() == classes && !wanted.empty())
    return sample_one_distribution(logits, wanted, key, s);

  const int place = axis + static_cast<int>(wanted.size() - own.size());
  Shape noisy(wanted.begin(), wanted.begin() + place);
  noisy.push_back(classes);
  noisy.append(wanted.begin() + place, wanted.end());
  return argmax(add(Draw(op, noisy, key, s).gumbel(Dtype::Float32), logits, s), place, false, s);
}

Array categorical_samples(const Array& logits, int axis, std::int64_t count, const Key& key,
                          StreamOrDevice where) {
  axis = checked_axis("categorical", axis, logits.ndim());
  Shape shape = without_axis(logits.shape(), axis);
  shape.push_back(count);
  return categorical(expand_dims(logits, -1), axis, shape, key, where);
}

Array permutation(std::int64_t count, const Key& key, StreamOrDevice where) {
  return argsort(Draw("permutation", {count}, key, where).words(), 0, where);
}

Array permutation(const Array& a, int axis, const Key& key, StreamOrDevice where) {
  axis = checked_axis("permutation", axis, a.ndim());
  return take(a, permutation(a.shape(axis), key, where), axis, where);
}

}  // namespace ferrule::random

namespace ferrule::detail {

Array next_random_key(DeviceId device) {
  return random::key_source ? random::key_source() : make_constant(random::take_key(), {}, device);
}

RandomKeyScope::RandomKeyScope(std::function<Array()> source)
    : outer_(std::exchange(random::key_source, std::move(source))) {}
RandomKeyScope::~RandomKeyScope() { random::key_source = std::move(outer_); }

}  // namespace ferrule::detail
