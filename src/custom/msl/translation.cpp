#include "custom/msl/translation.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>
#include <vector>

#include "base/text.h"
#include "custom/msl/missing_barriers.h"
#include "custom/msl/reconvergence.h"
#include "custom/msl/tokens.h"

namespace ferrule::detail {
namespace {

using Scope = Reconvergence::Scope;

bool is_address_space(const Tokens& tokens, std::size_t i) {
  return tokens.is_any(i, {"device", "constant", "threadgroup", "thread"});
}

bool is_assignment(const Tokens& tokens, std::size_t i) {
  return tokens[i].ends_with('=') && !tokens.is_any(i, {"==", "!=", "<=", ">="}) &&
         !tokens.is_directive(i);
}

/// Empty unless `name` is a swizzle of several parts.
std::vector<std::size_t> swizzled_parts(std::string_view name) {
  for (const std::string_view letters : {"xyzw", "rgba"}) {
    if (name.size() < 2 || name.size() > 4 || name.find_first_not_of(letters) != name.npos)
      continue;
    std::vector<std::size_t> parts;
    for (const char letter : name) parts.push_back(letters.find(letter));
    return parts;
  }
  return {};
}

bool is_aligned_vector(std::string_view name) {
  if (name.ends_with("x2") || name.ends_with("x3") || name.ends_with("x4")) name.remove_suffix(2);
  if (name.empty() || name.back() < '2' || name.back() > '4') return false;
  name.remove_suffix(1);
  if (name.starts_with('u')) name.remove_prefix(1);
  for (const std::string_view scalar :
       {"bool", "char", "short", "int", "long", "half", "bfloat", "float"}) {
    if (name == scalar) return true;
  }
  return false;
}

/// Metal has no double, so a literal with no suffix is a float. It has suffixes for 16 bits.
std::string translate_number(std::string_view text) {
  const std::string number = lower_case(text);
  const bool is_float = number.find_first_of(number.starts_with("0x") ? "p" : ".e") != number.npos;
  for (const auto& [suffix, type] :
       {std::pair<std::string_view, std::string_view>{"h", "half"}, {"bf", "bfloat"}}) {
    if (number.ends_with(suffix) && (is_float || !number.starts_with("0x")))
      return fmt::format("{}({})", type, text.substr(0, text.size() - suffix.size()));
  }
  return std::string(text) + (is_float && !number.ends_with('f') ? "f" : "");
}

/// The token after the type that `i` is in: the first that is no word, `::` or template argument.
std::size_t end_of_type(const Tokens& tokens, std::size_t i) {
  for (int angles = 0; i < tokens.size(); i = tokens.skip(i)) {
    if (tokens.is_any(i, {"alignas", "decltype", "__attribute__"})) {
      ++i;
    } else if (tokens[i] == "<" || (tokens[i] == ">" && angles > 0)) {
      angles += tokens[i] == "<" ? 1 : -1;
    } else if (tokens[i] == ";" || (angles == 0 && !tokens.is_word(i) && tokens[i] != "::")) {
      break;
    }
  }
  return i;
}

/// The changes to one part of the source, or to one macro, that need no knowledge of the others.
class Rewriter {
 public:
  explicit Rewriter(Tokens& tokens) : tokens_(tokens) {}

  /// Says whether it declares a variable.
  bool threadgroup(std::size_t i, std::size_t begin) {
    tokens_.output(i).clear();
    const std::size_t start = std::max(start_of_words(i), begin);
    if (is_in_parentheses(i) || tokens_.is_any(start, {"typedef", "const"}) ||
        tokens_.is_any(start - 1, {"=", "<", ","}))
      return false;
    const std::size_t end = end_of_type(tokens_, i);
    const bool is_alias = start == i && end == i + 1 && end == tokens_.size();
    if (is_alias || (end < tokens_.size() && !tokens_.is_any(end, {"[", ";", ","}))) return false;
    for (std::size_t j = start; j < end; ++j) {
      if (tokens_[j] == "static") tokens_.output(j).clear();
      if (tokens_[j] == "alignas") {  // It may not stand among the type's words.
        tokens_.output(j) = "__attribute__((aligned";
        tokens_.output(tokens_.partner(j + 1)) += "))";
      }
    }
    tokens_.output(start).insert(0, "FERRULE_THREADGROUP ");
    return true;
  }

  /// A variable in this address space may be used in constant expressions.
  void constant(std::size_t i) {
    const std::size_t end = end_of_type(tokens_, i);
    bool is_const = false;
    bool is_constexpr = false;
    for (std::size_t j = start_of_words(i); j < end; ++j) {
      is_const |= tokens_[j] == "const";
      is_constexpr |= tokens_[j] == "constexpr";
    }
    const bool is_variable = tokens_.is_any(end, {"=", "["}) && !is_in_parentheses(i) &&
                             tokens_[tokens_.find(end, {"=", ";", "{"})] == "=";
    tokens_.output(i) = is_variable && !is_constexpr ? "constexpr" : is_const ? "" : "const";
  }

