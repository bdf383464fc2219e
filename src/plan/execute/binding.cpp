#include "plan/execute/binding.h"

#include "base/counters.h"
#include "kernels/kernel_set.h"
#include "kernels/launches/sort.h"
#include "plan/execute/attention_binding.h"
#include "plan/execute/composites.h"
#include "plan/execute/fused_binding.h"
#include "plan/execute/launch_origins.h"
#include "plan/execute/matmul_binding.h"
#include "plan/execute/recurrence_binding.h"
#include "plan/subgraphs.h"

namespace ferrule::detail {
namespace {

SortLaunch sort_launch(const Binding& binding, EntryId id) {
  const EntryId input = binding.tape.inputs(id).front();
  const Node& source = binding.tape.node(input);
  const std::int64_t length = source.shape.back();
  return {source.dtype, source.size / length, length, binding.locate(input), binding.locate(id)};
}

void encode_custom(const Binding& binding, const Step& step) {
  if (binding.tape.node(step.root).subgraph() != nullptr) return encode_subgraph(binding, step);
  if (binding.encoder.is_dry_run()) return;  // It would run the user's code.
  std::vector<Arg> inputs;
  std::vector<Arg> outputs;
  for (const EntryId input : binding.tape.inputs(step.root)) {
    inputs.push_back(binding.locate(input).read());
  }
  for (const EntryId result : step.writes) outputs.push_back(binding.locate(result).write());
  binding.tape.node(step.root).as<CustomAttributes>().record(
      binding.encoder.device(), binding.encoder.commands(), inputs, outputs);
}

void encode_step(const Binding& binding, const Step& step) {
  if (step.anchor) return encode_anchor(binding, *step.anchor);
  const EntryId id = step.root;
  const Kind kind = binding.tape[id].kind;
  if (kind == Kind::SliceUpdate || kind == Kind::Scatter) encode_base_of_update(binding, step);
  if (kind == Kind::Scan) return encode_scan(binding, step);
  if (step.fused) return encode_fused(binding, *step.fused);
  switch (kind) {
    case Kind::Scatter:
    case Kind::Gather: return encode_indexed(binding, id);
    case Kind::ArgSort: return binding.kernels.arg_sort(binding.encoder, sort_launch(binding, id));
    case Kind::Sort: return binding.kernels.sort(binding.encoder, sort_launch(binding, id));
    case Kind::Concatenate: return encode_concatenate(binding, step);
    case Kind::Matmul: return encode_matmul(binding, id);
    case Kind::Composite: return encode_composite(binding, id);
    case Kind::Custom: return encode_custom(binding, step);
    default: break;  // The other kinds are never a step's root.
  }
}

bool encode_together(const Binding& binding, const Step& step, const Step& next) {
  if (next.link != Step::Link::SideOutput) return false;
  return binding.tape.node(step.root).composite<RecurrenceParameters>() != nullptr
             ? encode_with_outputs(binding, step.root, next.root)
             : encode_with_logsumexp(binding, step.root, next.root);
}

}  // namespace

void encode_steps(const Binding& binding, StepId first, StepId end) {
  if (!binding.encoder.is_dry_run()) steps_bound.add(end - first);
  const std::vector<Step>& steps = binding.plan.steps;
  for (StepId id = first; id < end; ++id) {
    const Step& step = steps[id];
    if (id + 1 < end && encode_together(binding, step, steps[id + 1])) {
      note_origin(binding, step);
      ++id;
      continue;
    }
    if (id != first && step.link == Step::Link::Horizontal)
      binding.encoder.allow_batch(step.run_length);
    encode_step(binding, step);
    note_origin(binding, step);
  }
}

}  // namespace ferrule::detail
