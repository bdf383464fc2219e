// An exported function is a safetensors file: the captured arrays, and the traces in its metadata.
#include "ferrule/export.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "io/deflate.h"
#include "io/graph_json.h"
#include "io/input.h"
#include "io/output.h"
#include "io/shapeless.h"
#include "ops/checks.h"

namespace ferrule {

using namespace detail;
using nlohmann::json;

namespace {

constexpr std::string_view format_name = "ferrule.function";
/// A file has the later version only if it has a subgraph.
constexpr std::string_view first_version = "1";
constexpr std::string_view latest_version = "2";
/// Each subgraph within another takes four levels of JSON.
constexpr int deepest_traces = 256;

std::pair<Arrays, std::vector<std::string>> flattened(Arrays inputs, const NamedArrays& named) {
  std::vector<std::string> names;
  for (const auto& [name, a] : named) {
    names.push_back(name);
    inputs.push_back(a);
  }
  return {std::move(inputs), std::move(names)};
}

std::string checksum_of(const Checkpoint& contents) {
  std::uint32_t checksum =
      extend_crc(extend_crc(0, contents.metadata.at("traces")), contents.metadata.at("metadata"));
  for (const auto& tensor : contents.arrays)
    checksum = extend_crc(checksum, DenseBytes(tensor.second).bytes());
  return std::to_string(checksum);
}

std::string describe(std::span<const ArraySpec> inputs, const std::vector<std::string>& names) {
  std::vector<std::string> parts;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const std::size_t left = inputs.size() - i;
    parts.push_back(fmt::format("{}{} {}",
                                left <= names.size() ? names[names.size() - left] + "=" : "",
                                name_of(inputs[i].dtype), inputs[i].shape));
  }
  return fmt::format("[{}]", fmt::join(parts, ", "));
}

}  // namespace

void ExportedFunction::add_trace(const Function& function, const Arrays& examples,
                                 const NamedArrays& named, bool shapeless) {
  auto [inputs, names] = flattened(examples, named);
  TracedFunction traced(function, inputs);
  Extra extra{default_device(), nullptr};
  const bool has_sizes = std::ranges::any_of(inputs, [](const Array& a) { return a.ndim() > 0; });
  if (shapeless && has_sizes && !traced.takes_any_sizes())
    extra.other_sizes = std::make_shared<ShapelessTrace>(function, inputs);
  traces_.add(std::make_shared<Traces::Entry>(
      Traces::Entry{std::move(names), std::move(traced), shapeless && !extra.other_sizes, extra}));
}

Arrays ExportedFunction::operator()(const Arrays& positional, const NamedArrays& named) const {
  const auto [inputs, names] = flattened(positional, named);
  if (const auto found = traces_.find(names, inputs)) return found->function(inputs);
  std::vector<std::string> known;
  for (const auto& trace : traces_.entries()) {
    if (const auto& other_sizes = trace->extra.other_sizes; other_sizes && trace->key == names) {
      if (const auto function = other_sizes->for_inputs(inputs)) return (*function)(inputs);
    }
    const TracedGraph& graph = trace->function.graph();
    known.push_back(describe(std::span(graph.inputs).first(graph.inputs.size() - graph.random_keys),
                             trace->key));
  }
  std::vector<ArraySpec> given;
  for (const Array& input : inputs) given.push_back({input.shape(), input.dtype()});
  refuse("import_function", "no trace takes {}. It has those for {}.", describe(given, names),
         fmt::join(known, " and "));
}

void ExportedFunction::save(const SaveTo& to) const {
  Checkpoint contents;
  std::map<const Node*, std::string> names;
  const auto store = [&](const Array& a) {
    const std::string& name = names.emplace(a.node(), std::to_string(names.size())).first->second;
    contents.arrays.emplace(name, a);
    return name;
  };
  json traces = json::array();
  bool has_subgraph = false;
  for (const auto& trace : traces_.entries()) {
    for (const TracedGraph::Instruction& instruction : trace->function.graph().code)
      has_subgraph |= instruction.op.subgraph() != nullptr;
    traces.push_back(to_json(trace->function.graph(), trace->extra.device, store));
    traces.back().update({{"names", trace->key}, {"shapeless", trace->shapeless}});
    if (trace->extra.other_sizes)
      traces.back()["other_sizes"] = trace->extra.other_sizes->to_json(store);
  }
  contents.metadata = {{"format", std::string(format_name)},
                       {"version", std::string(has_subgraph ? latest_version : first_version)},
                       {"traces", traces.dump()},
                       {"metadata", metadata}};
  contents.metadata["checksum"] = checksum_of(contents);
  save_safetensors(to, contents.arrays, contents.metadata);
}

ExportedFunction ExportedFunction::load(const LoadFrom& from) {
  Checkpoint contents = load_safetensors(from);
  const Input input(from);
  Metadata& fields = contents.metadata;
  if (fields["format"] != format_name) input.fail("it is no exported function.");
  if (fields["version"] != first_version && fields["version"] != latest_version)
    input.fail("it has version {} of the format, and this ferrule reads up to {}.",
               shown(fields["version"]), latest_version);
  ExportedFunction function;
  function.metadata = fields["metadata"];
  if (is_too_deep(fields["traces"], deepest_traces) || fields["checksum"] != checksum_of(contents))
    input.fail("it is damaged: its checksum is wrong.");
  const auto fetch = [&](const std::string& name) {
    if (!contents.arrays.contains(name)) throw InvalidArgument("it lacks an array.");
    return contents.arrays.at(name);
  };
  try {
    for (const json& trace : json::parse(fields["traces"])) {
      const TracedFunction traced(std::make_shared<const TracedGraph>(graph_from(trace, fetch)));
      Extra extra{default_device(), nullptr};
      if (trace.contains("other_sizes"))
        extra.other_sizes = std::make_shared<ShapelessTrace>(trace["other_sizes"], fetch);
      function.traces_.add(std::make_shared<Traces::Entry>(
          Traces::Entry{trace.at("names"), traced, trace.at("shapeless"), extra}));
    }
  } catch (const InvalidArgument& error) {
    input.fail("it is damaged: {}", error.what());
  } catch (const json::exception& error) {
    input.fail("it is damaged: {}.", shown(error.what()));
  }
  return function;
}

}  // namespace ferrule
