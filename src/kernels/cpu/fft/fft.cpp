// Fourier transforms along one axis. A long line is taken as a matrix: its columns are transformed,
// twiddled and written as rows, and then the columns of that are transformed in place.
#include <algorithm>
#include <memory>
#include <optional>
#include <vector>

#include "base/recent_cache.h"
#include "kernels/cpu/fft/fft_lines.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/support.h"
#include "kernels/launches/fft.h"

namespace ferrule::detail::cpu {
namespace {

constexpr std::int64_t longest_pass = 4096;
constexpr std::int64_t task_points = 8192;

using Roots = std::vector<std::complex<float>>;

/// For a transform of `length * lines` points, whose first pass has that length.
struct Tables {
  Tables(std::int64_t length, std::int64_t lines) {
    for (std::int64_t k = 0; k < 2 * length; ++k) roots.push_back(root_of_unity(k, 2 * length));
    if (!is_smooth(length)) add_chirp(length);
    if (lines == 1) return;
    for (std::int64_t k = 0; k < lines; ++k) fine.push_back(root_of_unity(k, length * lines));
    by_lane.resize(2 * length * fft_block_lines);
    for (std::int64_t k = 0; k < length; ++k) {
      for (std::int64_t i = 0; i < fft_block_lines; ++i) {
        const std::complex<float> power = root_of_unity(k * i, length * lines);
        by_lane[2 * k * fft_block_lines + i] = power.real();
        by_lane[(2 * k + 1) * fft_block_lines + i] = power.imag();
      }
    }
  }

  void add_chirp(std::int64_t length) {
    const std::int64_t padded = chirp_length(length);
    chirp_roots = Tables(padded, 1).roots;
    spectrum.resize(padded);
    for (std::int64_t k = 0; k < length; ++k) {
      factors.push_back(root_of_unity(k * k, 2 * length));
      spectrum[k] = spectrum[(padded - k) % padded] =
          std::conj(factors[k]) / static_cast<float>(padded);
    }
    struct alignas(line_bytes) Line {
      std::byte bytes[line_bytes];
    };
    std::vector<Line> work(fft_work_bytes(padded) / sizeof(Line));
    auto* numbers = reinterpret_cast<float*>(spectrum.data());
    const LineStrides row{2 * padded, 2};
    transform_lines({FftKind::Forward, padded, row, row, chirp_roots.data()}, nullptr, numbers,
                    numbers, 0, 1, work.front().bytes);
    chirp = {padded, chirp_roots.data(), factors.data(), spectrum.data()};
  }

  [[nodiscard]] FftPass pass(FftKind kind, LineStrides in, LineStrides out) const {
    return {kind,         static_cast<std::int64_t>(roots.size() / 2),
            in,           out,
            roots.data(), chirp ? &*chirp : nullptr};
  }

