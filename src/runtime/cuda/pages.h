// Device memory as address ranges, and pages to put behind them.
#pragma once

#include "runtime/cuda/driver_api.h"
#include "runtime/driver.h"

namespace ferrule::detail::cuda {

/// Each granule is an allocation of its own, since CUDA unmaps only whole ones.
class DevicePages final : public PageSource {
 public:
  DevicePages(CUcontext context, int device);

  [[nodiscard]] std::size_t granule() const override { return granule_; }
  std::optional<Address> reserve(std::size_t size_bytes) override;
  void release(Address start, std::size_t size_bytes) noexcept override;
  bool commit(Address start, std::size_t size_bytes) override;
  void decommit(Address start, std::size_t size_bytes) noexcept override;

 private:
  [[nodiscard]] bool map_granule(Address start) const;

  CUcontext context_;
  CUmemAllocationProp properties_;
  std::size_t granule_ = 0;
};

}  // namespace ferrule::detail::cuda
