#include "io/shapeless.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <random>
#include <set>

#include "ferrule/ops/elementwise.h"
#include "io/graph_json.h"
#include "ops/checks.h"
#include "runtime/device_scope.h"

namespace ferrule::detail {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SizeFormula, factors, scale, offset, divisor, term, sign)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(FreeSize, axes, example, step, least)

namespace {

using nlohmann::json;
using Numbers = std::vector<std::int64_t>;

/// An integer of a graph's JSON, or the bits of a whole float32 constant, such as a mean's count.
struct Field {
  json* value;
  bool is_float;

  [[nodiscard]] float as_float() const { return std::bit_cast<float>(value->get<std::uint32_t>()); }
  [[nodiscard]] std::int64_t get() const {
    return is_float ? static_cast<std::int64_t>(as_float()) : value->get<std::int64_t>();
  }
  void set(std::int64_t number) const {
    *value =
        is_float ? std::int64_t{std::bit_cast<std::uint32_t>(static_cast<float>(number))} : number;
  }
};

void collect_fields(json& part, std::vector<Field>& fields) {
  if (part.is_number_integer()) fields.push_back({&part, false});
  if (!part.is_structured()) return;
  const bool is_constant = part.is_object() && part.value("kind", "") == "constant";
  if (!is_constant || part.at("dtype").get<std::string>().find("int") != std::string::npos) {
    for (json& child : part) collect_fields(child, fields);
    return;
  }
  const Field bits{&part.at("attributes").at(0), true};
  if (part["dtype"] == "float32" && bits.value->is_number_integer() &&
      std::abs(bits.as_float()) < 0x1p48F && bits.as_float() == std::trunc(bits.as_float()))
    fields.push_back(bits);
  collect_fields(part.at("shape"), fields);
}

/// In the order of the lists, and of the keys' names.
std::vector<Field> fields_of(json& graph) {
  std::vector<Field> fields;
  collect_fields(graph, fields);
  return fields;
}

[[noreturn]] void refuse_export(std::string_view cause) {
  refuse("export_function",
         "this function cannot be shapeless, as {}. Export a trace for each set of shapes instead.",
         cause);
}

/// The kind and the element-wise op of each instruction that an axis of size 1 does not do away
/// with.
std::vector<std::pair<Kind, MapOp>> arithmetic_of(const TracedFunction& function) {
  std::vector<std::pair<Kind, MapOp>> ops;
  for (const TracedGraph::Instruction& instruction : function.graph().code) {
    const Op& op = instruction.op;
    if (op.kind == Kind::Map && !op.is_map(MapOp::Cast))
      ops.emplace_back(op.kind, op.as<MapAttributes>().op);
    if (op.kind == Kind::Matmul || op.kind == Kind::Composite)
      ops.emplace_back(op.kind, MapOp::Cast);
  }
  return ops;
}

bool have_equal_values(const Array& a, const Array& b) {
  return a.node() == b.node() || (a.dtype() == b.dtype() && array_equal(a, b, true).item<bool>());
}

}  // namespace

/// Traces of the function at random values of its free sizes, and the numbers in each.
class ShapelessTrace::Sampler {
 public:
  Sampler(const Function& function, const Arrays& examples, ShapelessTrace& owner)
      : function_(function), examples_(examples), owner_(owner) {}

  [[nodiscard]] std::size_t count() const { return free_values.size(); }

  /// Some lie near the example, and some far enough for a large stride to show.
  Numbers draw() {
    Numbers values;
    for (const FreeSize& size : owner_.free_sizes_) {
      const std::int64_t near = size.step > 0 ? 32 : size.example - 2;
      const std::int64_t most =
          size.step > 0 && random_() % 2 == 0 ? near + 4 * size.example / size.step : near;
      values.push_back(size.example + size.step * static_cast<std::int64_t>(1 + random_() % most));
    }
    return values;
  }

