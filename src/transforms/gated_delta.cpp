// The gated delta rule of Yang et al. (2024), as a scan over the positions.
#include "ferrule/fast.h"
#include "ferrule/ops.h"
#include "ferrule/transforms.h"
#include "ops/checks.h"
#include "runtime/device_scope.h"

namespace ferrule::fast {

using namespace detail;

namespace {

constexpr std::string_view op = "gated_delta_update";

void require_shape(std::string_view name, const Array& a, const Shape& shape) {
  if (a.shape() != shape) refuse(op, "{} must have shape {}, but has {}.", name, shape, a.shape());
}

/// Takes the state, and one position's q, k, v, decay, rate and any mask, which all broadcast to
/// it.
Arrays step(const Arrays& in) {
  const Array decayed = in[0] * in[4];
  const Array correction = (in[3] - sum(decayed * in[2], -1, true)) * in[5];
  const Array state = decayed + correction * in[2];
  const Array output = sum(state * in[1], -1, true);
  if (in.size() == 6) return {state, output};
  return {where(in[6], state, in[0]), where(in[6], output, 0)};
}

}  // namespace

std::pair<Array, Array> gated_delta_update(const Array& q, const Array& k, const Array& v,
                                           const Array& decay, const Array& rate,
                                           const std::optional<Array>& state,
                                           const std::optional<Array>& mask, StreamOrDevice where) {
  const DeviceScope scope(where);
  if (q.ndim() != 4 || v.ndim() != 4 || q.shape(2) == 0 || v.shape(2) % q.shape(2) != 0) {
    refuse(op,
           "q and v need four axes, and v a multiple of the heads of q, but have shapes {} and {}.",
           q.shape(), v.shape());
  }
  const std::int64_t batch = q.shape(0);
  const std::int64_t length = q.shape(1);
  const std::int64_t key_size = q.shape(3);
  const std::int64_t heads = v.shape(2);
  const Shape state_shape{batch, heads, v.shape(3), key_size};
  require_shape("k", k, q.shape());
  require_shape("v", v, {batch, length, heads, v.shape(3)});
  require_shape(
      "gamma", decay,
      decay.ndim() == 4 ? Shape{batch, length, heads, key_size} : Shape{batch, length, heads});
  require_shape("beta", rate, {batch, length, heads});
  if (state) require_shape("the state", *state, state_shape);
  if (mask) require_shape("the mask", *mask, {batch, length});

  const auto by_position = [](const Array& a, const Axes& new_axes) {
    return swapaxes(expand_dims(astype(a, Dtype::Float32), new_axes), 0, 1);
  };
  const std::int64_t repeats = heads / q.shape(2);
  Arrays sequences{by_position(repeat(q, repeats, 2), {3}), by_position(repeat(k, repeats, 2), {3}),
                   by_position(v, {4}),
                   by_position(decay, decay.ndim() == 4 ? Axes{3} : Axes{3, 4}),
                   by_position(rate, {3, 4})};
  if (mask) sequences.push_back(by_position(*mask, {2, 3, 4}));
  const Scanned found =
      scan(step, {state ? astype(*state, Dtype::Float32) : zeros(state_shape)}, sequences);
  const Dtype dtype = inexact_dtype(promote_types(promote_types(q.dtype(), k.dtype()), v.dtype()));
  return {astype(swapaxes(squeeze(found.outputs[0], -1), 0, 1), dtype), found.carry[0]};
}

}  // namespace ferrule::fast
