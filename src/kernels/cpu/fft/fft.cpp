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

std::int64_t last_pass(const FftShape& shape) {
  return shape.lengths[0] / (is_real(shape.kind) ? 2 : first_pass(shape));
}

/// For one thread, in either pass.
std::size_t work_bytes_of(const FftShape& shape) {
  const auto held = [](std::int64_t length) {
    return is_smooth(length) ? length : chirp_length(length);
  };
  return fft_work_bytes(std::max(held(first_pass(shape)), held(last_pass(shape))));
}

/// Over `sets` dense sets of `lines` lines.
void run_pass(const Launch& launch, const FftPass& pass, const FftTwist* twist, const float* in,
              std::int64_t sets, std::int64_t lines) {
  const std::size_t work_bytes = work_bytes_of(launch.value<FftShape>(3));
  const std::int64_t step = 2 * pass.length * lines;
  const std::int64_t blocks = ceil_div(lines, fft_block_lines);
  const std::int64_t grain = task_points / (pass.length * fft_block_lines);
  parallel_items(sets * blocks, grain, [&](std::int64_t block) {
    const std::int64_t first = block % blocks * fft_block_lines;
    const std::int64_t set = block / blocks * step;
    transform_lines(pass, twist, in + set, launch.pointer<float>(1) + set, first,
                    std::min(fft_block_lines, lines - first),
                    launch.pointer<std::byte>(2) + pool_slot() * work_bytes);
  });
}

void run(const Launch& launch) {
  const auto& shape = launch.value<FftShape>(3);
  const FftKind kind = shape.kind;
  const std::int64_t length = last_pass(shape);
  const std::shared_ptr<const Tables> tables = tables_for(length);
  const float* in = launch.pointer<const float>(0);
  std::int64_t columns = shape.inner;
  if (const std::int64_t first = first_pass(shape); first > 1) {
    const std::shared_ptr<const Tables> own = tables_for(first, length);
    const FftTwist twist{length, own->fine.data(), own->by_lane.data()};
    run_pass(launch, own->pass(kind, {2, 2 * length}, {2 * first, 2}), &twist, in, shape.outer,
             length);
    in = launch.pointer<const float>(1);
    columns = first;
  }
  if (columns > 1) {
    const LineStrides strides{2, 2 * columns};
    return run_pass(launch, tables->pass(kind, strides, strides), nullptr, in, shape.outer,
                    columns);
  }
  const auto rows = [&](FftKind longer) {
    return LineStrides{2 * (length + (kind == longer ? 1 : 0)), 2};
  };
  run_pass(launch, tables->pass(kind, rows(FftKind::RealInverse), rows(FftKind::RealForward)),
           nullptr, in, 1, shape.outer);
}

}  // namespace

bool CpuKernels::has_fft(const FftShape& shape, const FftLayout& /*layout*/) const {
  if (shape.rank != 1) return false;
  if (is_real(shape.kind) && (shape.inner != 1 || shape.lengths[0] % 2 != 0)) return false;
  return last_pass(shape) <= longest_pass;
}

void CpuKernels::fft(Encoder& encoder, const FftLaunch& launch) const {
  static const auto& pipeline = *new Pipeline(host_pipeline("fft", run));
  const Location scratch = encoder.scratch(pool_size() * work_bytes_of(launch.shape));
  encoder.commands().dispatch(
      pipeline, {}, {},
      {launch.input.read(), launch.out.write(), scratch.write(), Arg::value(launch.shape)},
      launch.work());
}

}  // namespace ferrule::detail::cpu
