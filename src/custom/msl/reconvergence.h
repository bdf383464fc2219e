// Bringing the lanes of a SIMD group back together after they have taken different ways.
//
// Note [Reconvergence]
// On Metal the lanes move in lockstep, and a SIMD-group function takes in those that are active.
// CUDA promises no lockstep, and the CPU runs one lane at a time. So on both, a lane stops at each
// such function, its *exchange*, and at each *join*. Once all have stopped or ended, those at an
// exchange go on, or else those at the join with the lowest position. A join is put after each
// branch and loop that has an exchange in it, and positions rise through the source, where a
// function comes before its callers. So lanes that skip an exchange wait for those that take it.
#pragma once

#include <cstddef>
#include <functional>
#include <set>
#include <string>
#include <string_view>

#include "custom/msl/tokens.h"

namespace ferrule::detail {

/// Whether Metal has a function of this name in which the lanes of a SIMD group or a quad meet.
bool is_exchange(std::string_view name);

/// Puts the joins into the parts of one kernel, which it must get in order.
class Reconvergence {
 public:
  enum class Scope { Declarations, Statements };
  using VisitDirective = std::function<void(std::size_t index)>;

  /// Throws InvalidArgument for source that nests beyond reason.
  void add_joins(Tokens& tokens, std::size_t begin, Scope scope, const VisitDirective& visit);
  /// The same for the tokens that follow a macro's name.
  void add_joins_to_macro(Tokens& tokens, std::size_t name);

 private:
  class Walk;
  using Names = std::set<std::string, std::less<>>;

  // The user's functions and macros that have an exchange.
  Names functions_;
  Names macros_;
  Names diverging_macros_;  ///< Those that lanes may leave at different times.
  unsigned positions_ = 0;
};

}  // namespace ferrule::detail
