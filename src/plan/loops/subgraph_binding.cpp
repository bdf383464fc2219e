// Recording a node that holds a subgraph as one launch, which is kept for all nodes like it.
#include <algorithm>
#include <mutex>

#include "base/recent_cache.h"
#include "ops/control/bodies.h"
#include "plan/eval.h"
#include "plan/execute/binding.h"
#include "plan/index_checks.h"
#include "plan/loops/rows.h"
#include "plan/loops/turns.h"

namespace ferrule::detail {
namespace {

using Form = Subgraph::Form;

void encode_graph(RoutineEncoder& encoder, const TracedGraph& graph, const Frame& frame,
                  std::size_t first_input = 0) {
  const DeviceId device = encoder.device().id();
  const std::vector<InputLayout> layouts = frame.layouts();
  PlannedGraph(flattened(graph, device), std::span(layouts).subspan(first_input), device, 0,
               frame.has_aligned_results())
      .encode(encoder, frame.inputs().subspan(first_input), frame.results(), frame.faults());
}

TracedGraph both_branches(const Subgraph& cond) {
  const Trace trace;
  Arrays inputs{trace.placeholder({{}, Dtype::Bool}, cond.device)};
  for (const ArraySpec& input : cond.body().inputs)
    inputs.push_back(trace.placeholder(input, cond.device));
  return closed_graph(trace, inputs, select_branch(cond, inputs), Coverage::AllMade);
}

void encode_cond(RoutineEncoder& encoder, const Subgraph& cond, const Frame& frame) {
  if (is_small_branch(cond)) return encode_graph(encoder, both_branches(cond), frame);
  const auto branch = [&](const TracedGraph& graph) {
    RoutineEncoder routine(&encoder);
    encode_graph(routine, graph, frame.within(routine), 1);
    return routine.finish();
  };
  encode_branch(encoder, branch(cond.graphs[0]), branch(cond.graphs[1]), frame.args());
}

void encode_loop(RoutineEncoder& encoder, const Subgraph& subgraph, const Frame& frame) {
  const Loop loop(subgraph, flattened(subgraph.body(), subgraph.device));
  if (current_fusion() == Fusion::Off) return encode_planned_turns(encoder, loop, frame);
  if (subgraph.device == cpu) return encode_cpu_loop(encoder, loop, frame);
  encode_gpu_loop(encoder, loop, frame);
}

Pipeline record_node(const Encoder& outer, const Subgraph& subgraph, const Frame& frame) {
  RoutineEncoder encoder(&outer);
  const Frame inner = frame.within(encoder);
  switch (subgraph.form) {
    case Form::Call: encode_graph(encoder, subgraph.body(), inner); break;
    case Form::Cond: encode_cond(encoder, subgraph, inner); break;
    default: encode_loop(encoder, subgraph, inner);
  }
  return call_pipeline(std::string(subgraph.name()), outer.device(), encoder.finish(),
                       subgraph.is_long());
}

/// None if it cannot be one launch.
std::optional<Pipeline> pipeline_for(const Encoder& encoder, const Subgraph& subgraph,
                                     const Frame& frame) {
  struct Known {
    std::mutex mutex;
    std::optional<Pipeline> pipeline;
    bool needs_host = false;
  };
  using Key = std::vector<std::int64_t>;
  // Threads may outlive static destructors.
  static const auto& cache = *new RecentCache<Key, std::shared_ptr<Known>>(128);

  Key key{static_cast<std::int64_t>(subgraph.identity), static_cast<int>(current_fusion())};
  for (const Location& place : frame.places)
    key.push_back(static_cast<std::int64_t>(phase_of(place)));
  for (const Strides& strides : std::span(frame.strides).first(frame.input_count))
    key.insert(key.end(), strides.begin(), strides.end());
  const std::shared_ptr<Known> known = cache.get(key, [] { return std::make_shared<Known>(); });
  std::unique_lock lock(known->mutex);
  if (known->pipeline || known->needs_host) return known->pipeline;
  lock.unlock();
  std::optional<Pipeline> made;
  try {
    made = record_node(encoder, subgraph, frame);
  } catch (const NotRelocatable&) {  // Then the host runs it.
  }
  // With a backlog, it may have stand-ins for kernels.
  if (encoder.backlog() != nullptr) return made;
  lock.lock();
  known->needs_host = !made;
  return known->pipeline = made;
}

Frame frame_of(const Binding& binding, const Step& step, const Subgraph& subgraph) {
  const Tape& tape = binding.tape;
  Frame frame{.places = {}, .strides = {}, .input_count = tape.inputs(step.root).size()};
  const auto add = [&](EntryId entry) {
    frame.places.push_back(binding.locate(entry));
    frame.strides.push_back(tape.node(entry).layout.strides);
  };
  std::ranges::for_each(tape.inputs(step.root), add);
  std::ranges::for_each(step.writes, add);
  // An empty array has no buffer.
  const auto is_empty = [](const Location& place) { return !place.buffer || !*place.buffer; };
  const Location any = *std::ranges::find_if_not(frame.results(), is_empty);
  std::ranges::replace_if(frame.places, is_empty, any);
  if (subgraph.may_raise) {
    frame.places.push_back(binding.index_checks != nullptr
                               ? binding.index_checks->slot_for(step.root, binding.encoder.device())
                               : any);
  }
  return frame;
}

/// What the host's evals will need beside the results, as a dry run should count it.
std::size_t hosted_bytes(const Subgraph& subgraph) {
  std::size_t most = 0;
  for (const TracedGraph& graph : subgraph.graphs) {
    std::vector<InputLayout> layouts;
    layouts.reserve(graph.inputs.size());
    for (const ArraySpec& input : graph.inputs)
      layouts.push_back({contiguous_strides(input.shape)});
    most = std::max(most, PlannedGraph(graph, layouts, subgraph.device).temporary_bytes());
  }
  for (const auto& [shape, dtype] : std::span(subgraph.results).first(subgraph.state_count))
    most += element_count(shape) * size_of(dtype);
  return most;
}

}  // namespace

void encode_subgraph(const Binding& binding, const Step& step) {
  const Subgraph& subgraph = *binding.tape.node(step.root).subgraph();
  Encoder& encoder = binding.encoder;
  if (!subgraph.needs_host && !is_checking() && !binding.tape.spills()) {
    const Frame frame = frame_of(binding, step, subgraph);
    if (const std::optional<Pipeline> pipeline = pipeline_for(encoder, subgraph, frame))
      return encode_call(encoder, *pipeline, frame.args());
  }
  if (encoder.is_relocatable()) throw NotRelocatable{};
  if (!encoder.is_dry_run()) throw NeedsHost{subgraph.identity};
  if (const std::size_t size_bytes = hosted_bytes(subgraph)) encoder.scratch(size_bytes);
}

}  // namespace ferrule::detail
