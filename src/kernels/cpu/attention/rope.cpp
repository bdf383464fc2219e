// Rotary position embedding. A position's sines and cosines are computed once for all heads.
#include <array>
#include <cmath>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/simd/targets.h"
#include "kernels/cpu/support.h"
#include "kernels/launches/rope.h"

#define HWY_TARGET_INCLUDE "kernels/cpu/attention/rope.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd/math-inl.h"

#ifndef FERRULE_CPU_ROPE_PLAN
#define FERRULE_CPU_ROPE_PLAN
namespace ferrule::detail::cpu {

/// The arguments are this, the input, the output, and any frequencies and offsets.
struct RopePlan {
  Dtype dtype;
  bool interleaved;
  float log_step;  ///< The logarithm of the ratio between neighbouring frequencies.
  float scale;
  std::int64_t offset;
  std::int64_t pairs;
  std::array<std::int64_t, 4> shape;
  std::array<std::int64_t, 3> strides;
  bool has_frequencies;
  std::size_t offset_bytes;  ///< 0 if there are no offsets.
  std::int64_t offset_step;
};

}  // namespace ferrule::detail::cpu
#endif

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

struct Turn {
  Floats cosine;
  Floats sine;

  [[nodiscard]] HWY_INLINE Floats first(Floats x, Floats y) const {
    return hn::Sub(hn::Mul(x, cosine), hn::Mul(y, sine));
  }
  [[nodiscard]] HWY_INLINE Floats second(Floats x, Floats y) const {
    return hn::Add(hn::Mul(x, sine), hn::Mul(y, cosine));
  }
};

HWY_INLINE Turn turn_of(const RopePlan& plan, const float* frequencies, std::int64_t position,
                        std::int64_t pair) {
  const Floats inverse =
      frequencies != nullptr
          ? hn::IfThenElseZero(
                hn::FirstN(float_tag, std::min(plan.pairs - pair, lanes<float>)),
                hn::Div(splat(1.0F), load_up_to(frequencies + pair, plan.pairs - pair)))
          : math::exp(
                hn::Mul(hn::Iota(float_tag, static_cast<float>(pair)), splat(-plan.log_step)));
  const Floats angle =
      hn::Mul(splat(static_cast<float>(plan.offset + position) * plan.scale), inverse);
  return {math::cos(angle), math::sin(angle)};
}

/// Turns up to a vector's worth of one row's pairs, from `pair` on.
template <typename T>
HWY_INLINE void rotate(const RopePlan& plan, const Turn& turn, std::int64_t pair, const T* in,
                       T* out) {
  const std::int64_t left = plan.pairs - pair;
  if (!plan.interleaved) {
    const Floats x = load_up_to(in + pair, left);
    const Floats y = load_up_to(in + plan.pairs + pair, left);
    store_up_to(turn.first(x, y), out + pair, left);
    store_up_to(turn.second(x, y), out + plan.pairs + pair, left);
    return;
  }
  const Floats lower = load_up_to(in + 2 * pair, 2 * left);
  const Floats upper = load_up_to(in + 2 * pair + lanes<float>, 2 * left - lanes<float>);
  const Floats x = hn::ConcatEven(float_tag, upper, lower);
  const Floats y = hn::ConcatOdd(float_tag, upper, lower);
  HWY_ALIGN float turned[2 * lanes<float>];
  hn::StoreInterleaved2(turn.first(x, y), turn.second(x, y), float_tag, turned);
  convert_run(turned, out + 2 * pair, 2 * std::min(left, lanes<float>));
}

std::int64_t offset_of(const Launch& launch, std::int64_t item) {
  const auto& plan = launch.value<RopePlan>(0);
  const std::size_t last = launch.args.size() - 1;
  if (plan.offset_bytes == 0) return 0;
  return plan.offset_bytes == 4 ? launch.pointer<const std::int32_t>(last)[item * plan.offset_step]
                                : launch.pointer<const std::int64_t>(last)[item * plan.offset_step];
}

template <typename T>
void rotate_positions(const Launch& launch, std::int64_t begin, std::int64_t end) {
  const auto& plan = launch.value<RopePlan>(0);
  const float* frequencies = plan.has_frequencies ? launch.pointer<const float>(3) : nullptr;
  const auto [batch, heads, positions, features] = plan.shape;
  for (std::int64_t index = begin; index < end; ++index) {
    const std::int64_t item = index / positions;
    const std::int64_t position = index % positions;
    const Rows<const T> in{
        launch.pointer<const T>(1) + item * plan.strides[0] + position * plan.strides[2],
        plan.strides[1]};
    const Rows<T> out{launch.pointer<T>(2) + (item * heads * positions + position) * features,
                      positions * features};
    for (std::int64_t pair = 0; pair < plan.pairs; pair += lanes<float>) {
      const Turn turn = turn_of(plan, frequencies, offset_of(launch, item) + position, pair);
      for (std::int64_t head = 0; head < heads; ++head)
        rotate(plan, turn, pair, in[head], out[head]);
    }
    const std::int64_t rotated = 2 * plan.pairs;
    for (std::int64_t head = 0; head < heads && rotated < features; ++head) {
      std::memmove(out[head] + rotated, in[head] + rotated, (features - rotated) * sizeof(T));
    }
  }
}

}  // namespace

void run_rope(const Launch& launch) {
  const auto& plan = launch.value<RopePlan>(0);
  const auto [batch, heads, positions, features] = plan.shape;
  const auto rotate_range = visit_float(
      plan.dtype, []<typename T>(std::type_identity<T>) { return &rotate_positions<T>; });
  parallel_ranges(batch * positions, 16 * 1024 / (heads * features),
                  [&](std::int64_t begin, std::int64_t end) { rotate_range(launch, begin, end); });
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::detail::cpu {

HWY_EXPORT(run_rope);

void CpuKernels::rope(Encoder& encoder, const RopeLaunch& launch) const {
  static const auto& pipelines = *new PipelinesByDtype("rope", [](const Launch& bound) {
    HWY_DYNAMIC_DISPATCH(run_rope)(bound);
  });
  const Shape& shape = launch.shape;
  const Strides& strides = launch.input.strides;
  const std::int64_t pairs = launch.rotated / 2;
  const double log_base = launch.frequencies ? 0 : std::log(static_cast<double>(launch.base));
  const RopePlan plan{launch.dtype,
                      launch.interleaved,
                      static_cast<float>(log_base / static_cast<double>(pairs)),
                      launch.scale,
                      launch.offset,
                      pairs,
                      {shape[0], shape[1], shape[2], shape[3]},
                      {strides[0], strides[1], strides[2]},
                      launch.frequencies.has_value(),
                      launch.offsets ? size_of(launch.offsets->dtype) : 0,
                      launch.offsets ? launch.offsets->step : 0};
  SmallVector<Arg, 5> args{Arg::value(plan), launch.input.data.read(), launch.out.write()};
  if (launch.frequencies) args.push_back(launch.frequencies->read());
  if (launch.offsets) args.push_back(launch.offsets->data.read());
  const Work work{product(2, element_count(shape), size_of(launch.dtype)),
                  product(6, shape[0], shape[1], shape[2], pairs)};
  encoder.commands().dispatch(pipelines[launch.dtype], {}, {}, {args.data(), args.size()}, work);
}

}  // namespace ferrule::detail::cpu
#endif
