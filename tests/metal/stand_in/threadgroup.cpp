#include "threadgroup.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "custom/host/threadgroup.h"

namespace stand_in {
namespace {

using ferrule::detail::Threadgroup;

constexpr std::size_t group_memory_bytes = 32768;

/// What each lane of a SIMD group gave at one meeting.
using Gift = std::array<std::uint32_t, 4>;
using Gifts = std::array<Gift, simd_width>;

/// Plain data, so that it outlives every queue.
struct Group {
  Threadgroup* threads;
  const Code* code;
  Call call;
  unsigned size;
  bool is_reversed;
  std::array<unsigned, Threadgroup::most_threads> barriers;  ///< That each thread has reached.
  Gifts gifts;
  alignas(64) std::array<std::byte, group_memory_bytes> memory;
  std::size_t memory_used;
  std::array<std::pair<int, std::byte*>, 32> variables;
  std::size_t variable_count;
} group;

unsigned thread_index() {
  const unsigned turn = group.threads->current;
  const unsigned lane = turn % simd_width;
  return group.is_reversed ? group.size - simd_width - (turn - lane) + lane : turn;
}

void run_thread(const ferrule::msl::HostCall& /*unused*/) {
  const unsigned index = thread_index();
  Call call = group.call;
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

const Gifts& exchange(const void* given, std::size_t size_bytes) {
  Gift gift;
  std::memcpy(&gift, given, size_bytes);
  const auto collect = [](void* const* gifts, unsigned lanes) {
    // A lane that misses a meeting gives NaN.
    constexpr Gift absent{~0U, ~0U, ~0U, ~0U};
    for (unsigned lane = 0; lane < simd_width; ++lane)
      group.gifts[lane] = (lanes >> lane & 1) != 0 ? *static_cast<Gift*>(gifts[lane]) : absent;
  };
  group.threads->exchange(*group.threads, collect, &gift);
  return group.gifts;
}

}  // namespace

std::span<std::byte> thread_memory() {
  static const std::span<std::byte> stacks =
      (group.threads = new Threadgroup)->reserve_stacks(Threadgroup::most_threads);
  return stacks;
}

std::span<std::byte> threadgroup_memory() { return {group.memory.data(), group.memory_used}; }

void run_threadgroup(const Code& code, const Call& call, bool backwards) {
  const unsigned* size = call.threads_per_threadgroup;
  thread_memory();
  group.code = &code;
  group.call = call;
  group.size = size[0] * size[1] * size[2];
  group.is_reversed = backwards && group.size % simd_width == 0;
  group.memory_used = group.variable_count = 0;
  const std::span barriers(group.barriers.data(), group.size);
  std::ranges::fill(barriers, 0);
  group.threads->run(group.size, run_thread, {}, Threadgroup::Pace::Apart);
  if (std::ranges::count(barriers, barriers[0]) != group.size)
    broken_rule("in " + code.name + ", some threads of a group miss a barrier that others reach");
}

// What kernels call.
extern "C" {

void stand_in_barrier() {
  ++group.barriers[group.threads->current];
  group.threads->join(*group.threads, Threadgroup::barrier);
}
unsigned stand_in_thread_index() { return thread_index(); }
void stand_in_require_threads(unsigned count) {
  require(count == group.size, "a tensor operation's scope is not its whole threadgroup");
}
unsigned stand_in_lane() { return group.threads->current % simd_width; }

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
