// The .html capture: one page that needs no script and nothing from outside.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "ferrule/memory.h"
#include "runtime/profile/capture.h"
#include "runtime/profile/profile.h"

namespace ferrule::detail {

std::string_view name_of(Event event);

/// It takes no lock, and its size is bounded however long the capture is.
class Report {
 public:
  /// The highest and the lowest of the readings in a span of time.
  struct Column {
    MemoryReading highest;
    std::size_t lowest = 0;
  };

  struct Memory {
    DeviceId device;
    std::vector<Column> columns;  ///< Of `column_seconds_` each, from the start.
    MemoryReading latest{};
    MemoryReading peak{};
    double peak_seconds = 0;
    std::size_t listed_bytes = 0;  ///< In use when `holders` were listed.
    std::vector<BufferInfo> holders;
  };

  /// Events of a kind that followed closely on one another.
  struct Events {
    DeviceId memory;
    Event kind;
    std::string text;  ///< Of the first.
    double first_seconds;
    double last_seconds;
    std::size_t count = 0;
    std::size_t size_bytes = 0;
  };

  /// The launches of one source line.
  struct Line {
    KernelTotals kernels;
    /// For each kernel, the seconds of the first few shapes. Those of any others have no text.
    std::map<std::string, std::map<std::string, double>> shapes;
  };

  explicit Report(std::string title);

  std::uint32_t number_of(Origin origin);
  void add_kernel(DeviceId device, Ceilings ceilings, const Launch& launch, std::uint32_t origin,
                  double seconds);
  void add_event(DeviceId memory, Event kind, std::string_view text, std::size_t size_bytes);
  void add_reading(DeviceId device, const MemoryReading& reading);
  void before_freeing(DeviceId device, const Allocation* live);
  /// Those whose holders are still to be listed.
  [[nodiscard]] std::vector<DeviceId> memories_at_peak() const;
  void set_holders(DeviceId device, std::vector<BufferInfo> buffers);

  [[nodiscard]] std::string page();

 private:
  [[nodiscard]] bool is_blank() const { return memories_.empty() && events_.empty(); }
  void add_events(Events next);
  Memory& memory_of(DeviceId device);
  /// Gives every memory its columns up to this time.
  void advance(double seconds);

  std::string title_;
  double origin_ = host_seconds();
  double column_seconds_ = 1e-6;
  std::uint64_t fetched_before_;
  std::uint64_t spilled_before_;
  std::vector<Memory> memories_;
  std::vector<Events> events_;
  std::map<Origin, std::uint32_t> numbers_;
  std::vector<Origin> origins_{1};  ///< By their numbers.
  std::map<std::string, Line> lines_;
};

}  // namespace ferrule::detail
