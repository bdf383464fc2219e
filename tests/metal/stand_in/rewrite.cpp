#include "rewrite.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "custom/msl/tokens.h"

namespace stand_in {
namespace {

struct Attribute {
  std::string name;
  std::string argument;
};

class Rewriter {
 public:
  explicit Rewriter(const std::string& source) : tokens_(source) {}

  Rewritten run() {
    for (std::size_t i = 0; i < tokens_.size(); ++i) {
      if (at(i) == "kernel" && at(i + 1) == "void" && at(i + 3) == "(")
        rewrite_kernel(i, tokens_.parent(i) != tokens_.size());
      if (at(i) == "constant" && at(i + 5) == "function_constant") rewrite_constant(i);
      // Unrolling changes no result, and would double the time to compile.
      if (at(i).starts_with("#pragma unroll")) tokens_.output(i).clear();
    }
    result_.text = tokens_.written();
    return std::move(result_);
  }

 private:
  [[nodiscard]] const std::string& at(std::size_t i) const { return tokens_.at(i).output; }

  [[nodiscard]] std::string join(std::size_t begin, std::size_t end) const {
    std::string text;
    for (std::size_t i = begin; i < end; ++i)
      text += (tokens_.at(i).before.empty() ? "" : " ") + at(i);
    return text;
  }

  [[nodiscard]] std::size_t end_of_parameter(std::size_t i, std::size_t close) const {
    for (int depth = 0; i < close && (depth != 0 || at(i) != ","); i = tokens_.skip(i))
      depth += static_cast<int>(at(i) == "<") - static_cast<int>(at(i) == ">");
    return i;
  }

  /// Erases the attribute that ends before `end`, if there is one, and moves `end` to its start.
  Attribute take_attribute(std::size_t& end) {
    if (end < 5 || at(end - 1) != "]" || at(end - 2) != "]") return {};
    const bool has_argument = end >= 8 && at(end - 3) == ")";
    const std::size_t begin = end - (has_argument ? 8 : 5);
    Attribute attribute{at(begin + 2), has_argument ? at(begin + 4) : ""};
    while (end > begin) tokens_.output(--end).clear();
    return attribute;
  }

  void rewrite_constant(std::size_t i) {
    std::size_t end = tokens_.find(i, {";"});
    const unsigned long index = std::atol(take_attribute(end).argument.c_str());
    result_.constants[index] = at(i + 1);
    constant_names_[at(i + 2)] = index;
    tokens_.output(i) = "__global";
    tokens_.output(i + 2) += fmt::format(" __asm__(\"stand_in_constant_{}\")", index);
  }

  struct Parameters {
    std::vector<std::string> values;
    std::string bindings;
  };

  Parameters rewrite_parameters(std::size_t begin, std::size_t close) {
    Parameters made;
    for (long slot = -1; begin < close;) {
      const std::size_t comma = end_of_parameter(begin, close);
      std::size_t end = comma;
      const Attribute attribute = take_attribute(end);
      const std::string type = join(begin, end - 1);
      if (attribute.name.empty() || attribute.name == "buffer" || attribute.name == "threadgroup") {
        slot = attribute.name.empty() ? slot + 1 : std::atol(attribute.argument.c_str());
        made.values.push_back(
            fmt::format("::stand_in::Slot<{}>::bind(call->buffers[{}])", type, slot));
        made.bindings +=
            fmt::format("{0}, {1}, ::stand_in::Slot<{2}>::size, ::stand_in::Slot<{2}>::alignment, ",
                        attribute.name == "threadgroup" ? 1 : 0, slot, type);
      } else {
        made.values.push_back(
            fmt::format("::stand_in::built_in<{}>(call->{})", type, attribute.name));
      }
      begin = comma + 1;
    }
    return made;
  }

  /// `threadgroup T name[n];` becomes a reference to memory that the executor hands out.
  void rewrite_body(std::size_t begin, std::size_t end, EntryPoint& entry) {
    for (std::size_t i = begin + 1; i < end; ++i) {
      if (constant_names_.contains(at(i))) entry.constants.insert(constant_names_[at(i)]);
      if (at(i) != "threadgroup" ||
          !(tokens_.is_any(i - 1, {";", "{"}) || tokens_.is_directive(i - 1)))
        continue;
      const std::size_t stop = tokens_.find(i, {";", "="});
      if (at(stop) != ";") continue;
      const std::size_t name = tokens_.find(i, {"[", ";"}) - 1;
      const std::string type = join(i + 1, name) + join(name + 1, stop);
      const std::string declaration = fmt::format(
          "threadgroup auto& {} = ::stand_in::group_variable<{}>({})", at(name), type, i);
      for (std::size_t j = i; j < stop; ++j) tokens_.output(j).clear();
      tokens_.output(i) = declaration;
    }
  }

  void rewrite_kernel(std::size_t i, bool is_in_namespace) {
    const std::string function = at(i + 2);
    std::string name = is_in_namespace ? "::" + function : function;
    EntryPoint entry;
    entry.symbol = fmt::format("stand_in_entry_{}", result_.entry_points.size());
    for (std::size_t end = i;;) {
      const Attribute attribute = take_attribute(end);
      if (attribute.name.empty()) break;
      if (attribute.name == "host_name")
        name = attribute.argument.substr(1, attribute.argument.size() - 2);
      if (attribute.name == "max_total_threads_per_threadgroup")
        entry.max_threads = std::atol(attribute.argument.c_str());
    }
    tokens_.output(i) = "static";
    const std::size_t close = tokens_.partner(i + 3);
    const std::size_t end = tokens_.partner(close + 1);
    const Parameters parameters = rewrite_parameters(i + 4, close);
    rewrite_body(close + 1, end, entry);
    tokens_.output(end) += fmt::format(
        " extern \"C\" void {0}(const ::stand_in::Call* call) {{ {1}({2}); }}"
        " extern \"C\" __global const long {0}_bindings[] = {{{3}-1}};",
        entry.symbol, function, fmt::join(parameters.values, ", "), parameters.bindings);
    result_.entry_points[name] = entry;
  }

  ferrule::detail::Tokens tokens_;
  std::map<std::string, unsigned long> constant_names_;
  Rewritten result_;
};

}  // namespace

Rewritten rewrite(const std::string& source) { return Rewriter(source).run(); }

}  // namespace stand_in
