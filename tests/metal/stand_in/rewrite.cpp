#include "rewrite.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <string_view>

namespace stand_in {
namespace {

bool is_word_character(char letter) {
  return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_';
}

struct Token {
  std::string before;  ///< Blanks, comments and directives.
  std::string text;
};

/// The length of the blank, comment or directive that `rest` begins with.
std::size_t ignored_length(std::string_view rest) {
  if (rest.starts_with("/*")) return std::min(rest.find("*/"), rest.size() - 2) + 2;
  if (!rest.starts_with("//") && !rest.starts_with('#'))
    return std::isspace(static_cast<unsigned char>(rest[0])) != 0 ? 1 : 0;
  std::size_t end = rest.find('\n');
  while (end != std::string_view::npos && rest[end - 1] == '\\') end = rest.find('\n', end + 1);
  return std::min(end, rest.size());
}

std::size_t token_length(std::string_view rest) {
  if (rest[0] == '"') return std::min(rest.find('"', 1), rest.size() - 1) + 1;
  return std::max<std::size_t>(
      std::find_if_not(rest.begin(), rest.end(), is_word_character) - rest.begin(), 1);
}

/// The last token has no text.
std::vector<Token> split(std::string_view rest) {
  std::vector<Token> tokens(1);
  while (!rest.empty()) {
    if (const std::size_t length = ignored_length(rest)) {
      // Unrolling changes no result, and would double the time to compile.
      if (!rest.starts_with("#pragma unroll")) tokens.back().before += rest.substr(0, length);
      rest.remove_prefix(length);
    } else {
      tokens.back().text = rest.substr(0, token_length(rest));
      rest.remove_prefix(tokens.back().text.size());
      tokens.emplace_back();
    }
  }
  return tokens;
}

struct Attribute {
  std::string name;
  std::string argument;
};

class Rewriter {
 public:
  explicit Rewriter(const std::string& source) : tokens_(split(source)) {}

  Rewritten run() {
    int depth = 0;
    for (std::size_t i = 0; i < tokens_.size(); ++i) {
      depth += static_cast<int>(at(i) == "{") - static_cast<int>(at(i) == "}");
      if (at(i) == "kernel" && at(i + 1) == "void" && at(i + 3) == "(")
        i = rewrite_kernel(i, depth > 0);
      if (at(i) == "constant" && at(i + 5) == "function_constant") rewrite_constant(i);
    }
    for (const Token& token : tokens_) result_.text += token.before + token.text;
    return std::move(result_);
  }

 private:
  [[nodiscard]] const std::string& at(std::size_t i) const {
    return tokens_[std::min(i, tokens_.size() - 1)].text;
  }

  [[nodiscard]] std::string join(std::size_t begin, std::size_t end) const {
    std::string text;
    for (std::size_t i = begin; i < end; ++i)
      text += (tokens_[i].before.empty() ? "" : " ") + at(i);
    return text;
  }

  /// The first of `stops` from `i` on that is in no brackets, or else the end.
  [[nodiscard]] std::size_t find(std::size_t i, std::string_view stops,
                                 std::string_view opening = "([{",
                                 std::string_view closing = ")]}") const {
    const auto is_among = [&](std::string_view set) {
      return at(i).size() == 1 && set.find(at(i)[0]) != std::string_view::npos;
    };
    for (int depth = 0; i + 1 < tokens_.size() && (depth != 0 || !is_among(stops)); ++i) {
      depth += static_cast<int>(is_among(opening)) - static_cast<int>(is_among(closing));
    }
    return std::min(i, tokens_.size() - 1);
  }

  /// Erases the attribute that ends before `end`, if there is one, and moves `end` to its start.
  Attribute take_attribute(std::size_t& end) {
    if (end < 5 || at(end - 1) != "]" || at(end - 2) != "]") return {};
    const bool has_argument = end >= 8 && at(end - 3) == ")";
    const std::size_t begin = end - (has_argument ? 8 : 5);
    Attribute attribute{at(begin + 2), has_argument ? at(begin + 4) : ""};
    while (end > begin) tokens_[--end].text.clear();
    return attribute;
  }

  void rewrite_constant(std::size_t i) {
    std::size_t end = find(i, ";");
    const unsigned long index = std::atol(take_attribute(end).argument.c_str());
    result_.constants[index] = at(i + 1);
    constant_names_[at(i + 2)] = index;
    tokens_[i].text = "__global";
    tokens_[i + 2].text += fmt::format(" __asm__(\"stand_in_constant_{}\")", index);
  }

  struct Parameters {
    std::vector<std::string> values;
    std::string bindings;
  };

  Parameters rewrite_parameters(std::size_t begin, std::size_t close) {
    Parameters made;
    for (long slot = -1; begin < close;) {
      const std::size_t comma = std::min(find(begin, ",)", "(<", ")>"), close);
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
      if (at(i) != "threadgroup" || (at(i - 1) != ";" && at(i - 1) != "{")) continue;
      const std::size_t stop = find(i, ";=");
      if (at(stop) != ";") continue;
      const std::size_t name = std::min(find(i, "["), stop) - 1;
      const std::string type = join(i + 1, name) + join(name + 1, stop);
      const std::string declaration = fmt::format(
          "threadgroup auto& {} = ::stand_in::group_variable<{}>({})", at(name), type, i);
      for (std::size_t j = i; j < stop; ++j) tokens_[j].text.clear();
      tokens_[i].text = declaration;
    }
  }

  /// Returns the index of its last token.
  std::size_t rewrite_kernel(std::size_t i, bool is_in_namespace) {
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
    tokens_[i].text = "static";
    const std::size_t close = find(i + 4, ")");
    const std::size_t end = find(close + 2, "}");
    const Parameters parameters = rewrite_parameters(i + 4, close);
    rewrite_body(close + 1, end, entry);
    tokens_[end].text += fmt::format(
        " extern \"C\" void {0}(const ::stand_in::Call* call) {{ {1}({2}); }}"
        " extern \"C\" __global const long {0}_bindings[] = {{{3}-1}};",
        entry.symbol, function, fmt::join(parameters.values, ", "), parameters.bindings);
    result_.entry_points[name] = entry;
    return end;
  }

  std::vector<Token> tokens_;
  std::map<std::string, unsigned long> constant_names_;
  Rewritten result_;
};

}  // namespace

Rewritten rewrite(const std::string& source) { return Rewriter(source).run(); }

}  // namespace stand_in
