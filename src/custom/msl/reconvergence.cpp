#include "custom/msl/reconvergence.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "ferrule/error.h"

namespace ferrule::detail {

bool is_exchange(std::string_view name) {
  if (name == "simdgroup_barrier") return true;
  if (!name.starts_with("simd_") && !name.starts_with("quad_")) return false;
  name.remove_prefix(5);
  // The empty one is pasted to another by a macro.
  constexpr auto whole =
      std::to_array<std::string_view>({"", "sum", "product", "max", "min", "and", "or", "xor",
                                       "all", "any", "ballot", "is_first", "active_threads_mask"});
  return std::ranges::find(whole, name) != whole.end() || name.starts_with("shuffle") ||
         name.starts_with("broadcast") || name.starts_with("prefix_");
}

/// Each function that takes a statement's first token gives the one after its last.
class Reconvergence::Walk {
 public:
  Walk(Reconvergence& known, Tokens& tokens, const VisitDirective& visit)
      : known_(known), tokens_(tokens), visit_(visit) {}

  void statements(std::size_t begin, std::size_t end, Scope scope) {
    while (begin < end) begin = std::max(statement(begin, scope), begin + 1);
  }

  [[nodiscard]] bool exchanges(std::size_t begin, std::size_t end) const {
    for (std::size_t i = begin; i < end; ++i) {
      if (is_exchange(tokens_[i]) || calls_exchanging(i)) return true;
    }
    return false;
  }

 private:
  [[nodiscard]] bool calls_exchanging(std::size_t i) const {
    return known_.macros_.contains(tokens_[i]) ||
           (known_.functions_.contains(tokens_[i]) && tokens_.is_any(i + 1, {"(", "<"}));
  }

  /// Whether only some of the lanes that start an expression may come to an exchange in it.
  [[nodiscard]] bool diverges(std::size_t begin, std::size_t end) const {
    for (std::size_t i = begin; i < end; ++i) {
      if (known_.diverging_macros_.contains(tokens_[i])) return true;
      if (tokens_.is_any(i, {"?", "&&", "||"}) && exchanges(i, tokens_.find(i, {";"}))) return true;
    }
    return false;
  }

  std::string join() { return fmt::format(" ferrule_join({});", known_.positions_++); }

  /// Makes a block of a statement, so that joins can stand beside it.
  void enclose(std::size_t begin, std::size_t end, const std::string& first = "") {
    tokens_.output(begin - 1) += " {" + first;
    tokens_.output(end - 1) += " }";
  }

  std::size_t statement(std::size_t i, Scope scope) {
    constexpr int deepest = 1000;
    if (++depth_ > deepest)
      throw InvalidArgument(fmt::format("The kernel's source nests over {} deep.", deepest));
    while (tokens_.is_directive(i)) visit_(i++);
    const std::size_t end = tokens_[i] == "{"    ? inside(i, Scope::Statements)
                            : tokens_[i] == "if" ? branch(i)
                            : tokens_[i] == "do" ? loop(i, i + 1)
                            : tokens_.is_any(i, {"for", "while", "switch"})
                                ? loop(i, inside(i + 1, scope))
                                : simple(i, scope);
    --depth_;
    return end;
  }

  /// Goes through a pair of brackets, in which only the bodies of lambdas are statements.
  std::size_t inside(std::size_t open, Scope scope) {
    const std::size_t close = tokens_.partner(open);
    if (tokens_[open] == "{") {
      statements(open + 1, close, scope);
    } else {
      for (std::size_t i = open + 1; i < close; ++i) {
        if (tokens_.is_directive(i)) visit_(i);
        if (tokens_[i] == "{") i = inside(i, Scope::Statements) - 1;
      }
    }
    return tokens_.skip(open);
  }

  /// A macro's last statement may lack its semicolon.
  [[nodiscard]] bool is_closed(std::size_t end) const {
    return tokens_.is_any(end - 1, {";", "}"});
  }

  std::size_t branch(std::size_t i) {
    const std::size_t first = inside(tokens_.find(i, {"("}), Scope::Statements);
    const std::size_t first_end = statement(first, Scope::Statements);
    const bool first_exchanges = exchanges(first, first_end);
    std::size_t next = first_end;
    while (tokens_.is_directive(next)) ++next;
    std::size_t end = first_end;
    bool second_exchanges = false;
    if (tokens_[next] == "else") {
      for (std::size_t j = first_end; j < next; ++j) visit_(j);
      const std::string after_first = first_exchanges ? join() : "";
      end = statement(next + 1, Scope::Statements);
      second_exchanges = exchanges(next, end) && is_closed(end);
      if (second_exchanges) enclose(next + 1, end, after_first);
    }
    if (first_exchanges && is_closed(first_end)) enclose(first, first_end);
    if ((first_exchanges || second_exchanges) && is_closed(end)) tokens_.output(end - 1) += join();
    return end;
  }

