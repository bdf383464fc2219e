#include "kernels/cpu/conv/winograd.h"

#include <atomic>

#include "base/thread_pool.h"
#include "kernels/cpu/simd/targets.h"

#define HWY_TARGET_INCLUDE "kernels/cpu/conv/winograd.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/gemm/packing-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

constexpr int terms = 16;
using Square = Floats[4][4];

/// Calls `mix` with the four vectors of each column, and then of each row.
template <typename Mix>
HWY_INLINE void mix_both_ways(Square& s, const Mix& mix) {
  FERRULE_UNROLL
  for (int i = 0; i < 4; ++i) mix(s[0][i], s[1][i], s[2][i], s[3][i]);
  FERRULE_UNROLL
  for (auto& row : s) mix(row[0], row[1], row[2], row[3]);
}

/// The three taps come first.
HWY_INLINE void mix_taps(Floats& a, Floats& b, Floats& c, Floats& d) {
  const Floats ends = hn::Add(a, c);
  d = c;
  c = hn::Mul(hn::Sub(ends, b), splat(0.5F));
  b = hn::Mul(hn::Add(ends, b), splat(0.5F));
}

HWY_INLINE void mix_inputs(Floats& a, Floats& b, Floats& c, Floats& d) {
  a = hn::Sub(a, c);
  d = hn::Sub(b, d);
  const Floats sum = hn::Add(b, c);
  c = hn::Sub(c, b);
  b = sum;
}

/// Leaves the two pixels first.
HWY_INLINE void mix_outputs(Floats& a, Floats& b, Floats& c, Floats& d) {
  a = hn::Add(a, hn::Add(b, c));
  b = hn::Sub(hn::Sub(b, c), d);
}

class TileGemms {
  static constexpr std::int64_t block = TileTask::block;
  static constexpr std::int64_t width = panel_width<float>;
  /// With a line more, so that the terms start in different sets of the cache.
  static constexpr std::int64_t filter_step = block * block + 16;
  static constexpr std::int64_t strip_step = strip_rows * block;
  static_assert((terms * filter_step + (terms + 1) * strip_step) * sizeof(float) <=
                workspace_bytes);

 public:
  explicit TileGemms(const TileTask& task)
      : task_(task),
        down_(task.phase.axes[1]),
        across_(task.phase.axes[2]),
        filters_{reinterpret_cast<float*>(thread_workspace()), filter_step},
        outputs_{filters_[terms], strip_step},
        inputs_(outputs_.from(1)) {}

  bool run() {
    const std::int64_t channels = task_.plan.channels();
    const std::int64_t step = equal_piece(channels, block, 16);
    for (channel_ = 0; channel_ < channels; channel_ += step) {
      depth_ = std::min(step, channels - channel_);
      transform_filters();
      for (std::int64_t first = task_.begin; first < task_.end; first += strip_rows)
        run_strip(first, std::min<std::int64_t>(strip_rows, task_.end - first));
    }
    return is_finite_;
  }

 private:
  /// The first pixel of a tile.
  struct Corner {
    std::int64_t item;
    std::int64_t row;
    std::int64_t column;
  };

  [[nodiscard]] Corner corner_of(std::int64_t tile) const {
    const std::int64_t line = tile / tiles_along(across_.output);
    return {line / tiles_along(down_.output), line % tiles_along(down_.output) * 2,
            tile % tiles_along(across_.output) * 2};
  }

