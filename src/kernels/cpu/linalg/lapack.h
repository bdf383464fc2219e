// Calling LAPACK and BLAS, which are opened when they are first needed.
#pragma once

#include <array>
#include <complex>
#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace ferrule::detail::lapack {

using Complex = std::complex<float>;

/// For complex numbers, Syevd and Orgqr stand for their Hermitian and unitary twins.
enum class Routine : std::uint8_t {
  Getrf,
  Getrs,
  Potrf,
  Geqrf,
  Orgqr,
  Gesdd,
  Syevd,
  Geev,
  Gemv,
  Trsv,
  Trsm
};

/// For float, double and Complex.
using Variants = std::array<void (*)(), 3>;

/// Throws BackendError, saying what to install, if there is no LAPACK.
const Variants& variants_of(Routine routine);

/// While it lives, OpenBLAS keeps to the threads that call it. Its own go on spinning after a call,
/// as the pool's do, and for a middling matrix the two lose more to each other than they gain.
class SingleThreaded {
 public:
  SingleThreaded();
  SingleThreaded(const SingleThreaded&) = delete;
  SingleThreaded& operator=(const SingleThreaded&) = delete;
  ~SingleThreaded();

 private:
  int threads_ = 1;
};

/// Fortran takes everything by reference.
template <typename Value>
const void* reference_to(const Value& value) {
  if constexpr (std::is_pointer_v<Value>) {
    return value;
  } else {
    static_assert(std::is_same_v<Value, int> || std::is_same_v<Value, char> ||
                  std::is_floating_point_v<Value>);
    return &value;
  }
}

/// Takes all of the routine's arguments.
template <typename T, typename... Arguments>
void call_blas(Routine routine, Arguments... arguments) {
  constexpr std::size_t variant = std::is_same_v<T, float> ? 0 : std::is_same_v<T, double> ? 1 : 2;
  // The length of each character follows the arguments. No routine has more than four.
  using Length = std::size_t;
  using Function = void (*)(decltype(reference_to(arguments))..., Length, Length, Length, Length);
  reinterpret_cast<Function>(variants_of(routine)[variant])(reference_to(arguments)..., 1, 1, 1, 1);
}

/// Takes the routine's arguments but the last, `info`, which it returns.
template <typename T, typename... Arguments>
int call(Routine routine, Arguments... arguments) {
  int info = 0;
  call_blas<T>(routine, arguments..., &info);
  return info;
}

}  // namespace ferrule::detail::lapack
