#include "custom/host/threadgroup.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <new>
#include <utility>

// Saves the registers that a call must keep on this stack, and its pointer in `*from`. Then returns
// on the stack at `*to`, with `argument` where a function finds its first. It takes some cycles,
// where swapcontext takes a system call.
extern "C" __attribute__((visibility("hidden"))) void switch_stacks(
    void** from, void* const* to, void* argument) asm("ferrule_switch_stacks");

#if defined(__x86_64__)
// The processor predicts a jump by the way that led to it, but a return by the last call.
asm(R"(.text
.p2align 4
ferrule_switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  mov %rdx, %rdi
  pop %rax
  jmp *%rax
)");
constexpr std::size_t first_frame_words = 8;
constexpr std::size_t return_address_word = 6;
#elif defined(__aarch64__)
asm(R"(.text
.p2align 4
ferrule_switch_stacks:
  stp x29, x30, [sp, -160]!
  stp x19, x20, [sp, 16]
  stp x21, x22, [sp, 32]
  stp x23, x24, [sp, 48]
  stp x25, x26, [sp, 64]
  stp x27, x28, [sp, 80]
  stp d8, d9, [sp, 96]
  stp d10, d11, [sp, 112]
  stp d12, d13, [sp, 128]
  stp d14, d15, [sp, 144]
  mov x3, sp
  str x3, [x0]
  ldr x3, [x1]
  mov sp, x3
  ldp x19, x20, [sp, 16]
  ldp x21, x22, [sp, 32]
  ldp x23, x24, [sp, 48]
  ldp x25, x26, [sp, 64]
  ldp x27, x28, [sp, 80]
  ldp d8, d9, [sp, 96]
  ldp d10, d11, [sp, 112]
  ldp d12, d13, [sp, 128]
  ldp d14, d15, [sp, 144]
  ldp x29, x30, [sp], 160
  mov x0, x2
  ret
)");
constexpr std::size_t first_frame_words = 20;
constexpr std::size_t return_address_word = 1;
#else
#error "Threadgroups switch stacks only on x86-64 and AArch64."
#endif

namespace ferrule::detail {
namespace {

using msl::simd_width;

/// The rest is for the C library and for signals. The odd part keeps the tops of the stacks out of
/// one set of the processor's cache.
constexpr std::size_t stack_bytes = Threadgroup::most_frame_bytes + (std::size_t{64} << 10) + 576;

}  // namespace

Threadgroup::Threadgroup()
    : Scheduler{0,
                [](Scheduler& scheduler, Combine combine, void* value) {
                  auto& group = static_cast<Threadgroup&>(scheduler);
                  group.values_[group.current % simd_width] = value;
                  group.stop_at(reinterpret_cast<Stop>(combine));
                },
                [](Scheduler& scheduler, unsigned position) {
                  static_cast<Threadgroup&>(scheduler).stop_at(at_join + position);
                }} {}

Threadgroup::~Threadgroup() {
  if (!stacks_.empty()) munmap(stacks_.data(), stacks_.size());
}

std::span<std::byte> Threadgroup::reserve_stacks(unsigned count) {
  const std::size_t needed = count * stack_bytes;
  if (stacks_.size() >= needed) return stacks_;
  void* const start = mmap(nullptr, needed, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_NOHUGEPAGE
  madvise(start, needed, MADV_NOHUGEPAGE);  // Only the top of each stack is touched.
#endif
  if (!stacks_.empty()) munmap(stacks_.data(), stacks_.size());
  stacks_ = {static_cast<std::byte*>(start), needed};
  return stacks_;
}

void Threadgroup::start(Threadgroup& group) {
  group.body_(*group.call_);
  group.stop_at(ended);
  __builtin_unreachable();
}

void Threadgroup::start_lanes(unsigned lanes, unsigned first_stack) {
  std::byte* top = stacks_.data() + first_stack * stack_bytes;
  for (unsigned lane = 0; lane < lanes; ++lane) {
    top += stack_bytes;
    void** const frame = reinterpret_cast<void**>(top) - first_frame_words;
    frame[return_address_word] = reinterpret_cast<void*>(&start);
    stack_pointers_[first_ + lane] = frame;
  }
  std::fill_n(stops_.begin() + first_ + lanes, simd_width - lanes, ended);
  ready_ = ~0U >> (simd_width - lanes);
}

inline unsigned Threadgroup::lanes_at(Stop stop) const {
  unsigned lanes = 0;
  for (unsigned lane = simd_width; lane-- > 0;)
    lanes = 2 * lanes + static_cast<unsigned>(stops_[first_ + lane] == stop);
  return lanes;
}

inline void Threadgroup::resume_next(void** own) {
  current = first_ + std::countr_zero(ready_);
  ready_ &= ready_ - 1;
  switch_stacks(own, &stack_pointers_[current], this);
}

inline void Threadgroup::stop_at(Stop stop) {
  stops_[current] = stop;
  void** const own = &stack_pointers_[current];
  return ready_ != 0 ? resume_next(own) : choose_lanes(own);
}

[[gnu::noinline]] void Threadgroup::choose_lanes(void** own) {
  const Stop* const stops = &stops_[first_];
  Stop differences = 0;
  for (unsigned lane = 0; lane < simd_width; ++lane) differences |= stops[lane] ^ stops[0];
  const Stop least = differences == 0 ? stops[0] : *std::min_element(stops, stops + simd_width);
  ready_ = least == ended ? 0 : differences == 0 ? ~0U : lanes_at(least);
  if (least >= at_barrier) return switch_stacks(own, &caller_, nullptr);
  if (least < at_join) reinterpret_cast<Combine>(least)(values_.data(), ready_);
  if (std::exchange(pauses_, false)) return switch_stacks(own, &caller_, nullptr);
  resume_next(own);
}

void Threadgroup::run(unsigned threads, Body body, const msl::HostCall& call, Pace pace) {
  reserve_stacks(threads);
  body_ = body;
  call_ = &call;
  struct Waiting {
    unsigned lanes;
    bool is_at_barrier;
  };
  std::array<Waiting, most_threads / simd_width> groups{};
  unsigned count = 0;  // Of those that are at the barrier.
  const auto advance = [&](Waiting& group, bool pauses) {
    if (group.lanes == 0 || group.is_at_barrier) return;
    ready_ = group.lanes;
    pauses_ = pauses;
    resume_next(&caller_);
    group = {ready_, ready_ != 0 && pauses_ == pauses};
    count += group.is_at_barrier ? 1 : 0;
  };
  for (first_ = 0; first_ < threads; first_ += simd_width) {
    // A SIMD group takes over the stacks of one that has ended.
    start_lanes(std::min<unsigned>(simd_width, threads - first_), count * simd_width);
    advance(groups[first_ / simd_width] = {ready_, false}, false);
  }
  while (std::exchange(count, 0) != 0) {
    for (Waiting& group : groups) group.is_at_barrier = false;
    for (const bool pauses : {pace == Pace::Abreast, false}) {
      for (first_ = 0; first_ < threads; first_ += simd_width)
        advance(groups[first_ / simd_width], pauses);
    }
  }
}

}  // namespace ferrule::detail
