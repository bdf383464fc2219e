// The runtime's side of the trace capture. Each call does nothing unless a capture is running.
#pragma once

#include <atomic>
#include <cstddef>
#include <string>
#include <string_view>

#include "runtime/driver.h"

namespace ferrule::detail {

inline std::atomic<bool> capture_is_on{false};
inline bool is_capturing() { return capture_is_on.load(std::memory_order_relaxed); }

/// The clock that all times here are on.
double host_seconds();

struct Allocation;

struct MemoryReading {
  std::size_t active;
  std::size_t mapped;
  std::size_t free;
  std::size_t limit;
};

void capture_kernel(DeviceId device, const Driver& driver, const Launch& launch, double start,
                    double seconds);
void capture_command_buffer(DeviceId device, double start, double seconds, std::size_t dispatches);
void capture_memory(DeviceId device, const MemoryReading& reading) noexcept;
/// Before a buffer is freed, with the list of live ones, as this may be the peak.
void capture_holders(DeviceId device, const Allocation* live) noexcept;

/// Shows its own lifetime on the calling thread's track. The texts must outlive it.
class CapturedSpan {
 public:
  CapturedSpan(std::string_view category, std::string_view name)
      : category_(category), name_(name), start_(is_capturing() ? host_seconds() : 0) {}
  CapturedSpan(const CapturedSpan&) = delete;
  CapturedSpan& operator=(const CapturedSpan&) = delete;
  ~CapturedSpan() {
    if (start_ != 0) end();
  }

 private:
  void end() const noexcept;

  std::string_view category_;
  std::string_view name_;
  double start_;
};

}  // namespace ferrule::detail
