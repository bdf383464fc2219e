// Random bits are an element-wise op, so they fuse into whatever uses them and take no memory.
//
// Each distribution is computed in the working dtype, and rounded once. Where float32 resolves it,
// the formula is MLX's, so a seed gives the same numbers.
#include "ferrule/random.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <random>

#include "base/threefry.h"
#include "ferrule/ops.h"
#include "graph/formula.h"
#include "graph/nodes.h"
#include "ops/checks.h"
#include "ops/elementwise/maps.h"
#include "ops/random_keys.h"
#include "runtime/device_scope.h"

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

/// The checks and the bits of one call. While it lives, its device is the default one.
class Draw {
 public:
  Draw(std::string_view op, const Shape& shape, const Key& key, StreamOrDevice where)
      : op_(op), shape_(shape), key_(key), scope_(where) {
    check_shape(op, shape);
    if (element_count(shape) > UINT32_MAX)
      refuse<SizeOverflow>(op, "one key gives fewer than 2^32 numbers, and the shape is {}.",
                           shape);
    if (key && (key->dtype() != Dtype::UInt32 || key->shape() != Shape{2})) {
      refuse(op, "a key is uint32 of shape (2), not {} of shape {}.", name_of(key->dtype()),
             key->shape());
    }
  }

  /// For the expansion of a Formula that `by_formula` made.
  Draw(std::span<const Array> inputs, DeviceId device)
      : shape_(inputs[1].shape()),
        key_(no_key),
        scope_(device),
        packed_key_(inputs[0]),
        is_expansion_(true) {}

  void require_floating(Dtype dtype) const {
    if (!is_floating(dtype)) refuse(op_, "the dtype must be a real float, not {}.", name_of(dtype));
  }

  [[nodiscard]] Array parameter(const ArrayOrScalar& value, Dtype dtype) const {
    if (!broadcasts_to(shape_of(value), shape_))
      refuse(op_, "a parameter of shape {} does not broadcast to the shape {}.", shape_of(value),
             shape_);
    return operand_as(value, dtype, default_device());
  }

  /// Those of each rank are independent. The first call moves the thread's state on, so it comes
  /// after the checks.
  [[nodiscard]] Array words(std::uint64_t rank = 0) {
    constexpr std::uint64_t golden_ratio = 0x9e3779b97f4a7c15;
    const DeviceId device = default_device();
    const std::int64_t count = element_count(shape_);
    const Array inputs[] = {
        rank == 0 ? packed_key() : packed_key() ^ (rank * golden_ratio),
        make_reshape(astype(make_iota(count, index_dtype(count), device), Dtype::UInt32), shape_,
                     device),
        make_constant(static_cast<std::uint32_t>(count), {}, device)};
    return make_map(MapOp::RandomWord, Dtype::UInt32, shape_, inputs, device);
  }

  /// From 0 up to 1, in float32 or float64.
  [[nodiscard]] Array unit(Dtype dtype) {
    static constexpr Formula formula{
        "uniform", [](std::span<const Array> inputs, const FormulaAttributes&, DeviceId device) {
          return Draw(inputs, device).unit(inputs[1].dtype());
        }};
    if (!is_expansion_) return by_formula(formula, dtype, {});
    const Array share = astype(words(), dtype) * 0x1p-32;
    if (dtype == Dtype::Float64) return share + astype(words(1) >> 11, dtype) * 0x1p-53;
    return minimum(share, 1 - 0x1p-24);
  }

  /// The same, but never 0.
  [[nodiscard]] Array positive_unit(Dtype dtype) {
    return maximum(unit(dtype), dtype == Dtype::Float64 ? 0x1p-54 : 0x1p-33);
  }

  /// Strictly between -1 and 1.
  [[nodiscard]] Array signed_unit(Dtype dtype) {
    return unit(dtype) * 2 - (1 - limits_of(dtype).epsilon / 2);
  }

  /// With a mean of 0, and in the dtype of the standard deviation.
  [[nodiscard]] Array normal(const Array& deviation) {
    static constexpr Formula formula{
        "normal", [](std::span<const Array> inputs, const FormulaAttributes&, DeviceId device) {
          Draw draw(inputs, device);
          return erfinv(draw.signed_unit(inputs[1].dtype())) * (inputs[2] * std::numbers::sqrt2);
        }};
    return by_formula(formula, deviation.dtype(), {&deviation, 1});
  }

