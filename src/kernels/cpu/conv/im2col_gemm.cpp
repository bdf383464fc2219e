// The tasks of a convolution and of its gradients. See Note [im2col].
#include "base/cancellation.h"
#include "kernels/cpu/conv/im2col.h"
#include "kernels/cpu/simd/targets.h"
#include "kernels/launches/convolution.h"

#define HWY_TARGET_INCLUDE "kernels/cpu/conv/im2col_gemm.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/conv/im2col-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

/// Some columns of one group.
struct Columns {
  Columns(const Im2colPlan& plan, std::int64_t index)
      : group(index / plan.column_blocks() % plan.shape.groups),
        first(index % plan.column_blocks() * plan.block_columns),
        count(std::min(plan.block_columns, plan.columns() - first)),
        overall(group * plan.columns() + first),
        rest(index / plan.column_blocks() / plan.shape.groups) {}

  std::int64_t group;
  std::int64_t first;
  std::int64_t count;
  std::int64_t overall;  ///< The first, among those of all groups.
  std::int64_t rest;     ///< What is left of the index.
};

template <typename T>
Image<T> image_of(const Im2colTask& task, std::int64_t group, const ConvolutionAxes& axes) {
  const Im2colPlan& plan = task.plan;
  return {reinterpret_cast<const T*>(task.first) + group * plan.channels(),
          plan.shape.groups * plan.channels(), axes};
}

/// Packs a box of an array whose last axis runs along k. The axes before it join that where they
/// can.
template <typename Format>
void pack_box(Lines<typename Format::Element> lines, Four size, const Four& steps,
              const Panels<typename Format::Word>& panels) {
  for (int axis = 2; axis >= 0 && size[3] % Format::per_word == 0; --axis) {
    if (size[axis] > 1 && steps[axis] != size[3] * steps[3]) break;
    size[3] *= std::exchange(size[axis], 1);
  }
  lines.k_stride = steps[3];
  lines.depth = std::exchange(size[3], 1);
  std::array<std::int64_t, largest_box> runs;
  list_offsets(size, steps, runs.data());
  const auto* const corner = lines.data;
  for (std::int64_t run = 0; run < volume(size); ++run) {
    lines.data = corner + runs[run];
    pack_columns<Format>(lines, packed_columns<typename Format::Word>(lines.count),
                         panels.from(run * ceil_div(lines.depth, Format::per_word)));
  }
}

template <typename Format>
void convolve(const Im2colTask& task, std::int64_t index) {
  using T = typename Format::Element;
  using Word = typename Format::Word;
  const Im2colPlan& plan = task.plan;
  const Phase phase = plan.phase(index % plan.phases());
  const Columns columns(plan, index / plan.phases());
  Box pixels = plan.pixels[columns.rest];
  Grid tap_boxes = plan.taps;
  for (int i = 0; i < 3; ++i) {
    pixels.size[i + 1] = std::min(pixels.size[i + 1], phase.axes[i].output - pixels.first[i + 1]);
    tap_boxes.size[i] = phase.axes[i].taps;
  }
  T* const out = reinterpret_cast<T*>(task.out) + phase.first_pixel +
                 dot(pixels.first, phase.pixel_steps) + columns.overall;
  std::array<std::int64_t, largest_box> places;
  list_offsets(pixels.size, phase.pixel_steps, places.data());
  const std::int64_t boxes = volume(pixels.size) > 0 ? tap_boxes.count() : 0;
  for (std::int64_t i = 0; boxes == 0 && i < volume(pixels.size); ++i)
    std::fill_n(out + places[i], columns.count, T(0.0F));

  const std::int64_t column_step = plan.column_step();
  const T* const weights = reinterpret_cast<const T*>(task.second) + phase.first_tap +
                           plan.first_weight(columns.group, columns.first);
  const Rows<Word> sums{reinterpret_cast<Word*>(task.sums), plan.block_columns};
  const bool is_direct = plan.sum_bytes == 0;
  for (std::int64_t box = 0; box < boxes; ++box) {
    cancellation_point();
    const Box taps = tap_boxes[box];
    const InputTile input_tile(phase.axes, pixels.size, taps.size, Format::per_word);
    const Four words{taps.size[0], taps.size[1], taps.size[2], input_tile.width};
    const Panels<Word> panels = workspace_panels<Word>(volume(words));
    pack_box<Format>({weights + dot(taps.first, phase.tap_steps), column_step, 0, columns.count, 0},
                     taps.size, phase.tap_steps, panels);
    auto* const copy = reinterpret_cast<Word*>(task.input_tile);
    copy_input_tile<Format>(image_of<T>(task, columns.group, phase.axes), pixels, taps, input_tile,
                            copy);
    multiply_windows<ArithmeticOf<Format>, Word>(
        copy, TileOffsets(pixels.size, input_tile.pixel_steps).list(),
        TileOffsets(words, input_tile.tap_steps).list(), panels, columns.count, box > 0,
        [&](std::int64_t i) {
          return is_direct ? reinterpret_cast<Word*>(out + places[i]) : sums[i];
        },
        [&](std::int64_t first, std::int64_t count) HWY_ATTR {
          for (std::int64_t i = first; !is_direct && box + 1 == boxes && i < first + count; ++i)
            convert_run(sums[i], out + places[i], columns.count);
        });
  }
}

