#include "kernels/cpu/conv/planar.h"

#include "base/cancellation.h"
#include "kernels/cpu/copy/copy.h"
#include "kernels/cpu/simd/targets.h"
#include "kernels/cpu/support.h"

#define HWY_TARGET_INCLUDE "kernels/cpu/conv/planar.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

/// So many vectors of pixels, or so many taps, meet up to `most_columns` columns in registers.
constexpr int together = 4;
constexpr int most_columns = vector_registers / 8;

/// A box of pixels, and the planes that it reads.
template <typename T>
struct Planes {
  Planes(const PlanarPlan& its_plan, const Phase& its_phase, std::int64_t index)
      : plan(its_plan), phase(its_phase), pixels(plan.pixels[index]) {
    Four taps{1, 1, 1, 1};
    for (int i = 0; i < 3; ++i) {
      const ConvolutionAxis& axis = phase.axes[i];
      pixels.size[i + 1] = std::min(pixels.size[i + 1], axis.output - pixels.first[i + 1]);
      taps[i] = std::max<std::int64_t>(axis.taps, 0);
      size[i] = pixels.size[i + 1] + std::max<std::int64_t>(taps[i] - 1, 0) * axis.dilation;
    }
    tap_count = volume(taps);
    list_offsets(taps,
                 {phase.axes[0].dilation * size[1] * size[2], phase.axes[1].dilation * size[2],
                  phase.axes[2].dilation, 0},
                 in_plane.data());
    list_offsets(taps, phase.tap_steps, in_weights.data());
  }

  /// Copies some channels, with the padding.
  void fill(const T* image, std::int64_t first_channel, std::int64_t count) const {
    const ConvolutionAxes& axes = phase.axes;
    const std::int64_t channels = plan.channels();
    const std::int64_t left = pixels.first[3] - axes[2].padding;
    const std::int64_t begin = std::clamp<std::int64_t>(-left, 0, size[2]);
    const std::int64_t end = std::clamp<std::int64_t>(axes[2].input - left, begin, size[2]);
    std::fill_n(inputs.data, count * inputs.stride, T{0});
    for (std::int64_t row = 0; row < size[0] * size[1] && begin < end; ++row) {
      const std::int64_t z = pixels.first[1] - axes[0].padding + row / size[1];
      const std::int64_t y = pixels.first[2] - axes[1].padding + row % size[1];
      if (z < 0 || z >= axes[0].input || y < 0 || y >= axes[1].input) continue;
      const std::int64_t pixel =
          ((pixels.first[0] * axes[0].input + z) * axes[1].input + y) * axes[2].input + left +
          begin;
      copy(inputs.data + row * size[2] + begin, {inputs.stride, 1},
           image + pixel * channels + first_channel, {1, channels}, {count, end - begin});
    }
  }

  /// Where a row of the box starts in the array that has its pixels.
  [[nodiscard]] std::int64_t start_of(std::int64_t row) const {
    return phase.first_pixel + dot(pixels.first, phase.pixel_steps) + row * phase.pixel_steps[2];
  }

  static void copy(T* to, TileStrides to_strides, const T* from, TileStrides from_strides,
                   TileSize tile) {
    copy_tile(reinterpret_cast<std::byte*>(to), to_strides,
              reinterpret_cast<const std::byte*>(from), from_strides, tile, sizeof(T));
  }

  const PlanarPlan& plan;
  const Phase& phase;
  Box pixels;
  std::array<std::int64_t, 3> size{};
  std::int64_t tap_count;
  std::array<std::int32_t, largest_box> in_plane;
  std::array<std::int64_t, largest_box> in_weights;
  /// A plane for each column, with rows as far apart as those of the inputs.
  Rows<T> outputs{reinterpret_cast<T*>(thread_workspace()), plan.plane_size};
  Rows<T> inputs = outputs.from(plan.columns());
};

/// Calls `visit.template operator()<Columns>(first)` for groups that cover `count` columns.
template <int Columns = most_columns, typename Visit>
HWY_INLINE void for_column_groups(std::int64_t count, const Visit& visit, std::int64_t first = 0) {
  for (; first + Columns <= count; first += Columns) visit.template operator()<Columns>(first);
  if constexpr (Columns > 1) for_column_groups<Columns - 1>(count, visit, first);
}