  [[nodiscard]] Array gumbel(Dtype dtype) { return -log(-log(positive_unit(dtype))); }

  /// From 0 to `span`, in uint64: the whole part of (span + 1) times a fraction of several words.
  /// No two chances differ by more than 1 part in 2^32.
  [[nodiscard]] Array integers(const Array& span, int word_count) {
    const Array upper = span >> 32;
    const Array lower = (span & UINT32_MAX) + 1;
    Array carry = zeros({}, Dtype::UInt64);
    for (int rank = word_count; rank-- > 0;) {
      const Array word = astype(words(rank), Dtype::UInt64);
      carry = upper * word + (carry >> 32) + ((lower * word + (carry & UINT32_MAX)) >> 32);
    }
    return carry;
  }

 private:
  static inline const Key no_key;

  const Array& packed_key() {
    if (!packed_key_) packed_key_ = key_ ? packed(*key_) : next_random_key(default_device());
    return *packed_key_;
  }

  /// Its inputs are the key, a Constant like the result, and the parameters.
  Array by_formula(const Formula& formula, Dtype dtype, std::span<const Array> parameters) {
    const DeviceId device = default_device();
    SmallVector<Array, 3> inputs;
    inputs.push_back(packed_key());
    inputs.push_back(make_constant(Scalar(0).cast(dtype), shape_, device));
    inputs.append(parameters.begin(), parameters.end());
    return make_formula({&formula}, inputs, dtype, shape_, device);
  }

  static Array packed(const Array& key) {
    return astype(take(key, 0, 0), Dtype::UInt64) << 32 | astype(take(key, 1, 0), Dtype::UInt64);
  }

  std::string_view op_;
  Shape shape_;
  const Key& key_;
  DeviceScope scope_;
  std::optional<Array> packed_key_;
  bool is_expansion_ = false;
};

/// The bounds of a distribution. If both are numbers, the host chooses among formulas.
struct Bounds {
  Bounds(const ArrayOrScalar& first, const ArrayOrScalar& second)
      : are_numbers(first.array() == nullptr && second.array() == nullptr),
        low(first.scalar().as<double>()),
        high(second.scalar().as<double>()) {}

  bool are_numbers;
  double low;
  double high;
};

enum class Inclusion : std::uint8_t { Inclusive, Exclusive };

/// The last value of `dtype` that is not past `bound`, when going toward `side` (1 or -1).
Array last_within(const ArrayOrScalar& bound, Dtype dtype, int side, Inclusion inclusion) {
  // 5/8 of a relative step is more than half a step of the dtype, and less than one and a half.
  const double step = limits_of(dtype).epsilon * 0.625;
  const double least = limits_of(dtype).smallest();
  const double largest = limits_of(dtype).largest;
  if (bound.array() == nullptr) {
    const auto exact = bound.scalar().as<double>();
    double held = std::clamp(bound.scalar().cast(dtype).as<double>(), -largest, largest);
    if (inclusion == Inclusion::Exclusive || (held - exact) * side > 0)
      held -= side * std::max(std::abs(held) * step, least);
    return operand_as(held, dtype, default_device());
  }
  const Array& exact = *bound.array();
  if (inclusion == Inclusion::Inclusive && exact.dtype() == dtype) return exact;
  const Array held = astype(clip(astype(exact, dtype), -largest, largest), working_dtype(dtype));
  const Array next = held - stop_gradient(maximum(abs(held) * step, least)) * side;
  return astype(
      inclusion == Inclusion::Exclusive ? next : where((held - exact) * side > 0, next, held),
      dtype);
}

/// Rounds samples to `dtype`, and keeps them within bounds. If those cross, the lower one holds.
Array rounded_within(const Array& values, const ArrayOrScalar& low, const ArrayOrScalar& high,
                     Dtype dtype, Inclusion of_high) {
  return maximum(minimum(astype(values, dtype), last_within(high, dtype, 1, of_high)),
                 last_within(low, dtype, -1, Inclusion::Inclusive));
}

/// The standard normal's density over its upper tail, by Laplace's continued fraction.
Array normal_hazard(const Array& x) {
  Array fraction = x;
  for (int k = x.dtype() == Dtype::Float64 ? 20 : 8; k > 0; --k) fraction = x + k / fraction;
  return fraction;
}