  void swizzle(std::size_t i, const std::vector<std::size_t>& parts) {
    if (tokens_[i + 1] == "(") return;
    tokens_.output(i) =
        fmt::format("template {}<{}>()", is_assignment(tokens_, i + 1) ? "assignable" : "swizzle",
                    fmt::join(parts, ", "));
  }

  /// See `ferrule_Arm`.
  void conditional(std::size_t question) {
    std::size_t colon = question;
    for (int open = 1; open > 0; open += tokens_[colon] == "?" ? 1 : -1) {
      colon = tokens_.find(colon + 1, {"?", ":", ";"});
      if (!tokens_.is_any(colon, {"?", ":"})) return;
    }
    if (needs_exact_arms(question)) return;
    for (const std::size_t mark : {question, colon}) {
      const bool is_literal = tokens_.is_number(mark + 1) && !tokens_[mark + 1].ends_with('h') &&
                              tokens_.is_any(mark + 2, {":", ";", ")", ",", "]", ">", "}"});
      if (!is_literal) tokens_.output(mark) += " ferrule_Arm() =";
    }
  }

  /// Our vectors lack the alignment that places such a member on Metal.
  void member(std::size_t i) {
    if (!is_aligned_vector(tokens_[i]) || !tokens_.is_any(i - 1, {";", "{", "}", ":"})) return;
    if (!tokens_.is_word(i + 1) || !tokens_.is_any(i + 2, {";", ",", "[", "="})) return;
    const std::string_view type = tokens_[i];
    const std::string column =
        type[type.size() - 2] == 'x'
            ? fmt::format("{}{}", type.substr(0, type.size() - 3), type.back())
            : std::string(type);
    tokens_.output(i).insert(0, fmt::format("alignas(sizeof({})) ", column));
  }

  /// Of functions that differ in their address spaces alone, one is enough.
  void drop_repeated_overloads() {
    std::map<std::pair<std::size_t, std::string>, std::string> seen;
    for (std::size_t i = 0; i < tokens_.size(); ++i) {
      if (tokens_.is_directive(i) && tokens_[i].find("pragma") == std::string_view::npos)
        seen.clear();
      if (tokens_[i] != "{") continue;
      const std::size_t start = tokens_.start_of_clause(i);
      const std::size_t end = tokens_.skip(i);
      if (tokens_.find(start, {"(", "{"}) == i ||
          tokens_.is_any(start, {"if", "else", "for", "while", "switch"}))
        continue;
      std::string rest;
      std::string spaces;
      for (std::size_t j = start; j < end; ++j) {
        if (is_address_space(tokens_, j)) spaces.append(tokens_[j]).append(" ");
        if (!tokens_.output(j).empty()) rest.append(tokens_.output(j)).append(" ");
      }
      const auto [first, is_new] = seen.try_emplace({tokens_.parent(i), std::move(rest)}, spaces);
      if (is_new || first->second == spaces) continue;
      for (std::size_t j = start; j < end; ++j) dropped_.push_back(j);
      i = end - 1;
    }
  }

  std::string written() {
    for (const std::size_t i : dropped_) {
      if (!tokens_.is_directive(i)) tokens_.output(i).clear();
    }
    return tokens_.written();
  }

 private:
  [[nodiscard]] bool is_in_parentheses(std::size_t i) const {
    return tokens_[tokens_.parent(i)] == "(";
  }

  [[nodiscard]] std::size_t start_of_words(std::size_t i) const {
    for (;;) {
      const bool is_aligned =
          tokens_[i - 1] == ")" && tokens_[tokens_.partner(i - 1) - 1] == "alignas";
      if (!is_aligned && !tokens_.is_word(i - 1)) return i;
      i = tokens_.partner(i - 1);
    }
  }

  /// Where the result is assigned to, bound to a reference or taken for its bits.
  [[nodiscard]] bool needs_exact_arms(std::size_t question) const {
    const std::size_t open = tokens_.parent(question);
    if (tokens_[open] == "(" &&
        (is_assignment(tokens_, tokens_.skip(open)) || tokens_[open - 4] == "as_type"))
      return true;
    const std::size_t equals = tokens_.find(tokens_.start_of_clause(question), {"=", "?"});
    return tokens_[equals] == "=" && tokens_[equals - 2] == "&";
  }

  Tokens& tokens_;
  std::vector<std::size_t> dropped_;
};

class Translator {
 public:
  Translation run(std::string_view header, std::string_view body) && {
    result_.header = translate(header, Scope::Declarations);
    result_.body = translate(body, Scope::Statements);
    return std::move(result_);
  }

