#include "plan/eval.h"

#include <algorithm>
#include <atomic>

#include "base/counters.h"
#include "base/environment.h"
#include "ferrule/error.h"
#include "ferrule/eval.h"
#include "plan/executable/executable_cache.h"
#include "plan/execute/host_access.h"
#include "plan/execute/running.h"
#include "plan/fit/clones.h"
#include "plan/fit/fitting.h"
#include "plan/fit/pieces.h"
#include "plan/fit/prediction.h"
#include "plan/interruption.h"
#include "plan/offload/partial_fetch.h"
#include "plan/offload/placement.h"
#include "plan/plan_cache.h"
#include "plan/preparing.h"
#include "plan/subgraphs.h"
#include "runtime/device_state.h"
#include "runtime/memory/footprint.h"
#include "runtime/profile/capture.h"
#include "storage/eviction.h"

namespace ferrule {
namespace {

std::atomic<bool>& fusion_is_on() {
  static std::atomic<bool> on{detail::environment_flag("FERRULE_FUSION", true)};
  return on;
}

void start(std::span<const Array> arrays, Commit mode) {
  detail::compute(arrays, mode);
  detail::place_on_devices(arrays);
}

}  // namespace

namespace detail {
namespace {

void run(Tape& tape, Commit mode, ExecutableLookup* executables = nullptr) {
  const FittedPlan fitted = fit(tape);
  if (fitted.is_rewritten) {
    evals_fitted.add();
    capture_event(memory_of(Device::get(tape.node(tape.size() - 1).device)), Event::Fitting,
                  "an eval was rewritten to fit under the limit");
  }
  if (fitted.obstacle) give_up_early(tape, fitted);
  prepare_kernels(tape, *fitted.plan);
  if (executables == nullptr || !executables->learn_or_run(fitted, mode))
    run_plan(tape, *fitted.plan, mode);
}

/// Stops at each op that picks from an absent table, to see what it picks.
void run_in_turn(std::vector<Arrays> indices) {
  foresee_shortage();
  for (Arrays& next : indices) {
    const Arrays wanted = std::move(next);
    {
      Tape tape(wanted, current_fusion());
      tape.allow_picking();
      run(tape, Commit::WillWait);
    }
    for (const Submitted& work : wanted.back().node()->storage->writers()) wait_interruptibly(work);
  }
}

void run_on_clones(const Tape& tape, std::span<const Array> arrays, Commit mode) {
  const Clones clones(tape, arrays);
  try {
    const NestedEval nested;
    compute(clones.targets, mode);
  } catch (...) {
    clones.hand_over(tape);  // Ops with effects must not run again.
    throw;
  }
  clones.hand_over(tape);
}

void plan_and_run(std::span<const Array> arrays, Commit mode) {
  if (run_expected_executable(arrays, current_fusion(), mode)) return;
  std::optional<Tape> tape(std::in_place, arrays, current_fusion());
  if (must_leave_trace(*tape)) return run_on_clones(*tape, arrays, mode);
  ExecutableLookup executables(*tape, arrays);
  if (executables.run(mode)) return;
  if (tape->spills()) {
    rewrite(*tape);
    if (std::vector<Arrays> indices = indices_of_pickers(*tape); !indices.empty()) {
      tape.reset();
      run_in_turn(std::move(indices));
      tape.emplace(arrays, current_fusion()).allow_picking();
      return run(*tape, mode);
    }
  }
  run(*tape, mode, &executables);
}

void give_heap_back() {
  drop_large_plans();
  trim_heap();
}

/// False if there is more to do. See Note [Subgraphs on the host].
bool try_to_run(std::span<const Array> arrays, Commit mode, bool& was_refused) {
  try {
    plan_and_run(arrays, mode);
    return true;
  } catch (const NeedsFitting&) {  // The next try has no executable.
    forget_executables();
  } catch (const RefusedEarly& refusal) {
    // The refusal has given the cache back, which may have made just enough room.
    const std::optional<OutOfMemory> advised = with_advice(refusal.error, arrays);
    if (advised || std::exchange(was_refused, true)) throw advised.value_or(refusal.error);
  } catch (const NeedsPieces& need) {
    compute_in_pieces(need.array);
  } catch (const NeedsHost& need) {
    // Another thread may have evaluated it meanwhile.
    run_subgraph_on_host(arrays, need.identity);
  } catch (const OutOfMemory& error) {
    forget_executables();
    if (!run_subgraph_on_host(arrays, {})) throw with_advice(error, arrays).value_or(error);
  }
  return false;
}

}  // namespace

Fusion current_fusion() {
  return fusion_is_on().load(std::memory_order_relaxed) && !is_checking() ? Fusion::On
                                                                          : Fusion::Off;
}

void compute(std::span<const Array> arrays, Commit mode) {
  if (std::all_of(arrays.begin(), arrays.end(), [](const Array& a) { return a.is_evaluated(); })) {
    return;
  }
  const CapturedSpan span("eval", "eval");
  HeldRefusals refusals;
  try {
    handling_interruptions([&] {
      for (bool was_refused = false; !try_to_run(arrays, mode, was_refused);) {
      }
    });
  } catch (const OutOfMemory& error) {
    refusals.capture(error.what());
    give_heap_back();
    throw;
  }
  give_heap_back();
}

}  // namespace detail

void eval(std::span<const Array> arrays) {
  start(arrays, Commit::WillWait);
  for (const Array& array : arrays) wait_for_value(*array.node()->storage);
}

void async_eval(std::span<const Array> arrays) { start(arrays, Commit::Asynchronous); }

bool set_fusion(bool on) { return fusion_is_on().exchange(on); }

Counters counters() {
  return {detail::plans_built.value(),     detail::kernels_built.value(),
          detail::update_copies.value(),   detail::plan_hits.value(),
          detail::stages_run.value(),      detail::dispatches_run.value(),
          detail::graph_replays.value(),   detail::bytes_fetched.value(),
          detail::bytes_spilled.value(),   detail::evals_fitted.value(),
          detail::executable_hits.value(), detail::steps_bound.value(),
          detail::host_matmuls.value()};
}

}  // namespace ferrule