/// From here on that fraction has all digits, and before it erf still has most.
double tail_start(Dtype dtype) { return dtype == Dtype::Float64 ? 5 : 3; }

/// The quantiles `u` of a standard normal between `near` and `far`, both in its upper tail.
/// Newton's method finds how far past `near` the tail's logarithm has fallen by the amount that `u`
/// asks.
Array tail_quantiles(const Array& near, const Array& far, const Array& u) {
  const Array first_hazard = normal_hazard(near);
  const auto fall = [&](const Array& past, const Array& hazard) {
    return past * (near + past * 0.5) + log(hazard / first_hazard);
  };
  // Nothing is left of the tail after so many deviations.
  const Array width = minimum(far - near, 32);
  const Array wanted = -log1p(u * expm1(-fall(width, normal_hazard(near + width))));
  Array past = wanted * 2 / (first_hazard + sqrt(square(first_hazard) + wanted * 2));
  for (int steps = u.dtype() == Dtype::Float64 ? 3 : 2; steps > 0; --steps) {
    const Array hazard = normal_hazard(near + past);
    past -= (fall(past, hazard) - wanted) / hazard;
  }
  return near + past;
}

/// Logits less their maximum, which is all that counts of them, in float32.
Array gaps_of(const Array& logits, int axis) {
  const Array x = astype(logits, working_dtype(logits.dtype()));
  const Array largest = max(x, axis, true);
  return astype(where(x == largest, 0, x - largest), Dtype::Float32);
}

/// From so many classes and so many samples of each distribution on, a sample searches by halves.
constexpr std::int64_t fewest_searched = 32;

/// One uniform number for each sample finds its class among the running totals. The classes lie
/// along the last axis, and the others broadcast to `shape`.
Array sample_by_totals(const Array& logits, const Shape& shape, const Key& key,
                       StreamOrDevice stream) {
  Draw draw("categorical", shape, key, stream);
  const std::int64_t classes = logits.shape(-1);
  Shape aligned = logits.shape();
  while (aligned.size() <= shape.size()) aligned.insert(aligned.begin(), 1);
  const Array weights = exp(gaps_of(reshape(logits, aligned), -1));
  const Array marks = expand_dims(draw.unit(Dtype::Float32), -1) * sum(weights, -1, true);
  // Rounding must never give a class that has no weight.
  Array starts = where(weights > 0, cumsum(weights, {.axis = -1, .inclusive = false}), INFINITY);
  if (std::min(classes, marks.size()) < fewest_searched)
    return max(where(starts <= marks, arange(classes, Dtype::UInt32), 0), -1);
  starts = cummin(starts, {.axis = -1, .reverse = true});
  Array found = zeros(marks.shape(), Dtype::UInt32);
  for (auto step = std::bit_floor(static_cast<std::uint32_t>(classes - 1)); step != 0; step /= 2) {
    const Array next = minimum(found + step, classes - 1);
    found = where(take_along_axis(starts, next, -1) <= marks, next, found);
  }
  return squeeze(found, -1);
}

Shape without_axis(const Shape& shape, int axis) {
  Shape rest(shape.begin(), shape.begin() + axis);
  rest.append(shape.begin() + axis + 1, shape.end());
  return rest;
}

}  // namespace

void seed(std::uint64_t value) {
  thread_state() = value;
  key_source = nullptr;  // A traced function that seeds itself draws the same at each call.
}
Array state() { return key(thread_state()); }
void set_state(const Array& key) {
  if (key.dtype() != Dtype::UInt32 || key.shape() != Shape{2})
    refuse("set_state", "a key is uint32 of shape (2), not {} of shape {}.", name_of(key.dtype()),
           key.shape());
  const std::vector<std::uint32_t> words = key.to_vector<std::uint32_t>();
  seed(std::uint64_t{words[0]} << 32 | words[1]);
}
Array key(std::uint64_t seed) {
  return {static_cast<std::uint32_t>(seed >> 32), static_cast<std::uint32_t>(seed)};
}
Array split(const Array& key, std::int64_t count, StreamOrDevice where) {
  return Draw("split", {count, 2}, key, where).words();
}

