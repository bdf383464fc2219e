// Tracing a function once and building its graph again.
#include <algorithm>
#include <atomic>
#include <mutex>
#include <unordered_set>

#include "base/environment.h"
#include "ferrule/ops.h"
#include "ferrule/transforms.h"

#include "graph/size_reads.h"
#include "ops/checks.h"
#include "ops/random_keys.h"
#include "transforms/compiled_calls.h"

namespace ferrule {

using namespace detail;

namespace {

thread_local int compiling_depth = 0;

std::atomic<bool>& compiling_is_on() {
  static std::atomic<bool> on{environment_flag("FERRULE_COMPILE", true)};
  return on;
}

std::shared_ptr<const TracedGraph> graph_of(const Function& function, const Arrays& examples,
                                            RandomKeys keys) {
  struct Depth {
    Depth() { ++compiling_depth; }
    ~Depth() { --compiling_depth; }
  } const depth;
  const Trace trace;
  const SizeWatch watch;
  Arrays inputs;
  for (const Array& example : examples)
    inputs.push_back(trace.placeholder({example.shape(), example.dtype()}));
  const Arrays arguments = inputs;
  const auto draw = [&] { return inputs.emplace_back(trace.placeholder({{}, Dtype::UInt64})); };
  const RandomKeyScope scope(keys == RandomKeys::Fresh ? std::function<Array()>(draw) : nullptr);
  const Arrays outputs = function(arguments);
  const bool depends_on_sizes = SizeWatch::has_seen(trace.number());
  Traced traced = record(trace, inputs, outputs, Coverage::AllMade);
  traced.graph.is_element_wise &= !depends_on_sizes;
  traced.graph.random_keys = inputs.size() - examples.size();
  return std::make_shared<const TracedGraph>(std::move(traced.graph));
}

}  // namespace

TracedFunction::TracedFunction(const Function& function, const Arrays& examples, RandomKeys keys)
    : TracedFunction(graph_of(function, examples, keys)) {}

TracedFunction::TracedFunction(std::shared_ptr<const TracedGraph> graph)
    : graph_(std::move(graph)), call_(std::make_shared<const CompiledCall>(graph_)) {}

bool TracedFunction::takes_any_sizes() const { return graph_->is_element_wise; }

bool TracedFunction::takes(const Arrays& inputs, bool any_sizes) const {
  const bool resizes = any_sizes && takes_any_sizes();
  return inputs.size() + graph_->random_keys == graph_->inputs.size() &&
         std::equal(
             inputs.begin(), inputs.end(), graph_->inputs.begin(),
             [&](const Array& a, const ArraySpec& spec) {
               return a.dtype() == spec.dtype &&
                      (resizes ? a.shape().size() == spec.shape.size() : a.shape() == spec.shape);
             });
}

std::vector<bool> TracedFunction::captures(const Arrays& arrays) const {
  std::unordered_set<const Node*> captured;
  for (const Array& a : graph_->captured) captured.insert(a.node());
  std::vector<bool> found;
  for (const Array& a : arrays) found.push_back(captured.contains(a.node()));
  return found;
}

Arrays TracedFunction::operator()(const Arrays& inputs) const {
  const bool resizes = !takes(inputs);
  if (resizes && !takes(inputs, true))
    refuse("compile", "the function was traced for inputs of other shapes or dtypes.");
  if (graph_->random_keys == 0) return (*call_)(inputs, resizes);
  Arrays all = inputs;
  while (all.size() < graph_->inputs.size()) all.push_back(next_random_key(default_device()));
  return (*call_)(all, resizes);
}

bool is_compiling() { return compiling_depth > 0; }
bool set_compiling(bool on) { return compiling_is_on().exchange(on); }
bool is_compiling_on() { return compiling_is_on().load(std::memory_order_relaxed); }

Function compile(Function function, bool shapeless) {
  using Traces = TraceCache<DeviceId>;
  return [function = std::move(function), shapeless, mutex = std::make_shared<std::mutex>(),
          traces = std::make_shared<Traces>()](const Arrays& inputs) {
    if (!is_compiling_on() || is_compiling()) return function(inputs);
    std::unique_lock lock(*mutex);
    auto entry = traces->find(default_device(), inputs);
    lock.unlock();
    if (!entry) {
      entry = std::make_shared<Traces::Entry>(
          Traces::Entry{default_device(), TracedFunction(function, inputs), shapeless});
      const std::lock_guard adding(*mutex);
      traces->add(entry);
    }
    return entry->function(inputs);
  };
}

}  // namespace ferrule
