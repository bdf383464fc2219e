#include "runtime/memory/bus_errors.h"

#include <sys/mman.h>

#include <atomic>
#include <csignal>
#include <cstdint>
#include <mutex>
#include <utility>

#include "base/sizes.h"
#include "base/system.h"

namespace ferrule::detail {

/// They are used again and never freed, as the handler can take no lock.
struct BusErrorGuard::Range {
  std::atomic<std::uintptr_t> start{0};
  std::atomic<std::uintptr_t> end{0};
  std::atomic<bool> has_faulted{false};
  Range* next = nullptr;
  Range* next_unused = nullptr;
};

namespace {

using Range = BusErrorGuard::Range;

std::atomic<Range*> all_ranges{nullptr};
std::mutex unused_mutex;
Range* unused_ranges = nullptr;
struct sigaction earlier_action {};
std::size_t page_bytes = 0;

void handle(int signal, siginfo_t* info, void* context) {
  const auto address = reinterpret_cast<std::uintptr_t>(info->si_addr);
  for (Range* range = all_ranges; range != nullptr && info->si_code > 0; range = range->next) {
    const std::uintptr_t end = range->end;
    if (address >= end || address < range->start) continue;
    range->has_faulted = true;
    const std::uintptr_t page = round_down(address, page_bytes);
    if (mmap(reinterpret_cast<void*>(page), end - page, PROT_READ,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED)
      return;
  }
  if ((earlier_action.sa_flags & SA_SIGINFO) != 0)
    return earlier_action.sa_sigaction(signal, info, context);
  sigaction(SIGBUS, &earlier_action, nullptr);
  raise(SIGBUS);
}

Range& take_range() {
  const std::lock_guard lock(unused_mutex);
  if (all_ranges == nullptr) {
    page_bytes = page_size();
    struct sigaction action {};
    action.sa_sigaction = &handle;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, &earlier_action);
  }
  if (unused_ranges != nullptr) return *std::exchange(unused_ranges, unused_ranges->next_unused);
  auto* const range = new Range;
  range->next = all_ranges;
  all_ranges = range;
  return *range;
}

}  // namespace

BusErrorGuard::BusErrorGuard(const void* pages, std::size_t size_bytes) : range_(take_range()) {
  range_.has_faulted = false;
  range_.start = reinterpret_cast<std::uintptr_t>(pages);
  range_.end = range_.start + size_bytes;
}

BusErrorGuard::~BusErrorGuard() {
  range_.end = 0;
  const std::lock_guard lock(unused_mutex);
  range_.next_unused = std::exchange(unused_ranges, &range_);
}

bool BusErrorGuard::has_faulted() const { return range_.has_faulted; }

}  // namespace ferrule::detail