Array uniform(ArrayOrScalar low, ArrayOrScalar high, const Shape& shape, Dtype dtype,
              const Key& key, StreamOrDevice stream) {
  Draw draw("uniform", shape, key, stream);
  draw.require_floating(dtype);
  const Dtype working = working_dtype(dtype);
  const Array first = draw.parameter(low, working);
  const Array last = draw.parameter(high, working);
  Array u = draw.unit(working);
  const Bounds bounds(low, high);
  if (bounds.are_numbers && bounds.low == 0 && bounds.high == 1 && dtype == working) return u;
  const bool width_fits =
      bounds.are_numbers && std::abs(bounds.high - bounds.low) <= limits_of(working).largest;
  const Array values =
      width_fits ? (last - first) * u + first : ((last * 0.5 - first * 0.5) * u + first * 0.5) * 2;
  if (bounds.are_numbers && bounds.low >= bounds.high) return astype(values, dtype);
  const Array within = rounded_within(values, low, high, dtype, Inclusion::Exclusive);
  return bounds.are_numbers ? within : where(first < last, within, astype(values, dtype));
}

Array normal(const Shape& shape, Dtype dtype, std::optional<ArrayOrScalar> mean,
             std::optional<ArrayOrScalar> scale, const Key& key, StreamOrDevice stream) {
  Draw draw("normal", shape, key, stream);
  const bool is_complex = dtype == Dtype::Complex64;
  if (!is_complex) draw.require_floating(dtype);
  const Dtype working = working_dtype(dtype);
  const Array shift = draw.parameter(mean.value_or(0), working);
  const Array factor = draw.parameter(scale.value_or(1), working);
  const auto draw_pairs = [&] {
    Shape pairs = shape;
    pairs.push_back(2);
    const Array parts = erfinv(Draw("normal", pairs, key, stream).signed_unit(Dtype::Float32));
    return complex_from_parts(take(parts, 0, -1), take(parts, 1, -1), {});
  };
  const Array scaled = is_complex ? draw_pairs() * factor : draw.normal(factor);
  return astype(mean ? scaled + shift : scaled, dtype);
}

Array truncated_normal(ArrayOrScalar lower, ArrayOrScalar upper, const std::optional<Shape>& shape,
                       Dtype dtype, const Key& key, StreamOrDevice stream) {
  constexpr std::string_view op = "truncated_normal";
  Draw draw(op, shape ? *shape : common_shape(op, shape_of(lower), shape_of(upper)), key, stream);
  draw.require_floating(dtype);
  const Dtype working = working_dtype(dtype);
  const Array low = draw.parameter(lower, working);
  const Array high = draw.parameter(upper, working);
  const Array u = draw.unit(working);
  const double start = tail_start(working);
  const double below_one = 1 - limits_of(working).epsilon / 2;
  const auto in_the_middle = [&] {
    const Array first = erf(low / std::numbers::sqrt2);
    const Array share = (erf(high / std::numbers::sqrt2) - first) * u + first;
    return erfinv(clip(share, -below_one, below_one)) * std::numbers::sqrt2;
  };
  const auto in_a_tail = [&] {
    const Array is_left = high < 0;
    const Array near = maximum(where(is_left, -high, low), start);
    const Array size = tail_quantiles(near, maximum(where(is_left, -low, high), near),
                                      where(is_left, minimum(1 - u, below_one), u));
    return where(is_left, -size, size);
  };
  const Bounds bounds(lower, upper);
  const Array values = !bounds.are_numbers
                           ? where(maximum(low, -high) < start, in_the_middle(), in_a_tail())
                       : std::max(bounds.low, -bounds.high) < start ? in_the_middle()
                                                                    : in_a_tail();
  return rounded_within(values, lower, upper, dtype, Inclusion::Inclusive);
}

Array gumbel(const Shape& shape, Dtype dtype, const Key& key, StreamOrDevice where) {
  Draw draw("gumbel", shape, key, where);
  draw.require_floating(dtype);
  return astype(draw.gumbel(working_dtype(dtype)), dtype);
}

Array laplace(const Shape& shape, Dtype dtype, double mean, double scale, const Key& key,
              StreamOrDevice where) {
  Draw draw("laplace", shape, key, where);
  draw.require_floating(dtype);
  const Array u = draw.signed_unit(working_dtype(dtype));
  return astype(sign(u) * log1p(-abs(u)) * scale + mean, dtype);
}