/// Calls `visit(taps, sums)` for a tile's boxes of taps from `begin` to `end`.
template <typename Word, typename Visit>
void for_tap_boxes(const Im2colTask& task, const Columns& columns, std::int64_t begin,
                   std::int64_t end, const Visit& visit) {
  const Im2colPlan& plan = task.plan;
  const std::int64_t first = columns.rest * plan.tap_boxes_per_tile;
  const Rows<Word> sums{reinterpret_cast<Word*>(task.sums), plan.block_columns};
  for (std::int64_t i = begin; i < std::min(end, plan.taps.count() - first); ++i)
    visit(plan.taps[first + i], sums.from(i * volume(plan.taps.block)));
}

template <typename T>
void correlate(const Im2colTask& task, std::int64_t tile, std::int64_t part) {
  using Word = Wide<T>;
  const Im2colPlan& plan = task.plan;
  const ConvolutionShape& shape = plan.shape;
  const Columns columns(plan, tile);
  const Four steps = dense_steps(plan.pixels.size, shape.filters);
  const T* const cotangent = reinterpret_cast<const T*>(task.second) + columns.overall;
  auto* const copy = reinterpret_cast<Word*>(task.input_tile);
  const std::int64_t first = plan.pixels.count() * part / plan.parts;
  for (std::int64_t box = first; box < plan.pixels.count() * (part + 1) / plan.parts; ++box) {
    cancellation_point();
    const Box pixels = plan.pixels[box];
    const Panels<Word> panels = workspace_panels<Word>(volume(pixels.size));
    pack_box<Widened<T>>({cotangent + dot(pixels.first, steps), 1, 0, columns.count, 0},
                         pixels.size, steps, panels);
    for_tap_boxes<Word>(task, columns, 0, plan.tap_boxes_per_tile,
                        [&](const Box& taps, Rows<Word> sums) HWY_ATTR {
                          const InputTile input_tile(shape.axes, pixels.size, taps.size, 1);
                          copy_input_tile<Widened<T>>(image_of<T>(task, columns.group, shape.axes),
                                                      pixels, taps, input_tile, copy);
                          multiply_windows<MultiplyAdd, Word>(
                              copy, TileOffsets(taps.size, input_tile.tap_steps).list(),
                              TileOffsets(pixels.size, input_tile.pixel_steps).list(), panels,
                              columns.count, box > first, [&](std::int64_t i) { return sums[i]; },
                              [](std::int64_t, std::int64_t) {});
                        });
  }
}

template <typename T>
void join(const Im2colTask& task, std::int64_t tile, std::int64_t box) {
  using Word = Wide<T>;
  const Im2colPlan& plan = task.plan;
  const Columns columns(plan, tile);
  constexpr std::int64_t transposed_columns = 16;
  static_assert(transposed_columns * largest_box * sizeof(Word) <= workspace_bytes);
  const Four steps = dense_steps(plan.taps.size, 1);
  const std::int64_t depth = plan.shape.depth();
  const auto part_words = static_cast<std::int64_t>(plan.sum_bytes / sizeof(Word));
  T* const out = reinterpret_cast<T*>(task.out) + columns.overall * depth;
  for_tap_boxes<Word>(task, columns, box, box + 1, [&](const Box& taps, Rows<Word> sums) HWY_ATTR {
    const std::int64_t rows = volume(taps.size);
    for (std::int64_t part = 1; part < plan.parts; ++part) {
      for (std::int64_t row = 0; row < rows; ++row) {
        for (Word* to = sums[row]; to < sums[row] + columns.count; to += lanes<Word>)
          store(hn::Add(load(to), load(to + part * part_words)), to);
      }
    }
    const Rows<Word> transposed{reinterpret_cast<Word*>(thread_workspace()), rows};
    const Four runs{taps.size[0], taps.size[1], taps.size[2], 1};
    std::array<std::int64_t, largest_box> places;
    list_offsets(runs, steps, places.data());
    for (std::int64_t first = 0; first < columns.count; first += transposed_columns) {
      const std::int64_t count = std::min(transposed_columns, columns.count - first);
      copy_tile(thread_workspace(), {rows, 1},
                reinterpret_cast<const std::byte*>(sums.data + first), {1, sums.stride},
                {count, rows}, sizeof(Word));
      for (std::int64_t i = 0; i < count; ++i) {
        T* const filter = out + (first + i) * depth + dot(taps.first, steps);
        for (std::int64_t run = 0; run < volume(runs); ++run)
          convert_run(transposed[i] + run * taps.size[3], filter + places[run], taps.size[3]);
      }
    }
  });
}

}  // namespace

void convolve_box(const Im2colTask& task, std::int64_t index) {
  visit_format(task.plan.shape.dtype,
               [&]<typename Format>(std::type_identity<Format>) { convolve<Format>(task, index); });
}

void correlate_part(const Im2colTask& task, std::int64_t tile, std::int64_t part) {
  visit_real(task.plan.shape.dtype,
             [&]<typename T>(std::type_identity<T>) { correlate<T>(task, tile, part); });
}

void join_correlated_parts(const Im2colTask& task, std::int64_t tile, std::int64_t box) {
  visit_real(task.plan.shape.dtype,
             [&]<typename T>(std::type_identity<T>) { join<T>(task, tile, box); });
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_DISPATCH(convolve_box);
FERRULE_DISPATCH(correlate_part);
FERRULE_DISPATCH(join_correlated_parts);
#endif
