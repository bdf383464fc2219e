// What gives cuDNN's attention any mask, rows with no key, and sinks.
#pragma once

#include "ferrule/gpu/attention.h"

namespace ferrule::shader {

// The library's backward pass subtracts scores from their logsumexp, which goes wrong for huge
// ones. So a hidden key gets the first of these, and any other no less than the second.
constexpr float hidden_bias = -60000;
constexpr float lowest_bias = -30000;

/// A warp takes a row. If even its highest bias is far from 0, that is taken off them all, which
/// leaves the softmax as it is, and is exact for those near enough to have any weight.
template <typename T>
FERRULE_FUNCTION void mask_as_bias(Context context, NothingShared&, const uint8* mask, T* bias,
                                   const BiasParameters& sizes) {
  const int64 row = flat_thread_index<int64>(context) / warp_size;
  const int lane = context.thread_index().x % warp_size;
  if (row >= sizes.rows) return;
  const int64 head = row / sizes.queries;
  const int64 first = head / sizes.heads * sizes.mask_strides[0] +
                      head % sizes.heads * sizes.mask_strides[1] +
                      row % sizes.queries * sizes.mask_strides[2];
  const auto given = [&](int64 key) {
    return key < sizes.keys ? load_bias<T>(mask, first + key * sizes.mask_strides[3], sizes.masking)
                            : lowest<float>();
  };
  float peak = lowest<float>();
  for (int64 key = lane; key < sizes.keys; key += warp_size) peak = fmaxf(peak, given(key));
  for (int step = 1; step < warp_size; step *= 2)
    peak = fmaxf(peak, context.shuffle_xor(peak, step));
  const float shift = math::fabs(peak) > 1024 ? peak : 0;
  for (int64 key = lane; key < sizes.row_length; key += warp_size) {
    const float value = given(key);
    bias[row * sizes.row_length + key] = narrow<T>(
        value == lowest<float>() ? hidden_bias : op::Maximum::apply(value - shift, lowest_bias));
  }
}

/// A warp takes a row. It gives the sink its share, and zeroes the row if all its keys are hidden.
template <typename T>
FERRULE_FUNCTION void settle_rows(Context context, NothingShared&, const float* sinks,
                                  const T* cotangent, T* out, float* logsumexp, T* of_sinks,
                                  const SettleParameters& sizes) {
  const int64 row = flat_thread_index<int64>(context) / 32;
  const int lane = context.thread_index().x % 32;
  if (row >= sizes.rows) return;
  const int64 query = row % sizes.queries;
  const int64 head = row / sizes.queries % sizes.heads;
  const int64 item = row / sizes.queries / sizes.heads;
  const float level = logsumexp[row];
  const bool is_hidden = sizes.has_mask && level < (hidden_bias + lowest_bias) / 2;
  const float sink = sizes.has_sinks ? sinks[head] : lowest<float>();
  const float total =
      op::Maximum::apply(level, sink) + math::log1p(math::exp(-math::fabs(level - sink)));
  const float share = is_hidden ? 0.0F : math::exp(level - total);
  if (share == 1 && sizes.packed_row == 0) return;

  out += ((item * sizes.queries + query) * sizes.heads + head) * sizes.value_size;
  cotangent += item * sizes.cotangent_strides[0] + head * sizes.cotangent_strides[1] +
               query * sizes.cotangent_strides[2];
  float mean = 0;
  for (int i = lane; i < sizes.value_size; i += 32) {
    const float value = widen(out[i]) * share;
    out[i] = narrow<T>(value);
    if (sizes.packed_row != 0) mean += value * widen(cotangent[i]);
  }
  for (int step = 1; step < 32; step *= 2) mean += context.shuffle_xor(mean, step);
  if (lane == 0) logsumexp[row] = is_hidden ? -hidden_bias : total;
  const int64 term = head * sizes.queries + query;
  const bool is_last = term + 1 == sizes.heads * sizes.queries;
  if (sizes.packed_row != 0 && (lane == 0 || (is_last && term + lane < sizes.packed_length)))
    of_sinks[item * sizes.packed_row + term + lane] =
        narrow<T>(lane == 0 ? -math::exp(sink - total) * mean : 0.0F);
}

}  // namespace ferrule::shader
