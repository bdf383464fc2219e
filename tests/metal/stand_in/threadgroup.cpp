// A jump between stacks is just what the fortified longjmp refuses.
#undef _FORTIFY_SOURCE
#include "threadgroup.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <array>

#include <csetjmp>
#include <cstring>

namespace stand_in {
namespace {

constexpr unsigned most_threads = 1024;
/// The odd part keeps the tops of the stacks out of one set of the processor's cache.
constexpr std::size_t stack_bytes = 256 * 1024 + 832;
constexpr std::size_t group_memory_bytes = 32768;

enum class State : std::uint8_t { Unstarted, AtExchange, AtBarrier, Done };

/// A stack, on which a lane or some lanes after it run.
struct Fiber {
  std::jmp_buf idle;
  bool exists;
};

/// What each lane of a SIMD group gave at one meeting.
using Gifts = std::array<std::array<std::uint32_t, 4>, simd_width>;

/// Plain data, so that it outlives every queue.
struct Group {
  const Code* code;
  const Call* call;
  unsigned size;
  unsigned current;
  std::array<State, most_threads> states;
  std::array<Fiber, most_threads> fibers;
  std::array<std::jmp_buf, most_threads> paused;
  std::jmp_buf scheduler;
  /// A lane may reach its next meeting before the others have read from this one.
  std::array<Gifts, 2> gifts;
  unsigned meetings;
  alignas(64) std::array<std::byte, group_memory_bytes> memory;
  std::size_t memory_used;
  std::array<std::pair<int, std::byte*>, 32> variables;
  std::size_t variable_count;
} group;

void run_thread(unsigned index, Call& call) {
  const unsigned* size = call.threads_per_threadgroup;
  const unsigned line = index < size[0] ? 0 : index / size[0];
  const unsigned plane = line < size[1] ? 0 : line / size[1];
  const unsigned position[] = {index - line * size[0], line - plane * size[1], plane};
  for (int axis = 0; axis < 3; ++axis) {
    call.thread_position_in_threadgroup[axis] = position[axis];
    call.thread_position_in_grid[axis] =
        call.threadgroup_position_in_grid[axis] * size[axis] + position[axis];
  }
  call.thread_index_in_threadgroup[0] = index;
  call.thread_index_in_simdgroup[0] = index % simd_width;
  call.simdgroup_index_in_threadgroup[0] = index / simd_width;
  group.code->entry(&call);
}

void pause(State state) {
  group.states[group.current] = state;
  if (_setjmp(group.paused[group.current]) == 0) _longjmp(group.scheduler, 1);
}

/// While threads end without meeting anyone, the next lanes run on the same stack.
[[noreturn]] void fiber_main() {
  const unsigned own = group.current;
  while (true) {
    Call call = *group.call;
    while (true) {
      run_thread(group.current, call);
      group.states[group.current] = State::Done;
      const unsigned next = group.current + 1;
      if (next % simd_width == 0 || next == group.size || group.states[next] != State::Unstarted)
        break;
      group.current = next;
    }
    if (_setjmp(group.fibers[own].idle) == 0) _longjmp(group.scheduler, 1);
  }
}

[[gnu::noinline]] void resume(unsigned index) {
  group.current = index;
  Fiber& fiber = group.fibers[index];
  if (_setjmp(group.scheduler) != 0) return;
  if (group.states[index] != State::Unstarted) _longjmp(group.paused[index], 1);
  if (std::exchange(fiber.exists, true)) _longjmp(fiber.idle, 1);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {thread_memory().data() + index * stack_bytes, 0, stack_bytes};
  start.uc_link = nullptr;
  makecontext(&start, fiber_main, 0);
  setcontext(&start);
}

/// Until each lane has ended or stands at the threadgroup's barrier.
void run_simd_group(unsigned first) {
  const unsigned end = std::min(first + simd_width, group.size);
  for (bool is_first_round = true;; is_first_round = false) {
    // A lane that misses a meeting gives NaN.
    std::memset(&group.gifts[++group.meetings % 2], 0xff, sizeof(Gifts));
    for (unsigned lane = first; lane < end; ++lane) {
      const State state = group.states[lane];
      if (state == State::AtExchange || (is_first_round && state != State::Done)) {
        resume(lane);
        lane = group.current;
      }
    }
    if (std::count(group.states.begin() + first, group.states.begin() + end, State::AtExchange) ==
        0)
      return;
  }
}

const Gifts& exchange(const void* gift, std::size_t size_bytes) {
  Gifts& gifts = group.gifts[group.meetings % 2];
  std::memcpy(&gifts[group.current % simd_width], gift, size_bytes);
  pause(State::AtExchange);
  return gifts;
}

}  // namespace

std::span<std::byte> thread_memory() {
  constexpr std::size_t size = most_threads * stack_bytes;
  // Kernels may touch the stacks, so no buffer must be their neighbour.
  static void* const start = mmap(nullptr, 3 * size, PROT_READ | PROT_WRITE,
                                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return {static_cast<std::byte*>(start) + size, size};
}

std::span<std::byte> threadgroup_memory() { return {group.memory.data(), group.memory_used}; }

void run_threadgroup(const Code& code, const Call& call, bool backwards) {
  const unsigned* size = call.threads_per_threadgroup;
  group.code = &code;
  group.call = &call;
  group.size = size[0] * size[1] * size[2];
  group.memory_used = group.variable_count = 0;
  std::fill_n(group.states.begin(), group.size, State::Unstarted);
  const unsigned simd_groups = (group.size + simd_width - 1) / simd_width;
  while (true) {
    for (unsigned i = 0; i < simd_groups; ++i)
      run_simd_group((backwards ? simd_groups - 1 - i : i) * simd_width);
    const unsigned ended =
        std::count(group.states.begin(), group.states.begin() + group.size, State::Done);
    if (ended == group.size) return;
    if (ended != 0)
      broken_rule("in " + code.name + ", some threads of a group miss a barrier that others reach");
  }
}

// What kernels call.
extern "C" {

void stand_in_barrier() { pause(State::AtBarrier); }
unsigned stand_in_thread_index() { return group.current; }
void stand_in_require_threads(unsigned count) {
  require(count == group.size, "a tensor operation's scope is not its whole threadgroup");
}
unsigned stand_in_lane() { return group.current % simd_width; }

unsigned stand_in_shuffle(unsigned value, unsigned lane) {
  return exchange(&value, sizeof(value))[lane % simd_width][0];
}

unsigned stand_in_ballot(unsigned vote) {
  const Gifts& votes = exchange(&vote, sizeof(vote));
  unsigned bits = 0;
  for (unsigned lane = 0; lane < simd_width; ++lane) bits |= (votes[lane][0] & 1) << lane;
  return bits;
}

/// Each lane has two elements of each matrix, as `matrix_element` says.
void stand_in_multiply_accumulate(float* sums, const float* a, const float* b) {
  const float own[] = {a[0], a[1], b[0], b[1]};
  const auto* all = reinterpret_cast<const float*>(&exchange(own, sizeof(own)));
  for (unsigned half = 0; half < 2; ++half) {
    const unsigned element = matrix_element(stand_in_lane(), half);
    for (unsigned k = 0; k < 8; ++k) {
      const unsigned left = element / 8 * 8 + k;
      const unsigned right = k * 8 + element % 8;
      sums[half] += all[left % simd_width * 4 + left / simd_width] *
                    all[right % simd_width * 4 + 2 + right / simd_width];
    }
  }
}

/// The same memory for every thread that gives this `key`. It starts as NaN.
void* stand_in_group_variable(int key, std::size_t size, std::size_t alignment) {
  for (std::size_t i = 0; i < group.variable_count; ++i) {
    if (group.variables[i].first == key) return group.variables[i].second;
  }
  const std::size_t start = (group.memory_used + alignment - 1) / alignment * alignment;
  group.memory_used = start + size;
  require(group.memory_used <= group_memory_bytes, "a threadgroup has only 32 KiB of memory");
  group.variables.at(group.variable_count++) = {key, &group.memory[start]};
  return std::memset(&group.memory[start], 0xff, size);
}

}  // extern "C"
}  // namespace stand_in
