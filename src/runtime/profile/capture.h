// The runtime's side of the trace capture. Each call does nothing unless a capture is running.
#pragma once

#include <atomic>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/driver.h"

namespace ferrule::detail {

inline std::atomic<bool> capture_is_on{false};
inline bool is_capturing() { return capture_is_on.load(std::memory_order_relaxed); }

inline std::atomic<bool> report_is_on{false};
/// If so, ops note their source lines, and launches their origins.
inline bool is_reporting() { return report_is_on.load(std::memory_order_relaxed); }

/// The clock that all times here are on.
double host_seconds();

struct Allocation;

struct MemoryReading {
  std::size_t active;
  std::size_t mapped;
  std::size_t free;
  std::size_t limit;
};
inline std::size_t in_use(const MemoryReading& reading) { return reading.active + reading.mapped; }

/// What a launch works on, and the user's source line.
struct Origin {
  auto operator<=>(const Origin&) const = default;

  std::string where;
  std::string shapes;
};
inline constexpr std::uint32_t no_origin = 0;
/// Gives the number by which the report knows it.
std::uint32_t capture_origin(Origin origin);

enum class Event : std::uint8_t { Refusal, Limit, Fitting, Spilling };
/// `size_bytes` add up, where events of a kind follow closely on one another.
void capture_event(DeviceId memory, Event event, std::string_view text, std::size_t size_bytes = 0);
/// While it lives, the thread's refused allocations are no events, as an eval may get round them.
class [[nodiscard]] HeldRefusals {
 public:
  HeldRefusals();
  HeldRefusals(const HeldRefusals&) = delete;
  HeldRefusals& operator=(const HeldRefusals&) = delete;
  ~HeldRefusals();

  /// For the one that it did not get round.
  void capture(std::string_view text);

 private:
  friend void capture_event(DeviceId, Event, std::string_view, std::size_t);

  HeldRefusals* const outer_;
  std::optional<DeviceId> memory_;  ///< Of the last.
};

void capture_kernel(DeviceId device, const Driver& driver, const Launch& launch,
                    std::uint32_t origin, double start, double seconds);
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
