#include "kernels/cpu/elementwise/strip.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "kernels/cpu/copy/copy.h"

namespace ferrule::detail::cpu {
namespace {

using Call = Strip::Call;

void run_call(Call& call, std::int64_t count) {
  if (call.is_exact && count % granule != 0)
    return run_exactly(*call.step, call.out, call.sources.data(), call.step->arity, count);
  call.step->loop(call.out, call.sources.data(), round_up(count, granule));
}

/// Moves on to the next piece.
void advance(Call& call, std::int64_t count) {
  if (call.non_temporal_out != nullptr) {
    copy_non_temporal(call.non_temporal_out, call.out, count * call.step->size);
    call.non_temporal_out += count * call.step->size;
  }
#pragma GCC unroll 3
  for (int i = 0; i < 3; ++i) call.sources[i].data += count * call.advances[i];
  call.out += count * call.advances[result_position];
}

}  // namespace

void run_exactly(const Step& step, std::byte* out, const Source* sources, int arity,
                 std::int64_t count) {
  const std::int64_t whole = round_down(count, granule);
  if (whole > 0) step.loop(out, sources, whole);
  if (whole == count) return;
  alignas(line_bytes) std::byte padded[4][granule_bytes];
  std::array<Source, 3> tails{};
  for (int i = 0; i < arity; ++i) {
    tails[i] = sources[i];
    if (sources[i].stride == 0) continue;
    // A Reduce's loop combines partial results, which may be wider than its argument.
    const std::size_t size = step.action == Action::Reduce ? step.size : step.arg_sizes[i];
    std::memset(padded[i], 0, granule_bytes);
    std::memcpy(padded[i], sources[i].data + whole * size, (count - whole) * size);
    tails[i].data = padded[i];
  }
  step.loop(padded[3], tails.data(), granule);
  std::memcpy(out + whole * step.size, padded[3], (count - whole) * step.size);
}

void Strip::run(std::int64_t elements, std::int64_t piece, const TilePrefetcher& prefetcher) {
  Call* const end = calls_.data() + std::exchange(call_count_, 0);
  const Step& first = *calls_.front().step;
  const auto prefetched_by = [&](std::int64_t done) {
    return (elements * first.prefetch_from + done * (first.prefetch_to - first.prefetch_from)) / 16;
  };
  for (std::int64_t done = 0, count = 0; done < elements; done += count) {
    count = std::min(piece, elements - done);
    prefetcher.prefetch(prefetched_by(done), prefetched_by(done + count));
    for (Call* call = calls_.data(); call < end; ++call) {
      run_call(*call, count);
      advance(*call, count);
    }
  }
}

}  // namespace ferrule::detail::cpu
