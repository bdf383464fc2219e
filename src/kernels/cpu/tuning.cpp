#include "kernels/cpu/tuning.h"

#include <atomic>

#include "kernels/cpu/elementwise/loops.h"

namespace ferrule::detail::cpu {
namespace {

std::atomic<const Tuning*> selected{nullptr};

}  // namespace

const Tuning& tuning() {
  if (const Tuning* row = selected) return *row;
#ifdef __x86_64__
  return tunings[(__builtin_cpu_is("intel") ? 2 : 0) + (vector_lanes() == 16 ? 1 : 0)];
#else
  return tunings.back();
#endif
}

void select_tuning(const Tuning* row) { selected = row; }

}  // namespace ferrule::detail::cpu
