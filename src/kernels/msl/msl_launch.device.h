// What the library and a Metal kernel on CUDA or the CPU both compile.
//
// Note [Metal elsewhere]
// The Metal Shading Language is C++14 with a few more words. `custom/msl/translation.h` turns those
// into plain C++, and the headers of this folder are the language's types and library. They are
// written once, on the few primitives that msl_cuda.device.h and msl_host.device.h each define.
#pragma once

#ifndef FERRULE_ON_HOST
#include "ferrule/gpu/msl_place.h"
#endif

namespace ferrule::msl {

// A lane holds two neighbours in a row of an 8 x 8 matrix. Apple does not specify which, but
// published kernels count on these.
constexpr unsigned matrix_row(unsigned lane) { return (lane >> 2 & 4) | (lane >> 1 & 3); }
constexpr unsigned matrix_column(unsigned lane) { return (lane >> 1 & 4) | (lane << 1 & 2); }
constexpr unsigned matrix_lane(unsigned row, unsigned column) {
  return (row & 4) << 2 | (column & 4) << 1 | (row & 3) << 1 | (column & 2) >> 1;
}

/// What the threads of a threadgroup ask of the CPU that runs them in turns.
struct Scheduler {
  /// Works in place on the values of the lanes that have a bit in `lanes`.
  using Combine = void (*)(void* const* values, unsigned lanes);
  static constexpr unsigned barrier = ~0U;

  unsigned current;  ///< The running thread's index in its threadgroup.
  /// Returns once `combine` has been called, for all the lanes that came with it.
  void (*exchange)(Scheduler& scheduler, Combine combine, void* value);
  /// See Note [Reconvergence]. At `barrier` it waits for the other SIMD groups too.
  void (*join)(Scheduler& scheduler, unsigned position);
};

/// The argument of an entry point on the CPU.
struct HostCall {
  void* const* arguments;
  Geometry geometry;
  // Threads that never meet: a range of them, in the grid's order.
  unsigned long begin;
  unsigned long end;
  // Otherwise, the scheduler's current thread.
  Scheduler* scheduler;
  Group group;
};

}  // namespace ferrule::msl