  std::size_t loop(std::size_t i, std::size_t body) {
    const std::size_t body_end = statement(body, Scope::Statements);
    const std::size_t end =
        tokens_[i] == "do" ? std::min(tokens_.find(body_end, {";"}) + 1, tokens_.size()) : body_end;
    if (!exchanges(i, end) || !is_closed(body_end)) return end;
    bool continues = false;
    for (std::size_t j = body; j < body_end; ++j) continues |= tokens_[j] == "continue";
    enclose(body, body_end, continues && tokens_[i] != "switch" ? join() : "");
    if (is_closed(end)) tokens_.output(end - 1) += join();
    return end;
  }

  /// Anything else: an expression, a declaration or a definition.
  std::size_t simple(std::size_t begin, Scope scope) {
    std::size_t name = tokens_.size();
    bool is_expression = false;
    for (std::size_t i = begin;;) {
      if (i >= tokens_.size() || tokens_.partner(i) < i) return std::min(i, tokens_.size());
      // After a label, a pragma or a macro.
      if (tokens_.is_any(i, {"if", "for", "while", "do", "switch"})) return statement(i, scope);
      if (tokens_[i] == ";") {
        if (scope == Scope::Statements && tokens_[begin] != "return" && diverges(begin, i))
          tokens_.output(i) += join();
        return i + 1;
      }
      if (tokens_.is_directive(i)) visit_(i);
      const bool names_lambda = tokens_[i + 1] == "=" && tokens_[i + 2] == "[";
      if (tokens_.is_word(i) && (tokens_[i + 1] == "(" || names_lambda)) name = i;
      is_expression |= tokens_.is_any(i, {"=", "return"});
      if (tokens_[i] != "{") {
        i = inside(i, scope);
        continue;
      }
      const bool is_function = is_function_body(i);
      const std::size_t end = inside(i, is_function ? Scope::Statements : Scope::Declarations);
      if (is_function) define(tokens_[name], i, end - 1);
      if (scope == Scope::Declarations) return end;
      if (is_function && !is_expression) {
        if (exchanges(i, end)) tokens_.output(end - 1) += join();
        return end;
      }
      i = end;
    }
  }

  /// Or the block after a label, or after a macro that starts a loop.
  [[nodiscard]] bool is_function_body(std::size_t open) const {
    for (std::size_t i = tokens_.start_of_clause(open); i < open; i = tokens_.skip(i)) {
      if (tokens_[i] == "->") return true;
    }
    std::size_t last = open - 1;
    while (tokens_.is_any(
        last, {"const", "noexcept", "mutable", "thread", "device", "threadgroup", "constant"}))
      --last;
    return tokens_.is_any(last, {")", ":"});
  }

  void define(std::string_view name, std::size_t open, std::size_t close) {
    if (!exchanges(open, close)) return;
    known_.functions_.emplace(name);
    for (std::size_t i = open; i < close; ++i) {
      if (tokens_[i] != "return") continue;
      if (tokens_.find(i, {";"}) + 1 == close && !diverges(i, close)) continue;
      tokens_.output(open) +=
          fmt::format(" const ferrule_Leaving ferrule_leaving{{{}}};", known_.positions_++);
      return;
    }
  }

  Reconvergence& known_;
  Tokens& tokens_;
  const VisitDirective& visit_;
  int depth_ = 0;
};

void Reconvergence::add_joins(Tokens& tokens, std::size_t begin, Scope scope,
                              const VisitDirective& visit) {
  Walk(*this, tokens, visit).statements(begin, tokens.size(), scope);
}

void Reconvergence::add_joins_to_macro(Tokens& tokens, std::size_t name) {
  const VisitDirective has_none = [](std::size_t) {};
  Walk walk(*this, tokens, has_none);
  if (!walk.exchanges(name + 1, tokens.size())) return;
  const bool has_parameters = tokens[name + 1] == "(" && tokens.at(name + 1).before.empty();
  const std::size_t body = has_parameters ? tokens.skip(name + 1) : name + 1;
  walk.statements(body, tokens.size(), Scope::Declarations);
  macros_.emplace(tokens[name]);
  for (std::size_t i = body; i < tokens.size(); ++i) {
    if (tokens.is_any(i, {"if", "for", "while", "?", "&&", "||"}) ||
        diverging_macros_.contains(tokens[i]))
      diverging_macros_.emplace(tokens[name]);
  }
}

}  // namespace ferrule::detail
