// Metal source as tokens that can be changed and put together again, with every line where it was.
#pragma once

#include <cstddef>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

namespace ferrule::detail {

/// A word, a number, a string, an operator, or the whole of a directive. `<` and `>` stand alone,
/// but for the operators that end in `=`.
struct Token {
  std::string_view before;  ///< Blanks and comments.
  std::string_view text;
  std::string output;  ///< What is written in place of the text.
};

/// It borrows the source. An index past either end gives a token with no text.
class Tokens {
 public:
  explicit Tokens(std::string_view source);

  [[nodiscard]] std::size_t size() const { return tokens_.size() - 1; }
  [[nodiscard]] std::string_view operator[](std::size_t i) const { return at(i).text; }
  [[nodiscard]] const Token& at(std::size_t i) const { return tokens_[i < size() ? i : size()]; }
  std::string& output(std::size_t i) { return tokens_[i < size() ? i : size()].output; }

  [[nodiscard]] bool is_any(std::size_t i, std::initializer_list<std::string_view> texts) const;
  [[nodiscard]] bool is_word(std::size_t i) const;
  [[nodiscard]] bool is_number(std::size_t i) const;
  [[nodiscard]] bool is_directive(std::size_t i) const;

  /// The other bracket of a pair of (), [] or {}. For any other token it is `i`.
  [[nodiscard]] std::size_t partner(std::size_t i) const { return i < size() ? partners_[i] : i; }
  /// The opening bracket of the innermost pair around `i`, or else `size()`.
  [[nodiscard]] std::size_t parent(std::size_t i) const {
    return i < size() ? parents_[i] : size();
  }
  /// The token after `i`, and after all that it opens.
  [[nodiscard]] std::size_t skip(std::size_t i) const;
  /// The first of `stops` from `i` on that is in no further brackets, or else the closing bracket
  /// around `i`, or `size()`.
  [[nodiscard]] std::size_t find(std::size_t i,
                                 std::initializer_list<std::string_view> stops) const;
  /// Of the statement, declaration or bracketed list that `i` is in.
  [[nodiscard]] std::size_t start_of_clause(std::size_t i) const;

  [[nodiscard]] std::string written() const;

 private:
  std::vector<Token> tokens_;
  std::vector<std::size_t> partners_;
  std::vector<std::size_t> parents_;
};

}  // namespace ferrule::detail