/// Goes along the planes as along one row. What it makes between the box's rows is never read.
template <int Columns, typename T>
HWY_NOINLINE void add_channels(const Planes<T>& planes, Rows<T> inputs, const T* weights,
                               std::int64_t channels, Rows<T> sums, bool is_first) {
  const std::int64_t length = (planes.pixels.size[2] - 1) * planes.size[2] + planes.pixels.size[3];
  const std::int64_t column_step = planes.plan.whole.column_step();
  for (std::int64_t first = 0; first < length; first += together * lanes<T>) {
    Vector<T> totals[Columns * together];
    FERRULE_UNROLL
    for (int i = 0; i < Columns * together; ++i)
      totals[i] =
          is_first ? splat(T{0}) : load(sums[i / together] + first + i % together * lanes<T>);
    for (std::int64_t channel = 0; channel < channels; ++channel) {
      for (std::int64_t tap = 0; tap < planes.tap_count; ++tap) {
        const T* x = inputs[channel] + first + planes.in_plane[tap];
        const T* w = weights + channel * planes.phase.tap_steps[3] + planes.in_weights[tap];
        FERRULE_UNROLL
        for (int i = 0; i < Columns * together; ++i) {
          totals[i] = hn::MulAdd(load(x + i % together * lanes<T>),
                                 splat(w[i / together * column_step]), totals[i]);
        }
      }
    }
    FERRULE_UNROLL
    for (int i = 0; i < Columns * together; ++i)
      store(totals[i], sums[i / together] + first + i % together * lanes<T>);
  }
}

template <typename T>
void convolve(const PlanarTask& task, std::int64_t index) {
  const Im2colPlan& whole = task.plan.whole;
  const Phase phase = whole.phase(index % whole.phases());
  const Planes<T> planes(task.plan, phase, index / whole.phases());
  if (std::ranges::min(planes.pixels.size) <= 0) return;
  for (std::int64_t first = 0; first < task.plan.channels(); first += task.plan.channels_at_once) {
    const std::int64_t end = std::min(first + task.plan.channels_at_once, task.plan.channels());
    planes.fill(reinterpret_cast<const T*>(task.first), first, end - first);
    for (std::int64_t channel = first, count = 0; channel < end; channel += count) {
      const std::int64_t group = channel / whole.channels();
      const std::int64_t own = channel % whole.channels();
      count = std::min(whole.channels() - own, end - channel);
      const T* weights =
          reinterpret_cast<const T*>(task.second) + phase.first_tap + own * phase.tap_steps[3];
      for_column_groups(whole.columns(), [&]<int Columns>(std::int64_t column) HWY_ATTR {
        add_channels<Columns>(planes, planes.inputs.from(channel - first),
                              weights + whole.first_weight(group, column), count,
                              planes.outputs.from(group * whole.columns() + column), own == 0);
      });
    }
  }
  for (std::int64_t row = 0; row < planes.pixels.size[2]; ++row) {
    planes.copy(reinterpret_cast<T*>(task.out) + planes.start_of(row), {1, phase.pixel_steps[3]},
                planes.outputs.data + row * planes.size[2], {planes.outputs.stride, 1},
                {task.plan.columns(), planes.pixels.size[3]});
  }
}

/// Adds to some taps of one channel. Only the box's own pixels take part, so that a NaN stays with
/// its taps.
template <int Columns, typename T>
HWY_NOINLINE void add_pixels(const Planes<T>& planes, const T* plane, Rows<T> cotangents,
                             std::int64_t first_tap, T* out) {
  const std::int64_t width = planes.pixels.size[3];
  const std::int64_t taps = std::min<std::int64_t>(together, planes.tap_count - first_tap);
  const T* under[together];
  for (int i = 0; i < together; ++i)
    under[i] = plane + planes.in_plane[first_tap + (i < taps ? i : 0)];
  Vector<T> totals[Columns * together];
  FERRULE_UNROLL
  for (int i = 0; i < Columns * together; ++i) totals[i] = splat(T{0});
  for (std::int64_t row = 0; row < planes.pixels.size[2]; ++row) {
    for (std::int64_t x = 0; x < width; x += lanes<T>) {
      const auto is_own = hn::FirstN(Tag<T>(), std::min(width - x, lanes<T>));
      const std::int64_t at = row * planes.size[2] + x;
      FERRULE_UNROLL
      for (int i = 0; i < Columns * together; ++i) {
        totals[i] =
            hn::MulAdd(hn::IfThenElseZero(is_own, load(under[i % together] + at)),
                       hn::IfThenElseZero(is_own, load(cotangents[i / together] + at)), totals[i]);
      }
    }
  }
  const std::int64_t depth = planes.plan.whole.column_step();
  FERRULE_UNROLL
  for (int i = 0; i < Columns * together; ++i) {
    if (i % together < taps)
      out[i / together * depth + planes.in_weights[first_tap + i % together]] += sum_of(totals[i]);
  }
}

