#include "io/graph_json.h"

#include <algorithm>
#include <array>
#include <bit>
#include <type_traits>
#include <utility>

#include "graph/subgraph.h"
#include "ops/checks.h"
#include "ops/control/bodies.h"
#include "ops/remaking.h"
#include "transforms/checks.h"

namespace ferrule::detail {
namespace {

using nlohmann::json;

struct KindRow {
  Kind kind;
  std::string_view name;
  std::vector<std::string_view> codes = {""};
};

const std::vector<KindRow>& kinds() {
  static const std::vector<KindRow> rows = [] {
    std::vector<std::string_view> maps(map_ops.size());
    std::transform(map_ops.begin(), map_ops.end(), maps.begin(),
                   [](const MapRow& row) { return row.name; });
    return std::vector<KindRow>{
        {Kind::Capture, "array"},
        {Kind::Constant, "constant"},
        {Kind::Iota, "iota"},
        {Kind::Map, "map", maps},
        {Kind::Reduce, "reduce", {"sum", "prod", "max", "min"}},
        {Kind::ArgReduce, "arg_reduce", {"max", "min"}},
        {Kind::Scan, "scan", {"sum", "prod", "max", "min", "logsumexp"}},
        {Kind::ArgSort, "argsort"},
        {Kind::Reshape, "reshape"},
        {Kind::Mark, "reshape", {"identity", "stop_gradient", "result"}},
        {Kind::Transpose, "transpose"},
        {Kind::Broadcast, "broadcast"},
        {Kind::Slice, "slice"},
        {Kind::Alias, "alias"},
        {Kind::SliceUpdate, "slice_update"},
        {Kind::Concatenate, "concatenate"},
        {Kind::Gather, "gather"},
        {Kind::Scatter, "scatter", {"sum", "prod", "max", "min", "overwrite", "distinct"}},
        {Kind::Matmul, "matmul"},
        {Kind::Composite,
         "composite",
         {"rope", "attention", "convolution", "fft", "attention_gradient", "packed_product",
          "attention_statistics", "linalg", "selection", "attention_bias_gradient",
          "stacked_quantized_matmul", "recurrence", "masked_matmul"}}};
  }();
  return rows;
}

template <typename Rows, typename Test>
auto find_or_refuse(const Rows& rows, const Test& test) {
  const auto found = std::find_if(rows.begin(), rows.end(), test);
  if (found == rows.end())
    throw InvalidArgument("it names an op or a dtype that this version lacks.");
  return found;
}

Dtype dtype_from(const json& name) {
  return find_or_refuse(dtype_table,
                        [&](const DtypeRow& row) { return row.name == name.get<std::string>(); })
      ->dtype;
}

template <typename List>
json list_of(const List& numbers) {
  return std::vector<std::int64_t>(numbers.begin(), numbers.end());
}

/// The library would convert any number to any type, even where that is undefined.
template <typename T>
T value_from(const json& value) {
  if constexpr (std::is_enum_v<T>) {
    return static_cast<T>(value_from<std::underlying_type_t<T>>(value));
  } else if constexpr (std::is_integral_v<T> && !std::is_same_v<T, bool>) {
    const bool fits = value.is_number_unsigned() ? std::in_range<T>(value.get<std::uint64_t>())
                                                 : value.is_number_integer() &&
                                                       std::in_range<T>(value.get<std::int64_t>());
    if (!fits) throw InvalidArgument("a number is not whole, or is out of range.");
    return value.get<T>();
  } else {
    return value.get<T>();
  }
}

template <typename List>
List list_from(const json& numbers) {
  List list;
  for (const json& number : numbers.get_ref<const json::array_t&>())
    list.push_back(value_from<typename List::value_type>(number));
  return list;
}

// Each calls `visit` on the fields, in their order in the file.
template <typename Visit>
void for_fields(RopeParameters& rope, const Visit& visit) {
  visit(rope.rotated, rope.interleaved, rope.base, rope.scale, rope.offset, rope.has_offsets);
}
template <typename Visit>
void for_fields(AttentionParameters& attention, const Visit& visit) {
  visit(attention.scale, attention.causal, attention.steps.count, attention.has_sinks,
        attention.is_literal, attention.must_fuse, attention.window);
  for (ScoreStep& step : attention.steps.all) {
    auto bits = std::bit_cast<std::uint32_t>(step.value);  // JSON has no infinities.
    visit(step.op, bits);
    step.value = std::bit_cast<float>(bits);
  }
}
template <typename Visit>
void for_fields(AttentionLogsumexpParameters& logsumexp, const Visit& visit) {
  for_fields(static_cast<AttentionParameters&>(logsumexp), visit);
  visit(logsumexp.terms);
}
template <typename Visit>
void for_fields(AttentionBiasGradientParameters& gradient, const Visit& visit) {
  for_fields(static_cast<AttentionParameters&>(gradient), visit);
  visit(gradient.step);
}
template <typename Visit>
void for_fields(StackedQuantizedMatmulParameters& product, const Visit& visit) {
  visit(product.format.coding, product.format.bits, product.format.group_size,
        product.is_transposed);
}
template <typename Visit>
void for_fields(ConvolutionParameters& convolution, const Visit& visit) {
  ConvolutionShape& shape = convolution.shape;
  visit(shape.batch, shape.channels, shape.filters, shape.groups);
  for (ConvolutionAxis& axis : shape.axes)
    visit(axis.input, axis.taps, axis.output, axis.stride, axis.dilation, axis.padding);
  visit(shape.pass);
}
template <typename Visit>
void for_fields(QuantizedMatmulParameters& product, const Visit& visit) {
  visit(product.format.coding, product.format.bits, product.format.group_size, product.has_indices,
        product.across_groups);
}
template <typename Visit>
void for_fields(MaskedMatmulParameters& product, const Visit& visit) {
  visit(product.block_size);
}
template <typename Visit>
void for_fields(FftParameters& fft, const Visit& visit) {
  FftShape& shape = fft.shape;
  visit(shape.kind, shape.rank, shape.lengths[0], shape.lengths[1], shape.lengths[2], shape.outer,
        shape.inner, fft.scale);
}
template <typename Visit>
void for_fields(LinalgParameters& linalg, const Visit& visit) {
  visit(linalg.routine);
}
template <typename Visit>
void for_fields(SelectionParameters& selection, const Visit& visit) {
  visit(selection.kind, selection.kth);
}
template <typename Visit>
void for_fields(RecurrenceParameters& recurrence, const Visit& visit) {
  visit(recurrence.rule, recurrence.gate, recurrence.part);
}

template <typename Visit>
void for_fields(CompositeAttributes& composite, const Visit& visit) {
  std::visit([&](auto& own) { for_fields(own, visit); }, composite.parameters);
}

/// The same for the attributes of the other kinds. `name` gets the one that the file has as its
/// `op`.
template <typename Visit, typename Name>
void for_attributes(Op& op, const Visit& visit, const Name& name) {
  const auto each = [&](auto& list) { std::ranges::for_each(list, visit); };
  visit_attributes(op, [&]<typename T>(T& own) {
    if constexpr (requires { own.op; }) name(own.op);
    if constexpr (requires { own.mark; }) name(own.mark);
    if constexpr (requires { own.axis; }) visit(own.axis);
    if constexpr (std::is_same_v<T, ConstantAttributes>) visit(own.bits);
    if constexpr (std::is_same_v<T, CaptureAttributes>) visit(own.index);
    if constexpr (std::is_same_v<T, ReduceAttributes>) visit(own.axes);
    if constexpr (std::is_same_v<T, ScanAttributes>) {
      visit(own.reverse);
      visit(own.inclusive);
    }
    if constexpr (std::is_same_v<T, TransposeAttributes>) each(own.order);
    if constexpr (std::is_same_v<T, AliasAttributes>) {
      each(own.strides);
      visit(own.offset_bytes);
    }
    if constexpr (std::is_base_of_v<GatherAttributes, T>) {
      each(own.indexed_axes);
      each(own.walked_axes);
    }
    if constexpr (std::is_same_v<T, SliceAttributes>) {
      for (auto& range : own.axes) visit(range.start);
      for (auto& range : own.axes) visit(range.step);
    }
  });
}

/// Gives the op attributes of its kind, with lists of the lengths that it needs.
void make_room_for_attributes(Op& op, std::size_t input_count, std::size_t count) {
  const std::size_t rank = op.shape.size();
  const auto places = [&](std::size_t first_index) {
    const std::size_t indices = std::min(input_count - std::min(input_count, first_index), count);
    return GatherAttributes{Axes(indices), Axes(count - indices)};
  };
  switch (op.kind) {
    case Kind::Capture: return op.set(CaptureAttributes{});
    case Kind::Constant: return op.set(ConstantAttributes{});
    case Kind::Map: return op.set(MapAttributes{});
    case Kind::Reduce: return op.set(ReduceAttributes{});
    case Kind::ArgReduce: return op.set(ArgReduceAttributes{});
    case Kind::Scan: return op.set(ScanAttributes{});
    case Kind::Concatenate: return op.set(ConcatenateAttributes{});
    case Kind::Mark: return op.set(MarkAttributes{});
    case Kind::Transpose: return op.set(TransposeAttributes{Axes(rank)});
    case Kind::Alias: return op.set(AliasAttributes{Strides(rank), 0});
    case Kind::Slice:
    case Kind::SliceUpdate: return op.set(SliceAttributes{decltype(SliceAttributes::axes)(rank)});
    case Kind::Gather: return op.set(places(1));
    case Kind::Scatter: return op.set(ScatterAttributes{places(2), {}});
    default: break;
  }
}

/// In the order of OutOfBounds.
constexpr std::array<std::string_view, 3> out_of_bounds_names{"ignore", "fill", "raise"};

/// Earlier files lack the field. Of their ops, only ferrule's own rely on an index being ignored:
/// distinct scatters, and gathers by indices that are made from no input and no stored array.
void read_out_of_bounds(Op& op, const json& entry, bool indexes_by_data) {
  const bool gathers = op.kind == Kind::Gather;
  OutOfBounds& mode =
      (gathers ? op.as<GatherAttributes>() : op.as<ScatterAttributes>()).out_of_bounds;
  if (entry.contains("out_of_bounds")) {
    const auto is_named = [&](std::string_view name) {
      return name == entry["out_of_bounds"].get<std::string>();
    };
    mode = static_cast<OutOfBounds>(find_or_refuse(out_of_bounds_names, is_named) -
                                    out_of_bounds_names.begin());
  } else if (gathers ? indexes_by_data
                     : op.as<ScatterAttributes>().op != ScatterOp::OverwriteDistinct) {
    mode = gathers ? checked_read(op.dtype) : OutOfBounds::Raise;
  }
}

json entry_for(Op op) {
  if (op.kind == Kind::Replaced) op.kind = Kind::Reshape;
  const auto row =
      find_or_refuse(kinds(), [&](const KindRow& kind) { return kind.kind == op.kind; });
  json entry{{"kind", row->name},
             {"op", ""},
             {"dtype", name_of(op.dtype)},
             {"shape", list_of(op.shape)},
             {"attributes", json::array()}};
  const auto name = [&](auto code) { entry["op"] = row->codes.at(static_cast<std::size_t>(code)); };
  for_attributes(
      op, [&](auto field) { entry["attributes"].push_back(static_cast<std::int64_t>(field)); },
      name);
  if (op.kind == Kind::Gather || op.kind == Kind::Scatter)
    entry["out_of_bounds"] =
        out_of_bounds_names[static_cast<std::size_t>(op.places().out_of_bounds)];
  if (op.kind != Kind::Composite) return entry;
  CompositeAttributes composite = op.as<CompositeAttributes>();
  name(composite.parameters.index());
  for_fields(composite, [&](auto&... field) { (entry["parameters"].push_back(field), ...); });
  return entry;
}

/// The short form of an attention's fields has its scale, and whether it is causal, has a mask and
/// has sinks.
json with_score_steps(const json& fields) {
  AttentionLogsumexpParameters widest;
  widest.scale = value_from<float>(fields.at(0));
  widest.causal = value_from<bool>(fields.at(1));
  if (value_from<bool>(fields.at(2))) widest.steps.push_back(mask_step);
  widest.has_sinks = value_from<bool>(fields.at(3));
  json all;
  for_fields(widest, [&](auto&... field) { (all.push_back(field), ...); });
  return all;
}

CompositeAttributes composite_from(std::size_t code, Dtype dtype, json fields) {
  const std::array<CompositeParameters, std::variant_size_v<CompositeParameters>> blank{
      RopeParameters{},
      AttentionParameters{},
      ConvolutionParameters{{.dtype = dtype, .axes = {}}},
      FftParameters{},
      AttentionGradientParameters{},
      QuantizedMatmulParameters{},
      AttentionLogsumexpParameters{},
      LinalgParameters{},
      SelectionParameters{},
      AttentionBiasGradientParameters{},
      StackedQuantizedMatmulParameters{},
      RecurrenceParameters{},

      MaskedMatmulParameters{}};
  CompositeAttributes composite{blank.at(code)};
  // The last field of a transform, its scale, may be left out, and so may a convolution's pass.
  if (std::holds_alternative<FftParameters>(composite.parameters)) fields.push_back(1);
  if (std::holds_alternative<ConvolutionParameters>(composite.parameters))
    fields.push_back(ConvolutionPass::Forward);
  // So may RoPE's, and a quantized matmul's.
  if (std::holds_alternative<RopeParameters>(composite.parameters) ||
      std::holds_alternative<QuantizedMatmulParameters>(composite.parameters))
    fields.push_back(false);
  if (attention_in(composite.parameters) != nullptr && fields.size() == 4)
    fields = with_score_steps(fields);
  std::size_t next = 0;
  for_fields(composite, [&]<typename... T>(T&... field) {
    ((field = value_from<T>(fields.at(next++))), ...);
  });
  return composite;
}

Op op_from(const json& entry) {
  const auto name = entry.at("op").get<std::string>();
  const auto row = find_or_refuse(kinds(), [&](const KindRow& kind) {
    return kind.name == entry.at("kind").get<std::string>() &&
           std::ranges::count(kind.codes, name) != 0;
  });
  // A call's result is a barrier, once its rules are gone.
  const std::size_t code =
      name == "result" ? 0 : std::ranges::find(row->codes, name) - row->codes.begin();
  Op op{row->kind, dtype_from(entry.at("dtype")),
        entry.at("on_cpu").get<bool>() ? cpu : default_device(),
        list_from<Shape>(entry.at("shape"))};
  const auto numbers = list_from<Shape>(entry.at("attributes"));
  make_room_for_attributes(op, entry.at("inputs").size(), numbers.size());
  std::size_t next = 0;
  const auto read = [&]<typename T>(T& field) {
    if (next < numbers.size()) field = static_cast<T>(numbers[next]);
    if (next == numbers.size() || static_cast<std::int64_t>(field) != numbers[next++])
      throw InvalidArgument("an op's attribute is missing, or is out of range.");
  };
  for_attributes(op, read, [&]<typename T>(T& field) { field = static_cast<T>(code); });
  if (next != numbers.size()) throw InvalidArgument("an op has too many attributes.");
  if (op.kind == Kind::Composite) op.set(composite_from(code, op.dtype, entry.at("parameters")));
  return op;
}

Array with_lost_rules(const Arrays& arguments, const Array& result) {
  const auto rule = [](const auto&... /*arrays*/) -> Arrays {
    refuse(
        "import_function",
        "it has no derivative, as the rules of its custom_function were not exported. Export the "
        "gradient itself, or put a custom_function around the imported one.");
  };
  return with_rules(arguments, {result}, as_users({rule, rule})).front();
}

/// In the order of Subgraph::Form.
constexpr std::array<std::string_view, 4> form_names{"call", "scan", "while", "cond"};

json entry_for(const Subgraph& subgraph, DeviceId traced_on) {
  json graphs = json::array();
  for (const TracedGraph& graph : subgraph.graphs) graphs.push_back(to_json(graph, traced_on, {}));
  return {{"kind", "subgraph"},
          {"op", form_names[static_cast<std::size_t>(subgraph.form)]},
          {"attributes",
           {subgraph.state_count, subgraph.sequence_count, subgraph.length, subgraph.reverse}},
          {"graphs", graphs}};
}

Arrays apply_subgraph(const json& entry, const Arrays& operands) {
  const auto is_named = [&](std::string_view name) {
    return name == entry.at("op").get<std::string>();
  };
  const json& attributes = entry.at("attributes");
  Subgraph subgraph{
      static_cast<Subgraph::Form>(find_or_refuse(form_names, is_named) - form_names.begin()),
      {},
      value_from<std::uint32_t>(attributes.at(0)),
      value_from<std::uint32_t>(attributes.at(1)),
      value_from<std::int64_t>(attributes.at(2)),
      value_from<bool>(attributes.at(3))};
  const auto fetch = [](const std::string& /*name*/) -> Array {
    throw InvalidArgument("a subgraph captures an array.");
  };
  for (const json& graph : entry.at("graphs"))
    subgraph.graphs.push_back(without_literals(graph_from(graph, fetch)));
  if (!is_sound(subgraph, operands)) throw InvalidArgument("a subgraph does not fit its inputs.");
  return make_subgraph_op(sealed(std::move(subgraph)), operands);
}

}  // namespace

json to_json(const TracedGraph& graph, DeviceId traced_on,
             const std::function<std::string(const Array&)>& store) {
  json inputs = json::array();
  std::vector<std::size_t> numbers;  // In the file, for each value.
  for (const ArraySpec& input : graph.inputs) {
    numbers.push_back(inputs.size());
    inputs.push_back({{"dtype", name_of(input.dtype)}, {"shape", list_of(input.shape)}});
  }
  json ops = json::array();
  std::size_t next = inputs.size();
  const std::vector<ArraySpec> specs = specs_of(graph);
  for (const TracedGraph::Instruction& instruction : graph.code) {
    const Op& op = instruction.op;
    if (op.kind == Kind::Custom && op.subgraph() == nullptr)
      refuse("export_function", "{} cannot be exported.", op.as<CustomAttributes>().name);
    std::vector<std::size_t> operands;
    for (const ValueId id : instruction.inputs) operands.push_back(numbers[id]);
    if (op.kind == Kind::Call) {
      const auto results = operands.end() - instruction.result_count;
      if (!are_users(op.as<CallAttributes>().rules)) {
        numbers.insert(numbers.end(), results, operands.end());
        continue;
      }
      for (const std::size_t result : std::span(results, operands.end())) {
        const auto& [shape, dtype] = specs[numbers.size()];
        json entry = entry_for({Kind::Mark, dtype, cpu, shape, MarkAttributes{Mark::Barrier}});
        entry.update({{"on_cpu", false},
                      {"inputs", json::array({result})},
                      {"custom_rule", std::vector(operands.begin(), results)}});
        numbers.push_back(next++);
        ops.push_back(std::move(entry));
      }
      continue;
    }
    for (ValueId i = 0; i < instruction.result_count; ++i) numbers.push_back(next++);
    json& entry = ops.emplace_back(op.subgraph() != nullptr ? entry_for(*op.subgraph(), traced_on)
                                                            : entry_for(op));
    entry["on_cpu"] = op.device == cpu && traced_on != cpu;
    entry["inputs"] = operands;
    if (op.kind == Kind::Capture)
      entry["name"] = store(graph.captured[op.as<CaptureAttributes>().index]);
  }
  json outputs = json::array();
  for (const ValueId id : graph.outputs) outputs.push_back(numbers[id]);
  return {
      {"inputs", inputs}, {"random_keys", graph.random_keys}, {"ops", ops}, {"outputs", outputs}};
}

TracedGraph graph_from(const json& description,
                       const std::function<Array(const std::string&)>& fetch) {
  const Trace trace;
  Arrays inputs;
  for (const json& input : description.at("inputs"))
    inputs.push_back(
        trace.placeholder({list_from<Shape>(input.at("shape")), dtype_from(input.at("dtype"))}));
  Arrays values = inputs;
  const auto listed = [&](const json& numbers) {
    Arrays arrays;
    for (const auto number : list_from<std::vector<std::size_t>>(numbers)) {
      if (number >= values.size()) throw InvalidArgument("it uses a value before that is made.");
      arrays.push_back(values[number]);
    }
    return arrays;
  };
  std::vector<bool> is_data(inputs.size(), true);  // For each value.
  for (const json& entry : description.at("ops")) {
    const Arrays operands = listed(entry.at("inputs"));
    if (entry.at("kind") == "subgraph") {
      std::ranges::move(apply_subgraph(entry, operands), std::back_inserter(values));
      is_data.resize(values.size(), true);
      continue;
    }
    Op op = op_from(entry);
    const auto has_data_from = [&](std::size_t first) {
      const auto numbers = list_from<std::vector<std::size_t>>(entry.at("inputs"));
      return std::any_of(numbers.begin() + std::min(first, numbers.size()), numbers.end(),
                         [&](std::size_t number) { return is_data[number]; });
    };
    if (op.kind == Kind::Gather || op.kind == Kind::Scatter)
      read_out_of_bounds(op, entry, has_data_from(1));
    is_data.push_back(op.kind == Kind::Capture || has_data_from(0));
    const bool is_made = op.kind == Kind::Capture || is_sound(op, operands);
    if (is_made)
      values.push_back(op.kind == Kind::Capture ? fetch(entry.at("name"))
                                                : apply_one(op, operands));
    if (!is_made || values.back().shape() != op.shape || values.back().dtype() != op.dtype)
      throw InvalidArgument("an op does not fit its inputs.");
    if (entry.contains("custom_rule"))
      values.back() = with_lost_rules(listed(entry["custom_rule"]), values.back());
  }
  TracedGraph graph =
      record(trace, inputs, listed(description.at("outputs")), Coverage::AllMade).graph;
  graph.random_keys = value_from<std::size_t>(description.at("random_keys"));
  const auto is_key = [](const Array& a) { return a.ndim() == 0 && a.dtype() == Dtype::UInt64; };
  if (graph.random_keys > inputs.size() ||
      !std::all_of(inputs.end() - static_cast<std::ptrdiff_t>(graph.random_keys), inputs.end(),
                   is_key))
    throw InvalidArgument("its random keys are not among its inputs.");
  return graph;
}

}  // namespace ferrule::detail
