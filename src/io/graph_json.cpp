#include "io/graph_json.h"

#include <algorithm>
#include <array>
#include <type_traits>
#include <utility>

#include "ops/checks.h"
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
        {Kind::Input, "array"},
        {Kind::Constant, "constant"},
        {Kind::Iota, "iota"},
        {Kind::Map, "map", maps},
        {Kind::Reduce, "reduce", {"sum", "prod", "max", "min"}},
        {Kind::ArgReduce, "arg_reduce", {"max", "min"}},
        {Kind::Scan, "scan", {"sum", "prod", "max", "min", "logsumexp"}},
        {Kind::ArgSort, "argsort"},
        {Kind::Reshape, "reshape", {"", "identity", "stop_gradient", "result"}},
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
          "attention_statistics"}}};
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
  visit(rope.rotated, rope.interleaved, rope.base, rope.scale, rope.offset);
}
template <typename Visit>
void for_fields(AttentionParameters& attention, const Visit& visit) {
  visit(attention.scale, attention.causal, attention.has_mask, attention.has_sinks);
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
  visit(product.format.coding, product.format.bits, product.format.group_size, product.has_indices);
}
template <typename Visit>
void for_fields(FftParameters& fft, const Visit& visit) {
  FftShape& shape = fft.shape;
  visit(shape.kind, shape.rank, shape.lengths[0], shape.lengths[1], shape.lengths[2], shape.outer,
        shape.inner);
}

json parameters_of(const Op& op) {
  json fields = json::array();
  CompositeParameters copy = op.payload_as<CompositePayload>().parameters;
  std::visit(
      [&](auto& own) { for_fields(own, [&](auto&... field) { (fields.push_back(field), ...); }); },
      copy);
  return fields;
}

std::shared_ptr<const Payload> payload_from(const Op& op, json fields) {
  const std::array<CompositeParameters, std::variant_size_v<CompositeParameters>> blank{
      RopeParameters{},
      AttentionParameters{},
      ConvolutionParameters{{.dtype = op.dtype, .axes = {}}},
      FftParameters{},
      AttentionGradientParameters{},
      QuantizedMatmulParameters{},
      AttentionLogsumexpParameters{}};
  auto payload = std::make_shared<CompositePayload>();
  payload->parameters = blank.at(op.code);
  // A convolution's last field, its pass, may be left out.
  if (std::holds_alternative<ConvolutionParameters>(payload->parameters))
    fields.push_back(ConvolutionPass::Forward);
  std::size_t next = 0;
  std::visit(
      [&](auto& own) {
        for_fields(own, [&]<typename... T>(T&... field) {
          ((field = value_from<T>(fields.at(next++))), ...);
        });
      },
      payload->parameters);
  return payload;
}

Op op_from(const json& entry) {
  const auto row = find_or_refuse(kinds(), [&](const KindRow& kind) {
    return kind.name == entry.at("kind").get<std::string>();
  });
  const auto code = find_or_refuse(row->codes,
                                   [&](std::string_view name) {
                                     return name == entry.at("op").get<std::string>();
                                   }) -
                    row->codes.begin();
  Op op{row->kind,
        static_cast<std::uint8_t>(code),
        dtype_from(entry.at("dtype")),
        entry.at("on_cpu").get<bool>() ? cpu : default_device(),
        list_from<Shape>(entry.at("shape")),
        list_from<decltype(Op::attributes)>(entry.at("attributes"))};
  if (op.kind == Kind::Composite) op.payload = payload_from(op, entry.at("parameters"));
  return op;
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
  for (const TracedGraph::Instruction& instruction : graph.code) {
    const Op& op = instruction.op;
    if (op.kind == Kind::Custom)
      refuse("export_function", "{} cannot be exported.", op.payload_as<CustomPayload>().name);
    std::vector<std::size_t> operands;
    for (const ValueId id : instruction.inputs) operands.push_back(numbers[id]);
    if (op.kind == Kind::Call) {
      numbers.insert(numbers.end(), operands.end() - instruction.result_count, operands.end());
      continue;
    }
    const auto row =
        find_or_refuse(kinds(), [&](const KindRow& kind) { return kind.kind == op.kind; });
    numbers.push_back(inputs.size() + ops.size());
    ops.push_back({{"kind", row->name},
                   {"op", row->codes.at(op.code)},
                   {"dtype", name_of(op.dtype)},
                   {"shape", list_of(op.shape)},
                   {"on_cpu", op.device == cpu && traced_on != cpu},
                   {"attributes", list_of(op.attributes)},
                   {"inputs", operands}});
    if (op.kind == Kind::Input) ops.back()["name"] = store(graph.captured[op.attributes[0]]);
    if (op.kind == Kind::Composite) ops.back()["parameters"] = parameters_of(op);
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
  for (const json& entry : description.at("ops")) {
    const Op op = op_from(entry);
    const Arrays operands = listed(entry.at("inputs"));
    const bool is_made = op.kind == Kind::Input || is_sound(op, operands);
    if (is_made)
      values.push_back(op.kind == Kind::Input ? fetch(entry.at("name")) : apply_one(op, operands));
    if (!is_made || values.back().shape() != op.shape || values.back().dtype() != op.dtype)
      throw InvalidArgument("an op does not fit its inputs.");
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
