#include "custom/msl/missing_barriers.h"

#include <set>

namespace ferrule::detail {
namespace {

using Names = std::set<std::string_view>;

/// Of the variables in threadgroup memory, and of the pointers to it.
Names shared_names(const Tokens& tokens) {
  Names names;
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    if (tokens[i] != "threadgroup") continue;
    const std::size_t end =
        tokens[tokens.parent(i)] == "(" ? tokens.find(i, {","}) : tokens.find(i, {";", "=", "{"});
    for (std::size_t j = i + 1; j < end; j = tokens.skip(j)) {
      if (tokens.is_word(j) && (j + 1 == end || tokens.is_any(j + 1, {"[", ","})))
        names.insert(tokens[j]);
    }
  }
  return names;
}

bool is_written(const Tokens& tokens, std::size_t name) {
  std::size_t next = name + 1;
  while (tokens[next] == "[") next = tokens.skip(next);
  return tokens[next] == "=";
}

/// The token after a statement of a block.
std::size_t end_of_statement(const Tokens& tokens, std::size_t i) {
  for (;;) {
    const std::size_t stop = tokens.find(i, {";", "{"});
    if (!tokens.is_any(stop, {";", "{"})) return stop;
    const bool ends = tokens[stop] == ";" || stop == i || tokens.is_any(stop - 1, {")", "else"});
    const bool is_do = tokens[stop - 1] == "do" || (tokens[i] == "do" && tokens[stop] == ";");
    i = tokens.skip(stop);
    if (ends && !is_do && !tokens.is_any(i, {"else", ";", ")", "(", ","})) return i;
    if (ends && tokens[i] == ";") return i + 1;
  }
}

bool is_in_function(const Tokens& tokens, std::size_t open) {
  while (open < tokens.size() && !tokens.is_any(open - 1, {")", "const"}))
    open = tokens.parent(open);
  return open < tokens.size();
}

/// All threads run the statements of a block that has a barrier, until some may jump.
void mend_block(Tokens& tokens, std::size_t begin, std::size_t end, const Names& shared) {
  bool is_after_barrier = false;
  Names read;
  while (begin < end) {
    const std::size_t stop = end_of_statement(tokens, begin);
    bool has_barrier = false;
    bool may_part = false;
    bool overwrites = false;
    Names reads;
    for (std::size_t i = begin; i < stop; ++i) {
      has_barrier |= tokens[i] == "threadgroup_barrier";
      may_part |= tokens.is_any(i, {"return", "break", "continue", "goto", "case"}) ||
                  (tokens.is_directive(i) && !tokens[i].starts_with("#pragma"));
      if (has_barrier || !shared.contains(tokens[i])) continue;
      overwrites |= is_written(tokens, i) && read.contains(tokens[i]);
      if (!is_written(tokens, i)) reads.insert(tokens[i]);
    }
    if (overwrites && is_after_barrier)
      tokens.output(begin - 1) += " threadgroup_barrier(mem_flags::mem_threadgroup);";
    if (overwrites || has_barrier) read.clear();
    if (!has_barrier) read.merge(reads);
    // A branch with a barrier, or a lambda, says nothing of the threads around it.
    const bool is_for_all =
        has_barrier && tokens.is_any(tokens.is_directive(begin) ? begin + 1 : begin,
                                     {"threadgroup_barrier", "metal", "for", "while"});
    is_after_barrier = !may_part && (is_after_barrier || is_for_all);
    begin = stop > begin ? stop : begin + 1;
  }
}

}  // namespace

void add_missing_barriers(Tokens& tokens, bool is_body) {
  const Names shared = shared_names(tokens);
  if (shared.empty()) return;
  if (is_body) mend_block(tokens, 0, tokens.size(), shared);
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    if (tokens[i] == "{" && (is_body || is_in_function(tokens, i)))
      mend_block(tokens, i + 1, tokens.partner(i), shared);
  }
}

}  // namespace ferrule::detail
