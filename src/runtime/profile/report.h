// The .html capture: one page that needs no script and nothing from outside.
#pragma once

#include <string>
#include <vector>

#include "ferrule/memory.h"
#include "runtime/profile/capture.h"
#include "runtime/profile/profile.h"

namespace ferrule::detail {

/// It takes no lock, and its size does not grow with the capture's length.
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

  explicit Report(std::string title);

  void add_kernel(DeviceId device, Ceilings ceilings, const Launch& launch, double seconds) {
    kernels_.add(device, ceilings, launch, seconds);
  }
  void add_reading(DeviceId device, const MemoryReading& reading);
  void before_freeing(DeviceId device, const Allocation* live);
  /// Those whose holders are still to be listed.
  [[nodiscard]] std::vector<DeviceId> memories_at_peak() const;
  void set_holders(DeviceId device, std::vector<BufferInfo> buffers);

  [[nodiscard]] std::string page();

 private:
  Memory& memory_of(DeviceId device);
  /// Gives every memory its columns up to this time.
  void advance(double seconds);

  std::string title_;
  double origin_ = host_seconds();
  double column_seconds_ = 1e-6;
  std::uint64_t fetched_before_;
  std::uint64_t spilled_before_;
  std::vector<Memory> memories_;
  KernelTotals kernels_;
};

}  // namespace ferrule::detail
