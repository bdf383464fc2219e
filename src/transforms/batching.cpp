// vmap. The function is traced for one of the batch, and each op is then made for all of it, with
// the batch along a new first axis.
#include <algorithm>

#include "ferrule/ops.h"
#include "ferrule/transforms.h"
#include "ops/checks.h"
#include "ops/composites.h"
#include "ops/indexing/windows.h"
#include "ops/remaking.h"
#include "runtime/device_scope.h"
#include "transforms/checks.h"
#include "transforms/control_flow.h"

namespace ferrule {

using namespace detail;

namespace {

struct Batched {
  Array value;
  bool has_batch = false;

  [[nodiscard]] int rank() const { return value.ndim() - (has_batch ? 1 : 0); }
  [[nodiscard]] Array whole(std::int64_t size) const {
    return has_batch ? value : broadcast_to(value, with_first_axis(size, value.shape()));
  }
  /// So that it broadcasts against others of that rank.
  [[nodiscard]] Array aligned(std::size_t wanted) const {
    if (!has_batch) return value;
    Shape shape = value.shape();
    while (shape.size() <= wanted) shape.insert(shape.begin() + 1, 1);
    return reshape(value, shape);
  }
};

class Batcher {
 public:
  explicit Batcher(std::int64_t size) : size_(size) {}

  [[nodiscard]] std::vector<Batched> run(const TracedGraph& graph,
                                         std::vector<Batched> values) const {
    for (const TracedGraph::Instruction& instruction : graph.code) {
      const Op& op = instruction.op;
      std::vector<Batched> inputs;
      for (const ValueId id : instruction.inputs) inputs.push_back(values[id]);
      const bool has_batch =
          std::any_of(inputs.begin(), inputs.end(), [](const Batched& a) { return a.has_batch; });
      const DeviceScope scope(op.device);
      if (op.kind == Kind::Capture) {
        values.push_back({graph.captured[op.as<CaptureAttributes>().index]});
      } else if (!op.has_several_results()) {
        values.push_back(
            {has_batch ? apply_to_batch(op, inputs) : apply_one(op, plain(inputs)), has_batch});
      } else {
        const Arrays results = !has_batch              ? apply_several(op, plain(inputs))
                               : op.kind == Kind::Call ? call(op, inputs)
                                                       : custom(op, inputs);
        for (const Array& result : results) values.push_back({result, has_batch});
      }
    }
    std::vector<Batched> outputs;
    outputs.reserve(graph.outputs.size());
    for (const ValueId id : graph.outputs) outputs.push_back(values[id]);
    return outputs;
  }

 private:
  using Inputs = std::span<const Batched>;

  static Arrays plain(Inputs inputs) {
    Arrays arrays;
    for (const Batched& input : inputs) arrays.push_back(input.value);
    return arrays;
  }

  static BatchAxes axes_of(Inputs inputs) {
    BatchAxes axes;
    for (const Batched& input : inputs)
      axes.push_back(input.has_batch ? std::optional(0) : std::nullopt);
    return axes;
  }

  [[nodiscard]] Arrays wholes(Inputs inputs) const {
    Arrays arrays;
    for (const Batched& input : inputs) arrays.push_back(input.whole(size_));
    return arrays;
  }

  [[nodiscard]] Array apply_to_batch(const Op& single, Inputs inputs) const {
    Op op = single;
    op.shape = with_first_axis(size_, single.shape);
    if (size_ == 0) return zeros(op.shape, op.dtype);
    Arrays operands = wholes(inputs);
    switch (op.kind) {
      case Kind::Map:
      case Kind::Matmul:
      case Kind::Broadcast:
        for (std::size_t i = 0; i < inputs.size(); ++i)
          operands[i] = inputs[i].aligned(single.shape.size());
        break;
      case Kind::Reduce: op.as<ReduceAttributes>().axes <<= 1; break;
      case Kind::ArgReduce: ++op.as<ArgReduceAttributes>().axis; break;
      case Kind::Scan: ++op.as<ScanAttributes>().axis; break;
      case Kind::Concatenate: ++op.as<ConcatenateAttributes>().axis; break;
      case Kind::Transpose: lead_with_batch(op.as<TransposeAttributes>().order); break;
      case Kind::Slice:
      case Kind::SliceUpdate: {
        auto& axes = op.as<SliceAttributes>().axes;
        axes.insert(axes.begin(), {0, 1});
        break;
      }
      case Kind::Alias: {
        Strides& strides = op.as<AliasAttributes>().strides;
        strides = with_first_axis(operands[0].size() / size_, strides);
        break;
      }
      case Kind::Gather: index_batch(op.as<GatherAttributes>(), inputs, operands); break;
      case Kind::Scatter: index_batch(op.as<ScatterAttributes>(), inputs, operands); break;
      case Kind::Composite: return composite(single, inputs);
      case Kind::Reshape:
      case Kind::Mark:
      case Kind::CallResult:
      case Kind::Replaced:
      case Kind::ArgSort:
      case Kind::Sort:
      // These have no inputs, or several results.
      case Kind::Input:
      case Kind::Capture:
      case Kind::Constant:
      case Kind::Iota:
      case Kind::Placeholder:
      case Kind::Formula:
      case Kind::Custom:
      case Kind::Result:
      case Kind::Output:
      case Kind::Call: break;
    }
    return apply_one(op, operands);
  }