Array randint(ArrayOrScalar low, ArrayOrScalar high, const Shape& shape, Dtype dtype,
              const Key& key, StreamOrDevice stream) {
  constexpr std::string_view op = "randint";
  // Up to here float32 has at least 128 numbers for each integer, and gives MLX's choice.
  constexpr double small = 0x1p16;
  Draw draw(op, shape, key, stream);
  if (is_inexact(dtype))
    refuse(op, "the dtype must be an integer or bool, not {}.", name_of(dtype));
  const Bounds bounds(low, high);
  const Dtype exact = dtype == Dtype::UInt64 ? dtype : Dtype::Int64;
  const Array from = draw.parameter(low, Dtype::Float32);
  const Array to = draw.parameter(high, Dtype::Float32);
  check_fits(op, low, dtype);
  // `high` itself may lie one past the dtype.
  const bool is_positive = high.array() == nullptr && bounds.high >= 1;
  const Scalar last_number = high.scalar().as<std::uint64_t>() - 1;
  if (is_positive) check_fits(op, last_number, dtype);
  const Array first = draw.parameter(low, exact);
  const Array end = draw.parameter(high, exact);
  const Array last = is_positive ? maximum(draw.parameter(last_number, exact), first)
                                 : where(end > first, end - 1, first);
  const auto in_float32 = [&] {
    return clip(astype(floor((to - from) * draw.unit(Dtype::Float32) + from), exact), first, last);
  };
  const auto in_integers = [&] {
    const Array span = astype(last - first, Dtype::UInt64);
    return astype(draw.integers(span, size_of(dtype) == 8 ? 3 : 2), exact) + first;
  };
  const Array values =
      !bounds.are_numbers ? where(maximum(abs(from), abs(to)) <= small, in_float32(), in_integers())
      : std::max(std::abs(bounds.low), std::abs(bounds.high)) <= small ? in_float32()
                                                                       : in_integers();
  return astype(values, dtype);
}

Array bernoulli(ArrayOrScalar p, const std::optional<Shape>& shape, const Key& key,
                StreamOrDevice where) {
  Draw draw("bernoulli", shape ? *shape : shape_of(p), key, where);
  if (!is_floating(p.dtype()))
    refuse("bernoulli", "the probability must be a float, not {}.", name_of(p.dtype()));
  // The float after 2^32, so that a probability of 1 is certain.
  const Array limit = draw.parameter(p, Dtype::Float32) * 0x1.000002p32;
  return astype(draw.words(), Dtype::Float32) < limit;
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
  const bool has_many_samples =
      std::min(classes, element_count(wanted) / std::max<std::int64_t>(element_count(own), 1)) >=
      fewest_searched;
  if ((logits.size() == classes && !wanted.empty()) || has_many_samples)
    return sample_by_totals(moveaxis(logits, axis, -1), wanted, key, s);

  const int place = axis + static_cast<int>(wanted.size() - own.size());
  Shape noisy(wanted.begin(), wanted.begin() + place);
  noisy.push_back(classes);
  noisy.append(wanted.begin() + place, wanted.end());
  Draw draw(op, noisy, key, s);
  return argmax(draw.gumbel(Dtype::Float32) + gaps_of(logits, axis), place);
}

Array categorical_samples(const Array& logits, int axis, std::int64_t count, const Key& key,
                          StreamOrDevice where) {
  axis = checked_axis("categorical", axis, logits.ndim());
  Shape shape = without_axis(logits.shape(), axis);
  shape.push_back(count);
  return categorical(expand_dims(logits, -1), axis, shape, key, where);
}

Array permutation(std::int64_t count, const Key& key, StreamOrDevice where) {
  Draw draw("permutation", {count}, key, where);
  if (count <= 1 << 16) return argsort(draw.words(), 0);
  // Among more words some are likely equal, and the stable sort would leave those in their order.
  return argsort(astype(draw.words(), Dtype::UInt64) << 32 | astype(draw.words(1), Dtype::UInt64),
                 0);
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
Array RandomKeyScope::outer_key(DeviceId device) const {
  return outer_ ? outer_() : make_constant(random::take_key(), {}, device);
}
RandomKeyScope::~RandomKeyScope() { random::key_source = std::move(outer_); }

}  // namespace ferrule::detail