  Roots roots;
  Roots fine;
  std::vector<float> by_lane;
  Roots chirp_roots;
  Roots factors;
  Roots spectrum;
  std::optional<FftChirp> chirp;
};

std::shared_ptr<const Tables> tables_for(std::int64_t length, std::int64_t lines = 1) {
  static const auto& cache =
      *new RecentCache<std::pair<std::int64_t, std::int64_t>, std::shared_ptr<const Tables>>(16);
  return cache.get({length, lines}, [&] { return std::make_shared<const Tables>(length, lines); });
}

/// The length of the first of two passes, or 1 for a single pass. Two keep the work in a nearer
/// cache, and fill the lanes where there are few lines.
std::int64_t first_pass(const FftShape& shape) {
  const std::int64_t length = shape.lengths[0];
  const bool splits =
      !is_real(shape.kind) && shape.inner == 1 && length > (shape.outer < 8 ? 128 : 2048);
  return splits ? middle_divisor(length) : 1;
}

bool is_packed(const FftShape& shape) { return is_real(shape.kind) && shape.lengths[0] % 2 == 0; }

std::int64_t last_pass(const FftShape& shape) {
  return shape.lengths[0] / (is_packed(shape) ? 2 : first_pass(shape));
}

/// For one thread, in either pass.
std::size_t work_bytes_of(const FftShape& shape) {
  const auto held = [](std::int64_t length) {
    return is_smooth(length) ? length : chirp_length(length);
  };
  return fft_work_bytes(std::max(held(first_pass(shape)), held(last_pass(shape))));
}

/// Sets of lines. Those of the input start as the outer axes of a layout do, in floats.
struct Sets {
  std::int64_t count;
  std::int64_t lines;
  std::int64_t out_step;
  std::int64_t frames = 1;
  std::int64_t batch = out_step;
  std::int64_t frame = 0;
};

void run_pass(const Launch& launch, const FftPass& pass, const FftTwist* twist, const float* in,
              const Sets& sets) {
  const std::size_t work_bytes = work_bytes_of(launch.value<FftShape>(3));
  const std::int64_t blocks = ceil_div(sets.lines, fft_block_lines);
  const std::int64_t grain = task_points / (pass.length * fft_block_lines);
  parallel_items(sets.count * blocks, grain, [&](std::int64_t block) {
    const std::int64_t first = block % blocks * fft_block_lines;
    const std::int64_t set = block / blocks;
    transform_lines(pass, twist,
                    in + set / sets.frames * sets.batch + set % sets.frames * sets.frame,
                    launch.pointer<float>(1) + set * sets.out_step, first,
                    std::min(fft_block_lines, sets.lines - first),
                    launch.pointer<std::byte>(2) + pool_slot() * work_bytes);
  });
}

/// With its strides in floats.
FftLayout in_floats(FftLayout layout) {
  for (std::int64_t* stride : {&layout.batch, &layout.frame, &layout.point, &layout.inner})
    *stride *= layout.is_real ? 1 : 2;
  return layout;
}

void run_two_passes(const Launch& launch, const FftShape& shape, const FftLayout& layout) {
  const std::int64_t first = first_pass(shape);
  const std::int64_t length = last_pass(shape);
  const std::int64_t step = 2 * shape.lengths[0];
  const std::shared_ptr<const Tables> own = tables_for(first, length);
  const FftTwist twist{length, own->fine.data(), own->by_lane.data()};
  FftPass down = own->pass(
      shape.kind, {layout.point, length * layout.point, layout.is_real ? 0 : 1}, {2 * first, 2});
  down.given_parts = layout.given / length * 2;
  down.longer_lines = layout.given % length;
  run_pass(launch, down, &twist, launch.pointer<const float>(0),
           {shape.outer, length, step, layout.frames, layout.batch, layout.frame});
  const std::shared_ptr<const Tables> tables = tables_for(length);
  FftPass again = tables->pass(shape.kind, {2, 2 * first}, {2, 2 * first});
  again.scale = layout.scale;
  run_pass(launch, again, nullptr, launch.pointer<const float>(1), {shape.outer, first, step});
}

/// Of elements that are `point` floats apart.
LineStrides line_strides(std::int64_t line, std::int64_t point, bool is_real, bool is_packed) {
  return is_real && is_packed ? LineStrides{line, 2 * point, point}
                              : LineStrides{line, point, is_real ? 0 : 1};
}

void run(const Launch& launch) {
  const auto& shape = launch.value<FftShape>(3);
  const FftLayout layout = in_floats(launch.value<FftLayout>(4));
  if (first_pass(shape) > 1) return run_two_passes(launch, shape, layout);
  const bool gives_reals = shape.kind == FftKind::RealInverse;
  const bool has_columns = shape.inner > 1;
  const std::int64_t item = gives_reals ? 1 : 2;
  const std::int64_t step =
      item * shape.inner *
      (shape.kind == FftKind::RealForward ? shape.lengths[0] / 2 + 1 : shape.lengths[0]);
  const std::shared_ptr<const Tables> tables = tables_for(last_pass(shape));
  FftPass pass = tables->pass(
      shape.kind,
      line_strides(has_columns ? layout.inner : layout.frame, layout.point, layout.is_real,
                   is_packed(shape)),
      line_strides(has_columns ? item : step, item * shape.inner, gives_reals, is_packed(shape)));
  pass.is_packed = is_packed(shape);
  pass.given_parts = layout.given * (layout.is_real && pass.is_packed ? 1 : 2);
  pass.scale = layout.scale;
  run_pass(launch, pass, nullptr, launch.pointer<const float>(0),
           has_columns
               ? Sets{shape.outer, shape.inner, step, layout.frames, layout.batch, layout.frame}
               : Sets{shape.outer / layout.frames, layout.frames, step * layout.frames, 1,
                      layout.batch});
}

}  // namespace

/// A stride of 0 between the two parts of a packed point would mean that it has only one.
bool CpuKernels::has_fft(const FftShape& shape, const FftLayout& layout) const {
  return shape.rank == 1 && last_pass(shape) <= longest_pass &&
         (layout.point != 0 || layout.is_plain);
}

void CpuKernels::fft(Encoder& encoder, const FftLaunch& launch) const {
  static const auto& pipeline = *new Pipeline(host_pipeline("fft", run));
  const Location scratch = encoder.scratch(pool_size() * work_bytes_of(launch.shape));
  encoder.commands().dispatch(pipeline, {}, {},
                              {launch.input.read(), launch.out.write(), scratch.write(),
                               Arg::value(launch.shape), Arg::value(launch.layout)},
                              launch.work());
}

}  // namespace ferrule::detail::cpu
