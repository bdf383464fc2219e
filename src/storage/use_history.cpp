#include "storage/use_history.h"

#include <algorithm>
#include <limits>

namespace ferrule::detail {
namespace {

constexpr double streamed_factor = 1.5;
constexpr auto relaxed = std::memory_order_relaxed;

}  // namespace

void UseHistory::note_use(std::uint64_t now, std::uint64_t sparsity) {
  const std::uint64_t last = last_use_.exchange(now, relaxed);
  next_use_.store(0, relaxed);
  if (!was_used_.exchange(true, relaxed) || now <= last) return;
  const std::uint64_t gap = (now - last) * sparsity;
  const std::uint64_t period = period_.load(relaxed);
  period_.store(period == 0 ? gap : (3 * period + gap + 2) / 4, relaxed);
}

std::uint64_t UseHistory::interval(std::uint64_t now) const {
  return std::max(period_.load(relaxed), now - std::min(now, last_use_.load(relaxed)));
}

double UseHistory::coldness(std::uint64_t now, std::uint64_t steps_left) const {
  const double factor = is_streamed() ? streamed_factor : 1;
  const std::uint64_t next = next_use_.load(relaxed);
  if (next >= now) return static_cast<double>(next - now) * factor;
  if (is_streamed() && period_.load(relaxed) == 0) return std::numeric_limits<double>::infinity();
  return static_cast<double>(std::max(interval(now), steps_left)) * factor;
}

}  // namespace ferrule::detail
