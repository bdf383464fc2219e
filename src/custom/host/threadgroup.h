// The threads of a threadgroup, run in turns on one thread of the CPU, each on a stack of its own.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#define FERRULE_ON_HOST
#include "kernels/msl/msl_place.device.h"
//
#include "kernels/msl/msl_launch.device.h"

namespace ferrule::detail {

/// A SIMD group runs until each of its lanes has ended or is at the barrier, and then the next one
/// does. Within it, Note [Reconvergence] says who goes on.
class Threadgroup : public msl::Scheduler {
 public:
  static constexpr unsigned most_threads = 1024;
  /// What a kernel's own frames may take of a thread's stack.
  static constexpr std::size_t most_frame_bytes = std::size_t{256} << 10;

  using Body = void (*)(const msl::HostCall& call);
  /// Abreast, every SIMD group comes to its first stop after a barrier before any passes its own.
  /// See Note [Missing barriers].
  enum class Pace { Apart, Abreast };

  Threadgroup();
  Threadgroup(const Threadgroup&) = delete;
  Threadgroup& operator=(const Threadgroup&) = delete;
  ~Threadgroup();

  /// Gives all the stacks. Throws std::bad_alloc if there are no addresses for so many.
  std::span<std::byte> reserve_stacks(unsigned count);
  /// Calls `body` for each thread, which is then the `current` one. `body` must not throw.
  void run(unsigned threads, Body body, const msl::HostCall& call, Pace pace);

 private:
  /// An exchange's function, or else one of the constants below plus a position. The lowest goes
  /// first.
  using Stop = std::uint64_t;
  static constexpr Stop at_join = Stop{1} << 63;
  static constexpr Stop at_barrier = at_join + barrier;
  static constexpr Stop ended = ~Stop{0};

  [[noreturn]] static void start(Threadgroup& group);
  void start_lanes(unsigned lanes, unsigned first_stack);
  [[nodiscard]] unsigned lanes_at(Stop stop) const;
  void stop_at(Stop stop);
  // These leave the running stack, whose pointer they keep in `*own`.
  void resume_next(void** own);
  void choose_lanes(void** own);

  std::span<std::byte> stacks_;
  Body body_ = nullptr;
  const msl::HostCall* call_ = nullptr;
  unsigned first_ = 0;   ///< Of the SIMD group that runs.
  unsigned ready_ = 0;   ///< A bit for each of its lanes that may go on.
  bool pauses_ = false;  ///< At its next stop.
  void* caller_ = nullptr;
  std::array<void*, msl::simd_width> values_{};
  std::array<Stop, most_threads> stops_{};
  std::array<void*, most_threads> stack_pointers_{};
};

}  // namespace ferrule::detail
