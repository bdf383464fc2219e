// What a Device is inside. Its buffers keep it alive.
#pragma once

#include <memory>

#include "ferrule/device.h"
#include "runtime/allocator.h"
#include "runtime/driver.h"
#include "runtime/pipeline_cache.h"
#include "runtime/queue.h"
#include "runtime/wiring.h"

namespace ferrule::detail {

struct DeviceState : std::enable_shared_from_this<DeviceState> {
  DeviceState(DeviceId device_id, std::shared_ptr<Driver> opened, std::size_t memory_limit);
  DeviceState(const DeviceState&) = delete;
  DeviceState& operator=(const DeviceState&) = delete;
  ~DeviceState();

  const DeviceId id;
  const std::shared_ptr<Driver> driver;
  const DeviceInfo info;
  const std::shared_ptr<Queue> queue;
  Wiring wiring;
  Allocator allocator;
  PipelineCache pipelines;
};

/// Throws a BackendError that says why, if this machine has no such device.
void require_available(DeviceId id);

}  // namespace ferrule::detail