  /// Values for which the two lists of formulas disagree, if any are found.
  std::optional<Numbers> draw_between(const std::vector<SizeFormula>& a,
                                      const std::vector<SizeFormula>& b) {
    constexpr int most_draws = 50000;
    if (json(a) == json(b)) return std::nullopt;
    for (int i = 0; i < most_draws; ++i) {
      if (Numbers values = draw(); evaluate(a, values) != evaluate(b, values)) return values;
    }
    return std::nullopt;
  }

  /// False if the function refuses them. Where two are equal, an op may happen to do nothing.
  bool add(const Numbers& values) {
    constexpr int most_tries = 500;
    if (++tries_ > most_tries) refuse_export("it refuses most sizes");
    if (std::set(values.begin(), values.end()).size() < values.size()) return false;
    const std::optional<TracedFunction> traced =
        trace_at(function_, examples_, owner_.free_sizes_, values);
    if (!traced) return false;
    Arrays captured;
    json graph = detail::to_json(traced->graph(), owner_.device_, [&](const Array& a) {
      captured.push_back(a);
      return std::to_string(captured.size() - 1);
    });
    if (count() == 0) {
      owner_.graph_ = graph;
      owner_.captured_ = captured;
    }
    Numbers& own = numbers.emplace_back();
    for (const Field& field : fields_of(graph)) {
      own.push_back(field.get());
      *field.value = nullptr;
    }
    if (count() == 0) outline_ = graph;
    if (graph != outline_)
      refuse_export("its ops, or a constant that is no whole number, change with the sizes");
    if (!std::ranges::equal(captured, owner_.captured_, have_equal_values))
      refuse_export("it makes an array on the host that changes with the sizes");
    free_values.push_back(values);
    return true;
  }

  // For each sample.
  std::vector<Numbers> free_values;
  std::vector<Numbers> numbers;

 private:
  const Function& function_;
  const Arrays& examples_;
  ShapelessTrace& owner_;
  json outline_;               ///< The graph without its numbers.
  std::mt19937_64 random_{0};  // NOLINT(cert-msc32-c,cert-msc51-cpp): an export must repeat.
  int tries_ = 0;
};

ShapelessTrace::ShapelessTrace(const Function& function, const Arrays& examples)
    : free_sizes_(find_free_sizes(function, examples)) {
  constexpr std::size_t first_samples = 10;
  constexpr int confirmations = 4;
  if (free_sizes_.empty()) refuse_export("it refuses other sizes, or makes other ops for each");
  Sampler sampler(function, examples, *this);
  while (sampler.count() < first_samples) sampler.add(sampler.draw());
  std::vector<SizeFormula> alternatives = fit(sampler);
  for (int confirmed = 0; confirmed < confirmations;) {
    const std::optional<Numbers> open = sampler.draw_between(formulas_, alternatives);
    const Numbers values = open ? *open : sampler.draw();
    if (!sampler.add(values)) continue;
    Numbers predicted = sampler.numbers.front();
    const Numbers sizes = evaluate(formulas_, values);
    for (const auto& [place, size] : fields_) predicted[place] = sizes[size];
    confirmed = !open && predicted == sampler.numbers.back() ? confirmed + 1 : 0;
    if (confirmed == 0) alternatives = fit(sampler);
  }
  // The samples have neither a size of 1 nor the example's, and functions often branch on those.
  const auto expected = arithmetic_of(at(sampler.free_values.front()));
  for (std::size_t i = 0; i < free_sizes_.size(); ++i) {
    for (const std::int64_t size : {std::int64_t{1}, free_sizes_[i].example}) {
      Numbers values = sampler.free_values.front();
      values[i] = size;
      const std::optional<TracedFunction> traced =
          trace_at(function, examples, free_sizes_, values);
      if (traced && arithmetic_of(*traced) != expected) free_sizes_[i].least = size + 1;
    }
  }
}