 private:
  std::string translate(std::string_view source, Scope scope) {
    Tokens tokens(source);
    Rewriter rewriter(tokens);
    find_members(tokens, rewriter);
    rewrite(tokens, rewriter, 0);
    rewriter.drop_repeated_overloads();
    reconvergence_.add_joins(tokens, 0, scope,
                             [&](std::size_t i) { tokens.output(i) = directive(tokens[i]); });
    add_missing_barriers(tokens, scope == Scope::Statements);
    return rewriter.written();
  }

  void find_members(const Tokens& tokens, Rewriter& rewriter) {
    for (std::size_t i = 0; i < tokens.size(); ++i) {
      if (!tokens.is_any(i, {"struct", "class", "union"})) continue;
      const std::size_t open = tokens.find(i, {"{", ";"});
      if (tokens[open] != "{" || tokens.is_any(open - 1, {")", "const"})) continue;
      for (std::size_t j = open + 1; j < tokens.partner(open); j = tokens.skip(j)) {
        if (tokens[j - 1] != ".") members_.emplace(tokens[j]);
        rewriter.member(j);
      }
      i = open;
    }
  }

  void rewrite(Tokens& tokens, Rewriter& rewriter, std::size_t begin) {
    for (std::size_t i = begin; i < tokens.size(); ++i) {
      const std::string_view text = tokens[i];
      note(tokens, i);
      if (tokens.is_number(i)) {
        tokens.output(i) = translate_number(text);
      } else if (tokens.is_any(i - 1, {".", "->"})) {
        const std::vector<std::size_t> parts = swizzled_parts(text);
        if (!parts.empty() && !members_.contains(text)) rewriter.swizzle(i, parts);
      } else if (text == "threadgroup") {
        result_.cooperation.in_threadgroups |= rewriter.threadgroup(i, begin);
      } else if (text == "constant") {
        rewriter.constant(i);
      } else if (is_address_space(tokens, i) || (text == "kernel" && tokens[i + 1] == "void")) {
        tokens.output(i).clear();
      } else if (text == "?") {
        rewriter.conditional(i);
      } else if (text == "::" && starts_at_top_level(tokens, i)) {
        tokens.output(i) = "::ferrule::msl::program::";
      } else if (tokens.is_any(i, {"double", "asm", "__asm", "__asm__"})) {
        tokens.output(i) += "_is_not_supported";
      } else if (tokens[i - 2] == "_Pragma" && text == "\"clang loop unroll(full)\"") {
        tokens.output(i) = "\"unroll\"";
      }
    }
  }

  static bool starts_at_top_level(const Tokens& tokens, std::size_t i) {
    return tokens.is_any(i - 1, {"return", "namespace", "using", "else"}) ||
           !(tokens.is_word(i - 1) || tokens.is_any(i - 1, {">", ")"}));
  }

  void note(const Tokens& tokens, std::size_t i) {
    const std::string_view text = tokens[i];
    result_.has_loops |= tokens.is_any(i, {"for", "while"});
    result_.cooperation.in_threadgroups |= text == "threadgroup_barrier";
    result_.cooperation.in_simd_groups |=
        is_exchange(text) || text.ends_with("8x8") ||
        tokens.is_any(i, {"simdgroup_matrix", "make_filled_simdgroup_matrix", "simd_vote"});
  }

  std::string directive(std::string_view text) {
    Tokens tokens(text.substr(1));
    std::string line_ends(std::ranges::count(text, '\n'), '\n');
    if (tokens[0] == "define") {
      Rewriter rewriter(tokens);
      const bool has_parameters = tokens[2] == "(" && tokens.at(2).before.empty();
      rewrite(tokens, rewriter, has_parameters ? tokens.skip(2) : 2);
      reconvergence_.add_joins_to_macro(tokens, 1);
      return "#" + rewriter.written();
    }
    if (tokens[0] == "include") {
      if (tokens[2].starts_with("metal_") || tokens[1].starts_with("\"metal_")) return line_ends;
      return "#error only Metal itself has this header" + line_ends;
    }
    if (tokens[0] == "pragma" && tokens[1] == "clang" && tokens[3].starts_with("unroll")) {
      const std::string_view count = tokens[5] == "disable" ? "1" : tokens[5];
      return fmt::format("#pragma unroll {}{}", tokens.is_any(5, {"full", "enable"}) ? "" : count,
                         line_ends);
    }
    return std::string(text);
  }

  Translation result_;
  Reconvergence reconvergence_;
  std::set<std::string, std::less<>> members_;  ///< Of the user's structs, and other words in them.
};

}  // namespace

Translation translate_metal(std::string_view header, std::string_view body) {
  return Translator().run(header, body);
}

}  // namespace ferrule::detail
