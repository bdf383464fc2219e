#include "custom/msl/tokens.h"

#include <algorithm>
#include <cctype>

namespace ferrule::detail {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_in_word(char c) {
  const auto byte = static_cast<unsigned char>(c);
  return std::isalnum(byte) != 0 || c == '_' || byte >= 0x80;
}
bool starts_number(std::string_view text) {
  const std::size_t first = text.starts_with('.') ? 1 : 0;
  return text.size() > first && is_digit(text[first]);
}

std::size_t splice_length(std::string_view rest) {
  return rest.starts_with("\\\n") ? 2 : rest.starts_with("\\\r\n") ? 3 : 0;
}

/// Of the blank or the comment that `rest` begins with.
std::size_t ignored_length(std::string_view rest) {
  if (rest.starts_with("/*")) return std::min(rest.find("*/", 2), rest.size() - 2) + 2;
  if (rest.starts_with("//")) {
    std::size_t end = 2;
    while (end < rest.size() && rest[end] != '\n')
      end += std::max<std::size_t>(splice_length(rest.substr(end)), 1);
    return end;
  }
  return std::isspace(static_cast<unsigned char>(rest[0])) != 0 ? 1 : splice_length(rest);
}

std::size_t number_length(std::string_view rest) {
  std::size_t end = 1;
  for (; end < rest.size(); ++end) {
    const bool follows_exponent = std::string_view("eEpP").find(rest[end - 1]) != rest.npos;
    const char c = rest[end];
    if (!is_in_word(c) && c != '.' && c != '\'' && !(follows_exponent && (c == '+' || c == '-')))
      break;
  }
  return end;
}

std::size_t token_length(std::string_view rest) {
  if (starts_number(rest)) return number_length(rest);
  if (is_in_word(rest[0])) return std::ranges::find_if_not(rest, is_in_word) - rest.begin();
  if (rest[0] == '"' || rest[0] == '\'') {
    for (std::size_t end = 1; end < rest.size() && rest[end] != '\n'; ++end) {
      if (rest[end] == rest[0]) return end + 1;
      if (rest[end] == '\\') ++end;
    }
  }
  for (const std::string_view joined : {"<<=", ">>=", "::", "->", "&&", "||", "##", "++", "--"}) {
    if (rest.starts_with(joined)) return joined.size();
  }
  const bool takes_equals = std::string_view("+-*/%&|^<>=!").find(rest[0]) != rest.npos;
  return takes_equals && rest.substr(1).starts_with('=') ? 2 : 1;
}

std::size_t directive_length(std::string_view rest) {
  std::size_t end = 1;
  while (end < rest.size() && rest[end] != '\n') {
    const std::size_t ignored = ignored_length(rest.substr(end));
    end += ignored != 0 ? ignored : token_length(rest.substr(end));
  }
  return end;
}

}  // namespace

Tokens::Tokens(std::string_view source) {
  for (bool starts_line = true;; starts_line = false) {
    std::size_t start = 0;
    while (start < source.size()) {
      const std::size_t ignored = ignored_length(source.substr(start));
      if (ignored == 0) break;
      starts_line |= source[start] == '\n';
      start += ignored;
    }
    const std::string_view rest = source.substr(start);
    const std::size_t length = rest.empty()                    ? 0
                               : starts_line && rest[0] == '#' ? directive_length(rest)
                                                               : token_length(rest);
    const std::string_view text = rest.substr(0, length);
    tokens_.push_back({source.substr(0, start), text, std::string(text)});
    if (rest.empty()) break;
    source = rest.substr(length);
  }

  std::vector<std::size_t> open;
  for (std::size_t i = 0; i < size(); ++i) {
    partners_.push_back(i);
    if (is_any(i, {")", "]", "}"}) && !open.empty()) {
      std::swap(partners_[i], partners_[open.back()]);
      open.pop_back();
    }
    parents_.push_back(open.empty() ? size() : open.back());
    if (is_any(i, {"(", "[", "{"})) open.push_back(i);
  }
}

bool Tokens::is_any(std::size_t i, std::initializer_list<std::string_view> texts) const {
  return std::ranges::find(texts, (*this)[i]) != texts.end();
}

bool Tokens::is_word(std::size_t i) const {
  return i < size() && is_in_word((*this)[i][0]) && !is_number(i);
}

bool Tokens::is_number(std::size_t i) const { return starts_number((*this)[i]); }

bool Tokens::is_directive(std::size_t i) const {
  return (*this)[i].starts_with('#') && !is_any(i, {"#", "##"});
}

std::size_t Tokens::skip(std::size_t i) const { return std::max(i, partner(i)) + 1; }

std::size_t Tokens::find(std::size_t i, std::initializer_list<std::string_view> stops) const {
  while (i < size() && partner(i) >= i && !is_any(i, stops)) i = skip(i);
  return std::min(i, size());
}

std::size_t Tokens::start_of_clause(std::size_t i) const {
  while (i > 0 && !is_any(i - 1, {";", "{", "}", "(", "["}) && !is_directive(i - 1))
    i = partner(i - 1);
  return i;
}

std::string Tokens::written() const {
  std::string text;
  for (const Token& token : tokens_) text.append(token.before).append(token.output);
  return text;
}

}  // namespace ferrule::detail
