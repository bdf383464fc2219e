#include "plan/execute/offloader.h"

#include <list>

#include "ferrule/error.h"
#include "plan/execute/fused_binding.h"
#include "plan/execute/launch_origins.h"
#include "plan/execute/matmul_binding.h"
#include "plan/fusion/anchors.h"
#include "plan/offload/expert_cache.h"
#include "plan/offload/host_reads.h"
#include "plan/offload/host_weights.h"
#include "runtime/device_state.h"
#include "storage/eviction.h"

namespace ferrule::detail {

bool Offloader::is_needed(const Tape& tape, const Plan& plan) {
  if (!tape.spills() || plan.steps.empty()) return false;
  if (has_been_short()) return true;
  std::size_t written = 0;
  for (const Step& step : plan.steps) {
    for (const EntryId value : step.writes) written += tape.node(value).size_bytes();
  }
  return written > Device::get(plan.steps.back().device).state().allocator.room();
}

Offloader::Offloader(const Tape& tape, const Plan& plan)
    : tape_(tape),
      plan_(plan),
      uses_(tape, plan),
      stays_on_host_(choose_host_weights(tape, plan)),
      transfers_(tape, plan, uses_, stays_on_host_) {
  uses_.note_start();
}

std::optional<Storage::Copy> Offloader::view_on_host(const Device& device, EntryId value) {
  if (!stays_on_host_[value]) return std::nullopt;
  const Node& node = tape_.node(value);
  Storage::Copy copy = node.storage->on_host(device, label_of(node));
  if (copy.buffer.device() == device.id()) return copy;
  throw OutOfMemory("out of memory on cpu: the system refused to page-lock weights for " +
                    to_string(device.id()) + ".");
}

bool Offloader::is_hybrid(const Step& step) const {
  const auto stays = [&](EntryId entry) { return stays_on_host_[tape_.base_of(entry)]; };
  if (std::ranges::none_of(step.reads, stays)) return false;
  const std::optional<HostRead> read = host_read_of(tape_, step.root);
  return read && read->what != HostRead::Of::Rows && std::ranges::all_of(read->weights, stays);
}

void Offloader::encode(const Binding& binding, StepId first, StepId end,
                       const std::function<void(StepId, StepId)>& encode_others) {
  for (StepId id = first; id < end; ++id) {
    const Step& step = plan_.steps[id];
    if (!is_hybrid(step)) continue;
    if (first != id) encode_others(first, id);
    step.anchor ? encode_apart(binding, step) : encode_hybrid(binding, step.root);
    note_origin(binding, step);
    first = id + 1;
  }
  if (first != end) encode_others(first, end);
}

/// The programs that the matmul has taken in run by themselves, with memory between them.
void Offloader::encode_apart(const Binding& binding, const Step& step) {
  places_.resize(tape_.size());
  for (const EntryId value : step.reads) places_[value] = binding.places[value];
  for (const EntryId value : step.writes) places_[value] = binding.places[value];
  std::list<Buffer> between;
  const auto give_memory = [&](EntryId value) {
    const Node& node = tape_.node(value);
    places_[value] = {&between.emplace_back(binding.encoder.device().state().allocator.allocate(
        {node.size_bytes(), Ordering::QueueOrdered, label_of(node)}))};
  };
  Binding apart = binding;
  apart.places = places_;
  const Anchor& anchor = *step.anchor;
  for (const Anchor::Part& prologue : anchor.prologues) {
    if (!prologue.step) continue;
    give_memory(prologue.step->root);
    encode_fused(apart, *prologue.step->fused);
  }
  if (!anchor.stores_product) give_memory(anchor.matmul);
  encode_hybrid(apart, anchor.matmul);
  if (anchor.epilogue.step) encode_fused(apart, *anchor.epilogue.step->fused);
}

void Offloader::encode_hybrid(const Binding& binding, EntryId matmul) {
  if (tape_[matmul].kind == Kind::Matmul)
    return hybrid_matmul(binding.encoder, matmul_launch(binding, matmul), cpu_scratch_);
  const QuantizedMatmulLaunch launch = quantized_launch(binding, matmul);
  if (!launch.shape.has_indices) return hybrid_matmul(binding.encoder, launch, cpu_scratch_);
  hybrid_gather_matmul(binding.encoder, launch, expert_slots(tape_, matmul), cpu_scratch_);
}

void Offloader::note_launches(StepId first, StepId end) {
  for (StepId id = first; id < end; ++id) {
    uses_.note_launch(id);
    transfers_.note_launch(id);
  }
}

}  // namespace ferrule::detail
