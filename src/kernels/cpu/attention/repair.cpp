// Attention one key at a time, for the rare rows in which a hidden key may have left a NaN.
#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <limits>
#include <utility>

#include "kernels/cpu/attention/attention.h"
#include "kernels/cpu/support.h"
#include "kernels/launches/attention.h"

namespace ferrule::detail::cpu {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();

/// By the bits, in a loop that the compiler vectorizes.
template <typename T>
bool has_nan(const T* values, std::int64_t count) {
  using Bits = std::conditional_t<sizeof(T) == 2, std::int16_t, std::int32_t>;
  const auto limit = std::bit_cast<Bits>(T(infinity));
  Bits found = 0;
  for (std::int64_t i = 0; i < count; ++i)
    found |= static_cast<Bits>(limit -
                               (std::bit_cast<Bits>(values[i]) & std::numeric_limits<Bits>::max()));
  return found < 0;
}

template <typename T>
void attend(const AttentionJob& job, std::int64_t group, const Column& column) {
  const AttentionShape& shape = job.plan.shape;
  const AttentionLayout& layout = job.plan.layout;
  const auto row = [&](const std::byte* array, const AttentionLayout::Steps& steps,
                       std::int64_t key) {
    return reinterpret_cast<const T*>(array) + group / shape.key_heads * steps[0] +
           group % shape.key_heads * steps[1] + key * steps[2];
  };
  const T* const query = reinterpret_cast<const T*>(job.q) + column.q;
  float top = job.sinks != nullptr ? job.sinks[column.head] : -infinity;
  float total = top == -infinity ? 0 : 1;
  std::array<float, max_head_size> sums{};
  for (std::int64_t key = column.first_key; key < column.end_key; ++key) {
    const T* const features = row(job.k, layout.k, key);
    float dot = 0;
    for (std::int64_t i = 0; i < shape.key_size; ++i)
      dot += static_cast<float>(query[i]) * static_cast<float>(features[i]);
    std::array<float, 16> padded{dot * shape.score.scale};
    take_steps_in_column(job, column, {key, 1}, padded.data());
    const float score = padded[0];
    if (std::isnan(score)) return;  // The row is rightly NaN.
    if (score == -infinity) continue;
    const float higher = std::max(top, score);
    const float factor = std::exp(std::exchange(top, higher) - higher);
    const float weight = std::exp(score - top);
    total = total * factor + weight;
    const T* const values = row(job.v, layout.v, key);
    for (std::int64_t i = 0; i < shape.value_size; ++i)
      sums[i] = sums[i] * factor + weight * static_cast<float>(values[i]);
  }
  for (std::int64_t i = 0; i < shape.value_size; ++i)
    reinterpret_cast<T*>(job.out)[column.out + i] = T(total == 0 ? 0 : sums[i] / total);
}

template <typename T>
void repair(const AttentionJob& job) {
  const AttentionPlan& plan = job.plan;
  const std::int64_t size = plan.shape.value_size;
  const T* const out = reinterpret_cast<const T*>(job.out);
  std::atomic<bool> is_needed = false;
  parallel_ranges(plan.shape.rows() * size, 64 * 1024, [&](std::int64_t begin, std::int64_t end) {
    if (has_nan(out + begin, end - begin)) is_needed = true;
  });
  if (!is_needed) return;
  parallel_for(plan.shape.rows(), [&](std::int64_t row) {
    const Column column = locate_column(plan, row / plan.columns(), row % plan.columns());
    if (has_nan(out + column.out, size)) attend<T>(job, row / plan.columns(), column);
  });
}

}  // namespace

void repair_attention(const AttentionJob& job) {
  visit_float(job.plan.shape.dtype, [&]<typename T>(std::type_identity<T>) { repair<T>(job); });
}

}  // namespace ferrule::detail::cpu
