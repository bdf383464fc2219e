// See Note [Subgraphs on the host].
#include <algorithm>

#include "ferrule/ops.h"
#include "ops/control/bodies.h"
#include "ops/remaking.h"
#include "plan/eval.h"
#include "plan/interruption.h"
#include "plan/subgraphs.h"
#include "runtime/device_scope.h"

namespace ferrule::detail {
namespace {

using Form = Subgraph::Form;

/// An eval takes the turns of a scan that have about so many instructions.
constexpr std::size_t instructions_in_an_eval = 256;

/// The same value, which no transform follows.
Array detached(const Array& a) {
  const Node& node = *a.node();
  Array copy = new_input(node.storage, node.dtype, node.shape, node.device);
  copy.node()->set_layout(node.layout);
  copy.node()->has_aligned_storage = node.has_aligned_storage;
  copy.node()->viewed_bytes = node.viewed_bytes;
  return copy;
}

Arrays run_scan(const Subgraph& scan, const Arrays& inputs) {
  const auto state_count = static_cast<std::ptrdiff_t>(scan.state_count);
  const auto turns = static_cast<std::int64_t>(
      std::max<std::size_t>(instructions_in_an_eval / (scan.body().code.size() + 8), 1));
  Arrays results(inputs.begin(), inputs.begin() + state_count);
  for (const auto& [shape, dtype] : std::span(scan.results).subspan(scan.state_count))
    results.push_back(zeros(shape, dtype));
  InterruptionPoll poll;
  for (std::int64_t turn = 0; turn < scan.length; ++turn) {
    const std::int64_t index = scan.reverse ? scan.length - 1 - turn : turn;
    Arrays operands = inputs;
    std::copy_n(results.begin(), state_count, operands.begin());
    for (std::size_t i = scan.state_count; i < scan.first_constant(); ++i)
      operands[i] = slice_of(inputs[i], index);
    Arrays outputs = run(scan.body(), std::exchange(operands, {}), {});
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      const Array output = std::move(outputs[i]);
      results[i] = i < scan.state_count ? output : set_items(results[i], {index}, output);
    }
    if (turn % turns != turns - 1) continue;
    poll();
    compute(results, Commit::Asynchronous);
  }
  return results;
}

Arrays run_while(const Subgraph& loop, Arrays inputs) {
  InterruptionPoll poll;
  const std::span state(inputs.data(), loop.state_count);
  while (any(state[0]).item<bool>()) {
    poll();
    std::ranges::move(run(loop.body(), inputs, {}), state.begin());
    compute(state, Commit::WillWait);
  }
  return {state.begin(), state.end()};
}

Arrays run_form(const Subgraph& subgraph, Arrays inputs) {
  const DeviceScope scope(subgraph.device);
  switch (subgraph.form) {
    case Form::Call: return run(subgraph.body(), inputs, {});
    case Form::Scan: return run_scan(subgraph, inputs);
    case Form::While: return run_while(subgraph, std::move(inputs));
    case Form::Cond: break;
  }
  return run(subgraph.graphs[inputs[0].item<bool>() ? 0 : 1], {inputs.begin() + 1, inputs.end()},
             {});
}

/// Another thread may have been quicker.
void give_results(const Array& producer, const Arrays& values) {
  const Tape claim({&producer, 1}, current_fusion());
  if (producer.is_evaluated()) return;
  const Arrays& results = producer.node()->as<CustomAttributes>().results;
  for (std::size_t i = 0; i < results.size(); ++i)
    results[i].node()->set_evaluated(values[i].node()->storage);
  producer.node()->set_evaluated(nullptr);
}

}  // namespace

bool run_subgraph_on_host(std::span<const Array> targets, std::optional<std::uint64_t> identity) {
  Array producer(nullptr);
  Arrays inputs;
  {
    const Tape tape(targets, current_fusion());
    const auto has_value = [&](EntryId id) { return tape[tape.base_of(id)].kind == Kind::Input; };
    for (EntryId id = 0; id < tape.size() && producer.node() == nullptr; ++id) {
      const Subgraph* held = tape[id].kind == Kind::Custom ? tape.node(id).subgraph() : nullptr;
      if (held == nullptr || !(identity ? held->identity == *identity
                                        : std::ranges::all_of(tape.inputs(id), has_value)))
        continue;
      producer = tape[id].array;
      inputs.assign(tape.node(id).inputs.begin(), tape.node(id).inputs.end());
    }
  }
  if (producer.node() == nullptr) return false;
  compute(inputs, Commit::Asynchronous);
  std::ranges::transform(inputs, inputs.begin(), detached);
  const Subgraph& subgraph = *producer.node()->subgraph();
  Arrays values = run_form(subgraph, std::move(inputs));
  for (Array& value : values) {
    if (!value.node()->is_dense() || !value.node()->has_aligned_storage)
      value = make_map(MapOp::Cast, value.dtype(), value.shape(), {&value, 1}, subgraph.device);
  }
  compute(values, Commit::Asynchronous);
  give_results(producer, values);
  return true;
}

}  // namespace ferrule::detail
