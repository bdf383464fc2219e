// Fences, made of CUDA events that are used again and again.
#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <vector>

#include "runtime/cuda/driver_api.h"
#include "runtime/driver.h"

namespace ferrule::detail::cuda {

/// Its fences keep it alive.
class EventPool : public std::enable_shared_from_this<EventPool> {
 public:
  explicit EventPool(CUcontext context) : context_(context) {}
  EventPool(const EventPool&) = delete;
  EventPool& operator=(const EventPool&) = delete;
  ~EventPool();

  /// A fence at the present end of `stream`.
  std::shared_ptr<Fence> record(CUstream stream, Timing timing);

 private:
  class EventFence;

  CUevent take(Timing timing);
  void give_back(CUevent event, Timing timing) noexcept;

  CUcontext context_;
  std::mutex mutex_;
  std::array<std::vector<CUevent>, 2> idle_;  ///< By Timing.
};

}  // namespace ferrule::detail::cuda
