// The user's ops that are a linear recurrence: their checks, dtypes and masks.
#include "ferrule/fast.h"
#include "ferrule/ops.h"
#include "ops/checks.h"
#include "ops/recurrence/recurrence.h"
#include "runtime/device_scope.h"

namespace ferrule::fast {

using namespace detail;

namespace {

using In = RecurrenceOperand;

/// What the three ops have in common. Its errors use the op's own names for q, k and v.
class Layer {
 public:
  Layer(std::string_view op, std::array<std::string_view, 3> names, const Array& q, const Array& k,
        const Array& v)
      : op_(op), q_(q), k_(k), v_(v) {
    if (q.ndim() != 4 || v.ndim() != 4 || q.shape(2) == 0 || v.shape(2) % q.shape(2) != 0) {
      refuse(op,
             "{0} and {1} need four axes, and {1} a multiple of the heads of {0}, but have shapes "
             "{2} and {3}.",
             names[0], names[2], q.shape(), v.shape());
    }
    require(names[1], k, q.shape());
    require(names[2], v, {q.shape(0), q.shape(1), v.shape(2), v.shape(3)});
    dtype_ = inexact_dtype(promote_types(promote_types(q.dtype(), k.dtype()), v.dtype()));
    if (dtype_ == Dtype::Complex64) refuse(op, "it takes no complex numbers.");
  }

  void require(std::string_view name, const Array& a, const Shape& shape) const {
    if (a.shape() != shape)
      refuse(op_, "{} must have shape {}, but has {}.", name, shape, a.shape());
  }

  [[nodiscard]] Array widened(const Array& a) const { return astype(a, working_dtype(dtype_)); }

  /// A number for each head at each position, with the last axis that a node wants.
  [[nodiscard]] Array by_head(std::string_view name, const Array& a) const {
    require(name, a, {v_.shape(0), v_.shape(1), v_.shape(2)});
    return expand_dims(widened(a), 3);
  }

  /// One for each head, or for each of a head's channels.
  [[nodiscard]] std::pair<Array, RecurrenceGate> gate(const Array& decay) const {
    if (decay.ndim() != 4) return {by_head("gamma", decay), RecurrenceGate::Head};
    require("gamma", decay, {v_.shape(0), v_.shape(1), v_.shape(2), q_.shape(3)});
    return {widened(decay), RecurrenceGate::Channel};
  }

  [[nodiscard]] std::pair<Array, Array> run(RecurrenceRule rule,
                                            const std::pair<Array, RecurrenceGate>& gate,
                                            const Array& rate, const std::optional<Array>& state,
                                            const std::optional<Array>& mask,
                                            const Arrays& factors = {}) const {
    Arrays operands{astype(q_, dtype_), astype(k_, dtype_), astype(v_, dtype_), gate.first, rate,
                    first_state(state)};
    for (const Array& factor : factors) operands.push_back(astype(factor, dtype_));
    if (mask) {
      require("the mask", *mask, {q_.shape(0), q_.shape(1)});
      // What is masked may hold anything, so a rate of 0 would not do.
      const Array is_kept = expand_dims(astype(*mask, Dtype::Bool), {2, 3});
      for (std::size_t i = 0; i < operands.size(); ++i) {
        if (i != In::state && (i != In::decay || gate.second != RecurrenceGate::Selective))
          operands[i] = where(is_kept, operands[i], i == In::decay ? 1 : 0);
      }
    }
    return recurrence(operands, rule, gate.second);
  }

 private:
  [[nodiscard]] Array first_state(const std::optional<Array>& given) const {
    const Shape shape{v_.shape(0), v_.shape(2), v_.shape(3), q_.shape(3)};
    if (!given) return broadcast_to(zeros({shape[3]}, working_dtype(dtype_)), shape);
    require("the state", *given, shape);
    return widened(*given);
  }

  std::string_view op_;
  Array q_;
  Array k_;
  Array v_;
  Dtype dtype_ = Dtype::Float32;
};

}  // namespace

std::pair<Array, Array> gated_delta_update(const Array& q, const Array& k, const Array& v,
                                           const Array& decay, const Array& rate,
                                           const std::optional<Array>& state,
                                           const std::optional<Array>& mask, StreamOrDevice where) {
  const DeviceScope scope(where);
  const Layer layer("gated_delta_update", {"q", "k", "v"}, q, k, v);
  return layer.run(RecurrenceRule::Delta, layer.gate(decay), layer.by_head("beta", rate), state,
                   mask);
}

std::pair<Array, Array> gated_linear_attention(const Array& q, const Array& k, const Array& v,
                                               const Array& decay,
                                               const std::optional<Array>& state,
                                               const std::optional<Array>& mask,
                                               const std::optional<LowRank>& low_rank,
                                               StreamOrDevice where) {
  const DeviceScope scope(where);
  const Layer layer("gated_linear_attention", {"q", "k", "v"}, q, k, v);
  const Array rate = broadcast_to(layer.widened(ones({})), {v.shape(0), v.shape(1), v.shape(2), 1});
  if (!low_rank) return layer.run(RecurrenceRule::Additive, layer.gate(decay), rate, state, mask);
  const Arrays factors{low_rank->first, low_rank->second};
  for (const Array& factor : factors) layer.require("each of low_rank", factor, k.shape());
  return layer.run(RecurrenceRule::LowRank, layer.gate(decay), rate, state, mask, factors);
}

std::pair<Array, Array> state_space_scan(const Array& x, const Array& step, const Array& a,
                                         const Array& b, const Array& c,
                                         const std::optional<Array>& state,
                                         const std::optional<Array>& mask, StreamOrDevice where) {
  const DeviceScope scope(where);
  const Layer layer("state_space_scan", {"C", "B", "x"}, c, b, x);
  const Array rate = layer.by_head("dt", step);
  const std::int64_t heads = x.shape(2);
  layer.require("A", a, a.ndim() == 2 ? Shape{heads, b.shape(3)} : Shape{heads});
  const Array exponents = layer.widened(a);
  return layer.run(RecurrenceRule::Additive,
                   a.ndim() == 2
                       ? std::pair(broadcast_to(exponents, {x.shape(0), 1, heads, b.shape(3)}),
                                   RecurrenceGate::Selective)
                       : std::pair(exp(rate * expand_dims(exponents, 1)), RecurrenceGate::Head),
                   rate, state, mask);
}

}  // namespace ferrule::fast