  /// Moves the axes up by one, and puts the batch's in front. -1 stands for no axis.
  static void lead_with_batch(Axes& axes) {
    for (int& axis : axes) axis += axis >= 0 ? 1 : 0;
    axes.insert(axes.begin(), 0);
  }

  /// The domain walks along the table's batch.
  static void index_batch(GatherAttributes& places, Inputs inputs, Arrays& operands) {
    for (std::size_t i = inputs.size() - places.indexed_axes.size(); i < inputs.size(); ++i)
      operands[i] = inputs[i].aligned(places.walked_axes.size());
    for (int& axis : places.indexed_axes) ++axis;
    lead_with_batch(places.walked_axes);
  }

  /// Where it can, the batch joins the one that the op has already.
  [[nodiscard]] Array composite(const Op& op, Inputs inputs) const {
    const auto& attributes = op.as<CompositeAttributes>();
    CompositeParameters parameters = attributes.parameters;
    const auto* attention = attention_in(parameters);
    const auto* product = std::get_if<QuantizedMatmulParameters>(&parameters);
    const bool picks = product != nullptr && product->has_indices;
    auto* convolution = std::get_if<ConvolutionParameters>(&parameters);
    const bool sums_batch =
        convolution != nullptr && convolution->shape.pass == ConvolutionPass::WeightGradient;
    const auto* masked = std::get_if<MaskedMatmulParameters>(&parameters);
    const auto* rope = std::get_if<RopeParameters>(&parameters);
    const auto is_offsets = [&](std::size_t i) {
      return rope != nullptr && rope->has_offsets && i + 1 == inputs.size();
    };
    // Frequencies, weights and sinks serve a whole batch.
    const auto is_shared = [&](std::size_t i) {
      if (std::holds_alternative<LinalgParameters>(parameters) ||
          std::holds_alternative<RecurrenceParameters>(parameters) || masked != nullptr)
        return false;
      return attention == nullptr ? i > 0 && !is_offsets(i)
                                  : attention->has_sinks && i == attention->end_of_arrays();
    };
    const bool has_no_batch = picks || sums_batch ||
                              op.composite<AttentionBiasGradientParameters>() != nullptr ||
                              op.composite<StackedQuantizedMatmulParameters>() != nullptr;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (!has_no_batch && !(is_shared(i) && inputs[i].has_batch)) continue;
      const auto decompose = [&](const Arrays& given) {
        return Arrays{attributes.decomposition(given, parameters, op.device)};
      };
      return vmap(decompose, axes_of(inputs))(plain(inputs)).front();
    }
    Arrays operands = plain(inputs);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (is_shared(i)) continue;
      // A score array repeats along the batch by itself.
      if (!inputs[i].has_batch && attention != nullptr && attention->is_score_array(i)) continue;
      const int rank = is_offsets(i) ? 1 : inputs[masked != nullptr ? i : 0].rank();
      const Array aligned = Batched{inputs[i].whole(size_), true}.aligned(rank);
      Shape shape = aligned.shape();
      shape.insert(shape.begin() + 1, op.shape[0] / aligned.shape(1));
      operands[i] = flatten(broadcast_to(expand_dims(aligned, 1), shape), 0, 2);
    }
    if (convolution != nullptr) convolution->shape.batch *= size_;
    return reshape(
        std::visit([&](const auto& own) { return composite_of(operands, own); }, parameters),
        with_first_axis(size_, op.shape));
  }

  [[nodiscard]] Arrays custom(const Op& op, Inputs inputs) const {
    if (const Subgraph* subgraph = op.subgraph()) {
      Flags has_batch;
      for (const Batched& input : inputs) has_batch.push_back(input.has_batch);
      return batch_subgraph(*subgraph, plain(inputs), has_batch, size_);
    }
    const Arrays& examples = op.as<CustomAttributes>().results;
    std::vector<Arrays> parts(examples.size());
    for (std::int64_t item = 0; item < size_; ++item) {
      Arrays operands;
      for (const Batched& input : inputs)
        operands.push_back(input.has_batch ? take(input.value, item, 0) : input.value);
      const Arrays results = apply_several(op, operands);
      for (std::size_t i = 0; i < results.size(); ++i) parts[i].push_back(results[i]);
    }
    Arrays stacks;
    for (std::size_t i = 0; i < parts.size(); ++i)
      stacks.push_back(size_ == 0
                           ? zeros(with_first_axis(0, examples[i].shape()), examples[i].dtype())
                           : stack(parts[i]));
    return stacks;
  }