  /// Each tap is packed where a term will be, and the terms are made in place.
  void transform_filters() {
    const Four& steps = task_.phase.tap_steps;
    const std::int64_t column_step = task_.plan.column_step();
    const std::int64_t columns = round_up(task_.columns, width);
    for (int tap = 0; tap < 9; ++tap) {
      pack_columns<Widened<float>>({task_.weights + dot({0, tap / 3, tap % 3, channel_}, steps),
                                    column_step, steps[3], task_.columns, depth_},
                                   columns,
                                   {filters_[tap / 3 * 4 + tap % 3], width, block * width});
    }
    for (std::int64_t panel = 0; panel < columns * block; panel += block * width) {
      for (std::int64_t at = panel; at < panel + depth_ * width; at += lanes<float>) {
        Square square;
        FERRULE_UNROLL
        for (int i = 0; i < terms; ++i)
          square[i / 4][i % 4] = i / 4 < 3 && i % 4 < 3 ? load(filters_[i] + at) : splat(0.0F);
        mix_both_ways(square, mix_taps);
        FERRULE_UNROLL
        for (int i = 0; i < terms; ++i) store(square[i / 4][i % 4], filters_[i] + at);
      }
    }
  }

  void run_strip(std::int64_t first, std::int64_t count) {
    std::array<Corner, strip_rows> corners;
    for (std::int64_t i = 0; i < count; ++i) {
      corners[i] = corner_of(first + i);
      transform_inputs(corners[i], inputs_.from(0, i * block));
    }
    // The outputs of a term take the place of the inputs of the one before.
    for (int term = 0; term < terms; ++term) {
      for (std::int64_t column = 0; column < task_.columns; column += width) {
        multiply_strip<MultiplyAdd, float>({inputs_[term],
                                            {block, 1},
                                            {filters_[term] + column * block, width},
                                            depth_,
                                            {outputs_[term] + column, block},
                                            false},
                                           count, task_.columns - column);
      }
    }
    for (std::int64_t i = 0; i < count; ++i) add_to_tile(corners[i], outputs_.from(0, i * block));
  }

  void transform_inputs(const Corner& corner, Rows<float> to) const {
    static constexpr std::array<float, block> padding{};
    const std::int64_t pixel_step = task_.plan.shape.groups * task_.plan.channels();
    const float* pixels[terms];
    FERRULE_UNROLL
    for (int i = 0; i < terms; ++i) {
      const std::int64_t row = corner.row + i / 4 - down_.padding;
      const std::int64_t column = corner.column + i % 4 - across_.padding;
      const std::int64_t pixel = (corner.item * down_.input + row) * across_.input + column;
      const bool is_inside = row >= 0 && row < down_.input && column >= 0 && column < across_.input;
      pixels[i] = is_inside ? task_.image + pixel * pixel_step + channel_ : padding.data();
    }
    const std::int64_t depth = depth_;
    for (std::int64_t at = 0; at < depth; at += lanes<float>) {
      Square square;
      FERRULE_UNROLL
      for (int i = 0; i < terms; ++i) {
        if (i % 4 >= 2) prefetch<2>(pixels[i] + at, 2 * strip_rows * pixel_step);
        square[i / 4][i % 4] = load_up_to(pixels[i] + at, depth - at);
      }
      mix_both_ways(square, mix_inputs);
      FERRULE_UNROLL
      for (int i = 0; i < terms; ++i) store(square[i / 4][i % 4], to[i] + at);
    }
  }

  void add_to_tile(const Corner& corner, Rows<const float> from) {
    const Four steps = task_.phase.pixel_steps;
    float* const out = task_.out + dot({corner.item, 0, corner.row, corner.column}, steps);
    const bool is_tall = corner.row + 1 < down_.output;
    const bool is_wide = corner.column + 1 < across_.output;
    const bool accumulates = channel_ > 0;
    const std::int64_t columns = task_.columns;
    Floats zeros = splat(0.0F);  // Or NaN, once a result is not finite.
    for (std::int64_t at = 0; at < columns; at += lanes<float>) {
      Square square;
      FERRULE_UNROLL
      for (int i = 0; i < terms; ++i) square[i / 4][i % 4] = load(from[i] + at);
      mix_both_ways(square, mix_outputs);
      FERRULE_UNROLL
      for (int i = 0; i < 4; ++i) {
        if ((i / 2 == 1 && !is_tall) || (i % 2 == 1 && !is_wide)) continue;
        float* const to = out + i / 2 * steps[2] + i % 2 * steps[3] + at;
        prefetch<2>(to, 2 * strip_rows * steps[3]);
        Floats sum = square[i / 2][i % 2];
        if (accumulates) sum = hn::Add(load_up_to(to, columns - at), sum);
        store_up_to(sum, to, columns - at);
        zeros = hn::MulAdd(sum, splat(0.0F), zeros);
      }
    }
    is_finite_ &= hn::AllFalse(float_tag, hn::IsNaN(zeros));
  }