std::vector<SizeFormula> ShapelessTrace::fit(const Sampler& sampler) {
  const auto column = [](const std::vector<Numbers>& rows, std::size_t place) {
    Numbers values;
    values.reserve(rows.size());
    for (const Numbers& row : rows) values.push_back(row[place]);
    return values;
  };
  std::vector<Numbers> free_columns;
  free_columns.reserve(free_sizes_.size());
  for (std::size_t i = 0; i < free_sizes_.size(); ++i)
    free_columns.push_back(column(sampler.free_values, i));
  SizeFitter fitter(std::move(free_columns));
  fields_.clear();
  for (std::size_t place = 0; place < sampler.numbers.front().size(); ++place) {
    const Numbers values = column(sampler.numbers, place);
    if (std::ranges::count(values, values[0]) == std::ssize(values)) continue;
    const std::optional<std::size_t> size = fitter.explain(values);
    if (!size) refuse_export("it has a size that is no sum, product or quotient of others");
    fields_.emplace_back(place, *size);
  }
  formulas_ = fitter.formulas();
  return fitter.alternatives();
}

ShapelessTrace::ShapelessTrace(const json& description,
                               const std::function<Array(const std::string&)>& fetch)
    : graph_(description.at("graph")) {
  // The library would convert a float to an integer even where that is undefined.
  for (const char* key : {"free_sizes", "formulas", "fields"}) {
    if (std::ranges::any_of(description.at(key).flatten(), &json::is_number_float))
      throw InvalidArgument("a number is not whole.");
  }
  description["free_sizes"].get_to(free_sizes_);
  description["formulas"].get_to(formulas_);
  description["fields"].get_to(fields_);
  for (const json& name : description.at("arrays")) captured_.push_back(fetch(name));
  if (std::ranges::any_of(free_sizes_, [](const FreeSize& size) {
        return size.axes.empty() || size.step == 0 || size.example < 0;
      }))
    throw InvalidArgument("a free size has no axis or no step.");
}

json ShapelessTrace::to_json(const std::function<std::string(const Array&)>& store) const {
  json names = json::array();
  for (const Array& a : captured_) names.push_back(store(a));
  return {{"graph", graph_},
          {"arrays", names},
          {"free_sizes", free_sizes_},
          {"formulas", formulas_},
          {"fields", fields_}};
}

TracedFunction ShapelessTrace::at(const Numbers& free_values) const {
  const DeviceScope scope(device_);
  const Numbers sizes = evaluate(formulas_, free_values);
  json graph = graph_;
  const std::vector<Field> fields = fields_of(graph);
  for (const auto& [place, size] : fields_) fields.at(place).set(sizes.at(size));
  const auto fetch = [&](const std::string& name) { return captured_.at(std::stoul(name)); };
  return TracedFunction(std::make_shared<const TracedGraph>(graph_from(graph, fetch)));
}

std::optional<TracedFunction> ShapelessTrace::for_inputs(const Arrays& inputs) const {
  const std::lock_guard lock(mutex_);
  if (const auto found = recent_.find({}, inputs)) return found->function;
  Numbers values;
  for (const FreeSize& size : free_sizes_) {
    const auto [input, axis] = size.axes.front();
    if (input >= inputs.size() || axis >= inputs[input].shape().size()) return std::nullopt;
    values.push_back(inputs[input].shape()[axis]);
    if (values.back() < size.least || (values.back() - size.example) % size.step != 0)
      return std::nullopt;
  }
  try {
    TracedFunction function = at(values);
    if (!function.takes(inputs)) return std::nullopt;
    using Entry = TraceCache<std::monostate>::Entry;
    recent_.add(std::make_shared<Entry>(Entry{{}, function, false}));
    return function;
  } catch (const InvalidArgument&) {
    return std::nullopt;  // An op does not fit at these sizes, as a window that is longer than its
                          // input.
  } catch (const json::exception&) {
    refuse<IoError>("import_function", "its shapeless trace is damaged.");
  } catch (const std::logic_error&) {
    refuse<IoError>("import_function",
                    "its shapeless trace names a number or an array that it lacks.");
  }
}

}  // namespace ferrule::detail
