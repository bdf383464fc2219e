#include "kernels/cpu/conv/depthwise.h"

#include "kernels/cpu/simd/targets.h"
#include "kernels/cpu/support.h"

#define HWY_TARGET_INCLUDE "kernels/cpu/conv/depthwise.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

/// The taps of one pixel that fall inside the input, as nested loops.
struct TapLoop {
  std::int64_t count;
  std::int64_t input_step;
  std::int64_t weight_step;
};
using TapLoops = std::array<TapLoop, 3>;

/// Several vectors are whole; a single one may have only `channels` lanes.
template <int Vectors, typename T>
HWY_INLINE void convolve_channels(const TapLoops& loops, const T* input, const T* weights, T* out,
                                  std::int64_t channels) {
  const std::int64_t count = Vectors == 1 ? channels : lanes<T>;
  Vector<T> sums[Vectors];
  FERRULE_UNROLL
  for (int i = 0; i < Vectors; ++i) sums[i] = hn::Zero(Tag<T>());
  for (std::int64_t d = 0; d < loops[0].count; ++d) {
    for (std::int64_t r = 0; r < loops[1].count; ++r) {
      const T* x = input + d * loops[0].input_step + r * loops[1].input_step;
      const T* w = weights + d * loops[0].weight_step + r * loops[1].weight_step;
      for (std::int64_t c = 0; c < loops[2].count;
           ++c, x += loops[2].input_step, w += loops[2].weight_step) {
        FERRULE_UNROLL
        for (int i = 0; i < Vectors; ++i)
          sums[i] = hn::MulAdd(load_up_to(x + i * lanes<T>, count),
                               load_up_to(w + i * lanes<T>, count), sums[i]);
      }
    }
  }
  FERRULE_UNROLL
  for (int i = 0; i < Vectors; ++i) store_up_to(sums[i], out + i * lanes<T>, count);
}

template <typename T>
void convolve_pixels(const ConvolutionShape& shape, const T* input, const T* weights, T* out,
                     std::int64_t begin, std::int64_t end) {
  const std::int64_t channels = shape.channels;
  TapLoops loops{};
  std::array<std::int64_t, 3> at{};  // The output's pixel, in the image `item`.
  std::int64_t item = begin;
  for (std::int64_t i = 2, input_step = channels, weight_step = channels; i >= 0; --i) {
    loops[i] = {0, input_step * shape.axes[i].dilation, weight_step};
    input_step *= shape.axes[i].input;
    weight_step *= shape.axes[i].taps;
    at[i] = item % shape.axes[i].output;
    item /= shape.axes[i].output;
  }
  for (std::int64_t index = begin; index < end; ++index) {
    std::int64_t pixel = item;  // The input's, under the first tap that is not in the padding.
    const T* w = weights;
    for (int i = 0; i < 3; ++i) {
      const auto [size, taps, output, stride, dilation, padding] = shape.axes[i];
      const std::int64_t place = at[i] * stride - padding;
      const std::int64_t first = place >= 0 ? 0 : std::min(taps, ceil_div(-place, dilation));
      const bool ends_inside = place + (taps - 1) * dilation < size;
      loops[i].count = (ends_inside ? taps : ceil_div(size - place, dilation)) - first;
      pixel = pixel * size + place + first * dilation;
      w += first * loops[i].weight_step;
    }
    int axis = 2;
    for (; axis >= 0 && ++at[axis] == shape.axes[axis].output; --axis) at[axis] = 0;
    if (axis < 0) ++item;
    const T* x = input + pixel * channels;
    T* y = out + index * channels;
    std::int64_t c = 0;
    for (; c + 4 * lanes<T> <= channels; c += 4 * lanes<T>)
      convolve_channels<4>(loops, x + c, w + c, y + c, 0);
    for (; c < channels; c += lanes<T>)
      convolve_channels<1>(loops, x + c, w + c, y + c, channels - c);
  }
}

}  // namespace

void convolve_depthwise(const ConvolutionShape& shape, const std::byte* input,
                        const std::byte* weights, std::byte* out, std::int64_t begin,
                        std::int64_t end) {
  visit_real(shape.dtype, [&]<typename T>(std::type_identity<T>) {
    convolve_pixels(shape, reinterpret_cast<const T*>(input), reinterpret_cast<const T*>(weights),
                    reinterpret_cast<T*>(out), begin, end);
  });
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_DISPATCH(convolve_depthwise);
#endif