  const TileTask& task_;
  const ConvolutionAxis down_;
  const ConvolutionAxis across_;
  /// A row of each is one term.
  const Rows<float> filters_;
  const Rows<float> outputs_;
  const Rows<float> inputs_;
  /// The channels that are being multiplied.
  std::int64_t channel_ = 0;
  std::int64_t depth_ = 0;
  bool is_finite_ = true;
};

}  // namespace

bool run_tiles(const TileTask& task) { return TileGemms(task).run(); }

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::detail::cpu {

HWY_EXPORT(run_tiles);

namespace {

std::int64_t tile_count(const Im2colPlan& plan) {
  const Four& size = plan.pixels.size;
  return size[0] * tiles_along(size[2]) * tiles_along(size[3]);
}

/// Transforming the filters takes about as long as so many tiles. Measured on Zen 4.
constexpr std::int64_t tiles_for_filters = 8;

/// The number with which the pool ends soonest. It changes no sum.
std::int64_t tiles_per_task(std::int64_t tiles, std::int64_t blocks) {
  constexpr std::int64_t strip = HWY_NAMESPACE::strip_rows;
  std::int64_t best = tiles;
  double least = std::numeric_limits<double>::infinity();
  for (std::int64_t cuts = 1; (cuts - 1) * blocks < 8 * pool_size(); ++cuts) {
    const std::int64_t each = round_up(ceil_div(tiles, cuts), strip);
    const double time = pool_turns(blocks * ceil_div(tiles, each)) * (each + tiles_for_filters);
    if (time < least) least = time, best = each;
  }
  return best;
}

}  // namespace

bool suits_winograd(const Im2colPlan& plan) {
  const ConvolutionAxes& axes = plan.shape.axes;
  const auto is_plain = [](const ConvolutionAxis& axis) {
    return axis.taps == 3 && axis.stride == 1 && axis.dilation == 1;
  };
  // With fewer channels or columns, making and adding up the terms takes what the GEMMs save.
  constexpr std::int64_t fewest = 16;
  return plan.shape.dtype == Dtype::Float32 && axes[0] == ConvolutionAxis{} && is_plain(axes[1]) &&
         is_plain(axes[2]) && std::min(plan.channels(), plan.columns()) >= fewest &&
         2 * (tile_count(plan) + tiles_for_filters) < volume(plan.pixels.size);
}

bool convolve_by_winograd(const Im2colPlan& plan, const float* image, const float* weights,
                          float* out) {
  constexpr std::int64_t block = TileTask::block;
  const Phase phase = plan.phase(0);
  const std::int64_t blocks_per_group = ceil_div(plan.columns(), block);
  const std::int64_t blocks = plan.shape.groups * blocks_per_group;
  const std::int64_t tiles = tile_count(plan);
  const std::int64_t each = tiles_per_task(tiles, blocks);
  std::atomic<bool> is_finite = true;
  parallel_for(blocks * ceil_div(tiles, each), [&](std::int64_t index) {
    const std::int64_t group = index % blocks / blocks_per_group;
    const std::int64_t column = index % blocks_per_group * block;
    const std::int64_t begin = index / blocks * each;
    const TileTask task{plan,
                        phase,
                        image + group * plan.channels(),
                        weights + phase.first_tap + plan.first_weight(group, column),
                        out + group * plan.columns() + column,
                        std::min(block, plan.columns() - column),
                        begin,
                        std::min(begin + each, tiles)};
    if (is_finite && !HWY_DYNAMIC_DISPATCH(run_tiles)(task)) is_finite = false;
  });
  return is_finite;
}

}  // namespace ferrule::detail::cpu
#endif
