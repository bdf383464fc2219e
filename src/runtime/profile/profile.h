// The runtime's side of the kernel profile.
#pragma once

#include <map>
#include <tuple>

#include "ferrule/profile.h"
#include "runtime/driver.h"

namespace ferrule::detail {

/// Sums of dispatches, for each device and kernel. It takes no lock.
class KernelTotals {
 public:
  void add(DeviceId device, Ceilings ceilings, const Launch& launch, double seconds);
  /// The most expensive first.
  [[nodiscard]] std::vector<profile::Entry> entries() const;

 private:
  struct Totals {
    profile::Entry entry;
    double floor_seconds = 0;  ///< What the device's ceilings allow.
  };

  std::map<std::tuple<DeviceType, int, std::string>, Totals> kernels_;
};

/// Thousands of millions a second, or a dash.
std::string rate_text(std::uint64_t amount, double seconds);
std::string percent_text(double share);

void add_to_profile(DeviceId device, Ceilings ceilings, const Launch& launch, double seconds);

/// Prints the table to standard error if FERRULE_PROFILE asked for that.
void print_profile_if_asked();

}  // namespace ferrule::detail
