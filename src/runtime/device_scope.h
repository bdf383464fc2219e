// A default device for one thread, so that an op made of other ops can be written as a formula.
#pragma once

#include <optional>

#include "ferrule/stream.h"

namespace ferrule::detail {

/// While it lives, `default_device()` on this thread is that device.
class [[nodiscard]] DeviceScope {
 public:
  explicit DeviceScope(StreamOrDevice where);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  std::optional<DeviceId> previous_;
};

}  // namespace ferrule::detail
