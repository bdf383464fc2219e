#include "kernels/gpu/fft/fft.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "base/sizes.h"
#include "kernels/gpu/fft/fft_parameters.device.h"
#include "kernels/gpu/reduce/teams.h"

namespace ferrule::detail {
namespace {

constexpr std::int64_t usual_points = 2048;  ///< Of a threadgroup.
constexpr std::int64_t most_threads = 512;
/// Lines that lie side by side are taken so many at once, or at least so many, for whole sectors of
/// memory.
constexpr std::int64_t usual_neighbours = 16;
constexpr std::int64_t fewest_neighbours = 3;

/// How a threadgroup takes its lines.
struct LinePlan {
  LinePlan(const FftShape& shape, const FftLayout& layout, Backend backend)
      : is_packed(is_real(shape.kind) && shape.lengths[0] % 2 == 0),
        stores_across(shape.inner > 1),
        loads_across(std::abs(stores_across ? layout.inner : layout.frame) <
                         std::abs(layout.point) &&
                     (stores_across || layout.frames > 1)),
        points(shape.lengths[0] / (is_packed ? 2 : 1)),
        pitch((points + points / 16 + 1) | 1) {
    const int twos = std::countr_zero(static_cast<std::uint64_t>(points));
    left_over = points >> twos;
    for (const int prime : {13, 11, 7, 5, 3}) {
      for (; left_over % prime == 0; left_over /= prime) radices.push_back(prime);
    }
    const int stages = (twos + 3) / 4;
    for (int stage = 0; stage < stages; ++stage) radices.push_back(1 << (twos + stage) / stages);
    int each = 8;
    for (const int radix : radices) each = std::max(each, radix);
    threads = std::max(ceil_div<std::int64_t>(points, each), std::min<std::int64_t>(points, 4));
    const std::int64_t room = (backend == Backend::Cuda ? 46 : 31) * std::int64_t{1024} / 8;
    const std::int64_t wanted = std::clamp<std::int64_t>(
        usual_points / points, loads_across || stores_across ? usual_neighbours : 1, 64);
    lines = std::min({wanted, room / pitch, most_threads / threads});
    if (lines > fewest_neighbours && (loads_across || stores_across))
      lines = static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(lines)));
  }

  bool is_packed;
  bool stores_across;
  bool loads_across;
  std::int64_t points;
  std::int64_t pitch;
  SmallVector<int, 8> radices;
  std::int64_t left_over;  ///< The factor that has no radix.
  std::int64_t threads;    ///< Of a line.
  std::int64_t lines;
};

}  // namespace

bool suits_fft_kernel(const FftShape& shape, const FftLayout& layout, Backend backend) {
  if (shape.rank != 1) return false;
  const LinePlan plan(shape, layout, backend);
  return plan.left_over == 1 &&
         plan.lines >= (plan.loads_across || plan.stores_across ? fewest_neighbours : 1);
}

void encode_fft(Encoder& encoder, const PipelineTable& table, const FftLaunch& launch) {
  const FftShape& shape = launch.shape;
  const FftLayout& layout = launch.layout;
  const Backend backend = encoder.device().info().backend;
  const LinePlan plan(shape, layout, backend);
  const shader::FftLines lines{shape.outer * shape.inner,
                               layout.frames,
                               shape.inner,
                               layout.batch,
                               layout.frame,
                               layout.inner,
                               layout.point,
                               static_cast<int>(layout.given),
                               layout.scale};
  const std::uint64_t key =
      variant_key(shape.kind, layout.is_real, plan.loads_across, plan.stores_across) << 32 |
      shape.lengths[0];
  encoder.commands().dispatch(
      table.get(encoder, key, [&] { return define_fft(shape, layout, backend); }),
      make_size(ceil_div<std::int64_t>(lines.count, plan.lines)),
      make_size(plan.lines * plan.threads),
      {launch.input.read(), launch.out.write(), Arg::value(lines)}, launch.work());
}

KernelDefinition define_fft(const FftShape& shape, const FftLayout& layout, Backend backend) {
  const LinePlan plan(shape, layout, backend);
  const std::int64_t length = shape.lengths[0];
  std::string stages;
  int done = 1;
  for (const int radix : plan.radices) {
    stages += fmt::format("    fft_stage<points, {}, {}, threads>(context, line, member);\n", radix,
                          done);
    done *= radix;
  }
  return {
      .label = fmt::format("fft_{}", length),
      .header = "fft.h",
      .declarations = fmt::format(
          "struct Plan {{\n  enum : int {{ points = {}, results = {}, threads = {}, loads_across = "
          "{:d}, stores_across = {:d} }};\n  static FERRULE_FUNCTION void run(Context context, "
          "FERRULE_SHARED Point* line, uint32 member) {{\n{}  }}\n}};",
          plan.points, shape.kind == FftKind::RealForward ? length / 2 + 1 : length, plan.threads,
          plan.loads_across, plan.stores_across, stages),
      .arguments = {{Arg::Kind::Read, layout.is_real ? "float" : "Point", "input"},
                    {Arg::Kind::Write, shape.kind == FftKind::RealInverse ? "float" : "Point",
                     "out"},
                    {Arg::Kind::Inline, "FftLines", "lines"}},
      .shared_type = fmt::format("FftMemory<{}, {}>", plan.pitch, plan.lines),
      .max_threads =
          static_cast<std::uint32_t>(round_up<std::int64_t>(plan.lines * plan.threads, 32)),
      .call = fmt::format("fft_lines<Plan, Signal::{}, {}>(context, memory, input, out, lines)",
                          plan.is_packed        ? "Packed"
                          : is_real(shape.kind) ? "Real"
                                                : "Complex",
                          is_inverse(shape.kind))};
}

}  // namespace ferrule::detail
