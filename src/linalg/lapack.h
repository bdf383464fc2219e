// Calling LAPACK, which is opened when it is first needed.
#pragma once

#include <array>
#include <complex>
#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace ferrule::detail::lapack {

using Complex = std::complex<float>;

/// For complex numbers, Syevd and Orgqr stand for their Hermitian and unitary twins.
enum class Routine : std::uint8_t { Getrf, Gesv, Trtrs, Potrf, Geqrf, Orgqr, Gesdd, Syevd, Geev };

/// For float, double and Complex.
using Variants = std::array<void (*)(), 3>;

/// Throws BackendError, saying what to install, if there is no LAPACK.
const Variants& variants_of(Routine routine);

/// Fortran takes everything by reference.
template <typename Value>
const void* reference_to(const Value& value) {
  if constexpr (std::is_pointer_v<Value>) {
    return value;
  } else {
    static_assert(std::is_same_v<Value, int> || std::is_same_v<Value, char>);
    return &value;
  }
}

/// Takes the routine's arguments but the last, `info`, which it returns.
template <typename T, typename... Arguments>
int call(Routine routine, Arguments... arguments) {
  constexpr std::size_t variant = std::is_same_v<T, float> ? 0 : std::is_same_v<T, double> ? 1 : 2;
  // The length of each character follows the arguments. No routine has more than three.
  using Length = std::size_t;
  using Function = void (*)(decltype(reference_to(arguments))..., int*, Length, Length, Length);
  int info = 0;
  reinterpret_cast<Function>(variants_of(routine)[variant])(reference_to(arguments)..., &info, 1, 1,
                                                            1);
  return info;
}

}  // namespace ferrule::detail::lapack
