// The graph as a drawing.
#include <fmt/format.h>

#include <unordered_map>

#include "ferrule/export.h"
#include "graph/node.h"

namespace ferrule {

using detail::Node;

namespace {

std::string escaped(std::string_view text) {
  std::string result;
  for (const char c : text) {
    if (c == '"' || c == '\\') result += '\\';
    result += static_cast<unsigned char>(c) < ' ' ? ' ' : c;
  }
  return result;
}

}  // namespace

std::string to_dot(const Arrays& outputs, const NamedArrays& names) {
  std::unordered_map<const Node*, std::string> labels;
  std::unordered_map<const Node*, std::size_t> numbers;
  Arrays nodes;
  const auto number_of = [&](const Array& a) {
    const auto [found, is_new] = numbers.emplace(a.node(), nodes.size());
    if (is_new) nodes.push_back(a);
    return found->second;
  };
  for (const Array& output : outputs) number_of(output);
  for (const auto& [name, a] : names) {
    labels[a.node()] = escaped(name) + "\\n";
    number_of(a);
  }
  std::string text = "digraph {\n";
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    const Node& node = *nodes[i].node();
    const bool is_value = node.is_evaluated();
    text +=
        fmt::format("  n{} [shape={}, label=\"{}{}\\n{} {}\"];\n", i, is_value ? "ellipse" : "box",
                    labels[&node], is_value ? "array" : op_name(node), name_of(node.dtype),
                    to_string(node.shape));
    for (std::size_t input = 0; !is_value && input < node.inputs.size(); ++input)
      text += fmt::format("  n{} -> n{};\n", number_of(node.inputs[input]), i);
  }
  return text + "}\n";
}

}  // namespace ferrule