  [[nodiscard]] Arrays by_rule(const CustomRules& rules, Inputs arguments,
                               const Arrays& usual) const {
    auto [results, axes] = rules.vmap(plain(arguments), axes_of(arguments));
    if (axes.size() != results.size())
      refuse("custom_function", "the vmap rule gave {} outputs and {} axes.", results.size(),
             axes.size());
    for (std::size_t i = 0; i < results.size(); ++i)
      results[i] = axes[i] ? moveaxis(results[i], *axes[i], 0) : Batched{results[i]}.whole(size_);
    return matched("custom_function", "batched output", results, "function's", usual);
  }

  /// The rules for derivatives are batched too, for a transform outside this one.
  [[nodiscard]] Arrays call(const Op& op, Inputs inputs) const {
    const auto& attributes = op.as<CallAttributes>();
    const CustomRules& rules = attributes.rules;
    const Inputs arguments = inputs.first(attributes.argument_count);
    const auto count = static_cast<std::ptrdiff_t>(arguments.size());
    Arrays results = wholes(inputs.subspan(count));
    if (rules.vmap && std::any_of(arguments.begin(), arguments.end(),
                                  [](const Batched& a) { return a.has_batch; }))
      results = by_rule(rules, arguments, results);
    const auto joined = [](Arrays first, const Arrays& second) {
      first.insert(first.end(), second.begin(), second.end());
      return first;
    };
    CustomRules batched;
    if (rules.vjp) {
      batched.vjp = [=, rule = rules.vjp](const Arrays& primals, const Arrays& cotangents,
                                          const Arrays& outputs) {
        return vmap([&](const Arrays& all) {
          const auto last = all.end() - static_cast<std::ptrdiff_t>(outputs.size());
          return rule({all.begin(), all.begin() + count}, {all.begin() + count, last},
                      {last, all.end()});
        })(joined(joined(primals, cotangents), outputs));
      };
    }
    if (rules.jvp) {
      batched.jvp = [=, rule = rules.jvp](const Arrays& primals, const Arrays& tangents) {
        return vmap([&](const Arrays& all) {
          return rule({all.begin(), all.begin() + count}, {all.begin() + count, all.end()});
        })(joined(primals, tangents));
      };
    }
    if (are_users(rules)) batched = as_users(std::move(batched));
    return with_rules(wholes(arguments), std::move(results), std::move(batched));
  }

  std::int64_t size_;
};

std::optional<int> axis_for(const BatchAxes& axes, std::size_t index, std::size_t count,
                            std::string_view side) {
  if (axes.empty()) return 0;
  if (axes.size() != count)
    refuse("vmap", "there are {} axes for {} {}.", axes.size(), count, side);
  return axes[index];
}

int checked_batch_axis(int axis, int rank, std::string_view side, std::size_t index) {
  if (axis < -rank || axis >= rank)
    refuse("vmap", "{} {} has {} axes with its batch, so that cannot lie along axis {}.", side,
           index, rank, axis);
  return axis;
}

}  // namespace

Function vmap(Function function, BatchAxes input_axes, BatchAxes output_axes) {
  return vmap(std::move(function), std::move(input_axes),
              [axes = std::move(output_axes)] { return axes; });
}

Function vmap(Function function, BatchAxes input_axes,
              std::function<BatchAxes()> find_output_axes) {
  return [function = std::move(function), input_axes = std::move(input_axes),
          find_output_axes = std::move(find_output_axes)](const Arrays& inputs) {
    const Trace trace;
    Arrays arguments = inputs;
    Arrays placeholders;
    std::vector<Batched> batches;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const std::optional<int> axis = axis_for(input_axes, i, inputs.size(), "inputs");
      if (!axis) continue;
      const Array batch =
          moveaxis(inputs[i], checked_batch_axis(*axis, inputs[i].ndim(), "input", i), 0);
      if (!batches.empty() && batch.shape(0) != batches[0].value.shape(0))
        refuse("vmap", "input {} has a batch of {}, and an earlier one of {}.", i, batch.shape(0),
               batches[0].value.shape(0));
      batches.push_back({batch, true});
      arguments[i] = trace.placeholder(
          {Shape(batch.shape().begin() + 1, batch.shape().end()), batch.dtype()}, batch.device());
      placeholders.push_back(arguments[i]);
    }
    if (batches.empty()) refuse("vmap", "at least one input must have a batch.");
    const std::int64_t size = batches[0].value.shape(0);
    const TracedGraph graph =
        record(trace, placeholders, function(arguments), Coverage::Dependents).graph;
    const std::vector<Batched> results = Batcher(size).run(graph, std::move(batches));
    const BatchAxes output_axes = find_output_axes();
    Arrays outputs;
    for (std::size_t i = 0; i < results.size(); ++i) {
      const std::optional<int> axis = axis_for(output_axes, i, results.size(), "outputs");
      if (!axis && results[i].has_batch)
        refuse("vmap", "output {} differs along the batch, so it needs an axis for that.", i);
      outputs.push_back(
          axis ? moveaxis(results[i].whole(size), 0,
                          checked_batch_axis(*axis, results[i].rank() + 1, "output", i))
               : results[i].value);
    }
    return outputs;
  };
}

}  // namespace ferrule
