#include "plan/evaluate.h"

#include <algorithm>
#include <atomic>

#include "base/counters.h"
#include "base/environment.h"
#include "ferrule/eval.h"
#include "plan/plan_cache.h"
#include "plan/stages.h"
#include "plan/tape.h"
#include "runtime/capture.h"

namespace ferrule {
namespace {

std::atomic<bool>& fusion_is_on() {
  static std::atomic<bool> on{detail::environment_flag("FERRULE_FUSION", true)};
  return on;
}

/// Evaluating data from the host or from a file is what brings it onto its device.
void start(std::span<const Array> arrays, Commit mode) {
  detail::compute(arrays, mode);
  for (const Array& array : arrays) {
    const detail::Node& node = *array.node();
    if (node.storage->is_unplaced()) node.storage->on(Device::get(node.device), label_of(node));
  }
}

}  // namespace

void detail::compute(std::span<const Array> arrays, Commit mode) {
  if (std::all_of(arrays.begin(), arrays.end(), [](const Array& a) { return a.is_evaluated(); })) {
    return;
  }
  const CapturedSpan span("eval", "eval");
  const bool fuses = fusion_is_on().load(std::memory_order_relaxed) && !is_checking();
  Tape tape(arrays, fuses ? Fusion::On : Fusion::Off);
  run_plan(tape, *find_or_make_plan(tape), mode);
}

void eval(std::span<const Array> arrays) {
  start(arrays, Commit::WillWait);
  for (const Array& array : arrays) array.node()->storage->wait();
}

void async_eval(std::span<const Array> arrays) { start(arrays, Commit::Asynchronous); }

bool set_fusion(bool on) { return fusion_is_on().exchange(on); }

Counters counters() {
  return {detail::plans_built.value(),   detail::kernels_built.value(),
          detail::update_copies.value(), detail::plan_hits.value(),
          detail::stages_run.value(),    detail::dispatches_run.value(),
          detail::graph_replays.value()};
}

}  // namespace ferrule