template <typename T>
void correlate(const PlanarTask& task, std::int64_t part) {
  const PlanarPlan& plan = task.plan;
  const Im2colPlan& whole = plan.whole;
  const Phase phase = Im2colPlan(whole.shape.for_pass(ConvolutionPass::Forward)).phase(0);
  auto* const out = reinterpret_cast<T*>(task.out);
  std::fill_n(out, plan.columns() * whole.column_step(), T{0});
  const std::int64_t boxes = plan.pixels.count();
  for (std::int64_t box = boxes * part / plan.parts(); box < boxes * (part + 1) / plan.parts();
       ++box) {
    cancellation_point();
    const Planes<T> planes(plan, phase, box);
    for (std::int64_t row = 0; row < planes.pixels.size[2]; ++row) {
      planes.copy(planes.outputs.data + row * planes.size[2], {planes.outputs.stride, 1},
                  reinterpret_cast<const T*>(task.second) + planes.start_of(row),
                  {1, phase.pixel_steps[3]}, {task.plan.columns(), planes.pixels.size[3]});
    }
    for (std::int64_t channel = 0; channel < plan.channels(); ++channel) {
      const std::int64_t group = channel / whole.channels();
      const std::int64_t held = channel % plan.channels_at_once;
      if (held == 0) {
        planes.fill(reinterpret_cast<const T*>(task.first), channel,
                    std::min(plan.channels_at_once, plan.channels() - channel));
      }
      for (std::int64_t tap = 0; tap < planes.tap_count; tap += together) {
        for_column_groups(whole.columns(), [&]<int Columns>(std::int64_t column) HWY_ATTR {
          add_pixels<Columns>(planes, planes.inputs[held],
                              planes.outputs.from(group * whole.columns() + column), tap,
                              out + whole.first_weight(group, column) + channel % whole.channels());
        });
      }
    }
  }
}

}  // namespace

void convolve_planes(const PlanarTask& task, std::int64_t index) {
  (task.plan.whole.shape.dtype == Dtype::Float64 ? convolve<double> : convolve<float>)(task, index);
}

void correlate_planes(const PlanarTask& task, std::int64_t part) {
  (task.plan.whole.shape.dtype == Dtype::Float64 ? correlate<double> : correlate<float>)(task,
                                                                                         part);
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_DISPATCH(convolve_planes);
FERRULE_DISPATCH(correlate_planes);

namespace ferrule::detail::cpu {

PlanarPlan::PlanarPlan(const ConvolutionShape& shape) : whole(shape) {
  constexpr std::int64_t most_columns = 8;
  constexpr std::int64_t box_pixels = 1024;
  constexpr std::int64_t longest_run = 64;  // Of the vectors that are made together.
  const Four& size = whole.pixels.size;
  const bool has_strides =
      std::ranges::any_of(shape.axes, [](const auto& axis) { return axis.stride > 1; });
  if (is_half(shape.dtype) || whole.columns() > most_columns || columns() > 2 * most_columns ||
      (has_strides && !whole.is_backward()) || size[2] * size[3] < longest_run ||
      shape.count(&ConvolutionAxis::taps) > largest_box)
    return;
  const std::int64_t width =
      equal_piece(size[3], std::max<std::int64_t>(box_pixels / size[2], 128));
  pixels = {size, {1, 1, equal_piece(size[2], box_pixels / width), width}};
  double points = 1;
  for (int i = 0; i < 3; ++i) {
    const ConvolutionAxis& axis = shape.axes[i];
    const std::int64_t halo =
        (axis.taps - 1) * axis.dilation / (whole.is_backward() ? axis.stride : 1);
    points *= static_cast<double>(pixels.block[i + 1] + halo);
  }
  if (points > workspace_bytes) return;
  // An odd count of cache lines keeps the planes out of each other's sets.
  const auto item = static_cast<std::int64_t>(size_of(shape.dtype));
  const std::int64_t plane_bytes =
      (ceil_div<std::int64_t>((static_cast<std::int64_t>(points) + longest_run) * item,
                              line_bytes) |
       1) *
      line_bytes;
  plane_size = plane_bytes / item;
  channels_at_once = std::min(std::int64_t{16},
                              static_cast<std::int64_t>(workspace_bytes) / plane_bytes - columns());
}

}  // namespace ferrule::detail::cpu
#endif
