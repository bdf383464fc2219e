// What a Device is inside. Its buffers keep it alive.
#pragma once

#include <memory>
#include <optional>

#include "ferrule/device.h"
#include "runtime/compile/pipeline_cache.h"
#include "runtime/driver.h"
#include "runtime/memory/allocator.h"
#include "runtime/memory/wiring.h"
#include "runtime/queue/queue.h"

namespace ferrule::detail {

/// The process's own handles are never destroyed.
enum class Lifetime : std::uint8_t { Counted, Process };

struct DeviceState : std::enable_shared_from_this<DeviceState> {
  DeviceState(DeviceId device_id, std::shared_ptr<Driver> opened, std::shared_ptr<Account> account,
              Lifetime how_long);
  DeviceState(const DeviceState&) = delete;
  DeviceState& operator=(const DeviceState&) = delete;
  ~DeviceState();

  /// A reference for a buffer to hold. It costs nothing where there is nothing to count.
  std::shared_ptr<DeviceState> share() {
    if (lifetime == Lifetime::Counted) return shared_from_this();
    return {std::shared_ptr<void>(), this};
  }

  const Lifetime lifetime;
  const DeviceId id;
  const std::shared_ptr<Driver> driver;
  const DeviceInfo info;
  const std::shared_ptr<Queue> queue;
  Wiring wiring;
  Allocator allocator;
  PipelineCache pipelines;
};

/// The limit that the environment sets for a device with that much memory.
std::optional<std::size_t> memory_ceiling(DeviceId id, std::size_t memory_bytes);
/// So that a program that sizes itself by the device's facts stays under the user's limit.
DeviceInfo under_ceiling(DeviceInfo info, std::size_t ceiling);

/// Throws a BackendError that says why, if this machine has no such device.
void require_available(DeviceId id);

}  // namespace ferrule::detail
