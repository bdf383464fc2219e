// Calling a kernel in the best SIMD target that the processor has.
//
// A header declares it as a Dispatched function. Its source defines a function of the same name in
// each target's namespace, and ends with FERRULE_DISPATCH under `#if HWY_ONCE`.
#pragma once

namespace ferrule::detail::cpu {

template <typename Signature>
using Dispatched = Signature* const;

}  // namespace ferrule::detail::cpu

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name that it declares.
#define FERRULE_DISPATCH(name)                       \
  namespace ferrule::detail::cpu {                   \
  HWY_EXPORT(name);                                  \
  constinit decltype(name) name = [](auto... args) { \
    return HWY_DYNAMIC_DISPATCH(name)(args...);      \
  };                                                 \
  }                                                  \
  static_assert(true)
// NOLINTEND(bugprone-macro-parentheses)
