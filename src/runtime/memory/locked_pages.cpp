#include "runtime/memory/locked_pages.h"

#include <map>
#include <mutex>

#include "base/system.h"
#include "base/thread_pool.h"
#include "runtime/memory/allocation.h"

namespace ferrule::detail {
namespace {

/// Locking would have the system clear them all on one thread.
void touch_pages(char* start, std::size_t size_bytes) {
  const std::size_t page = page_size();
  parallel_ranges(static_cast<std::int64_t>(size_bytes / page),
                  static_cast<std::int64_t>(huge_page_bytes / page),
                  [&](std::int64_t first, std::int64_t end) {
                    for (std::int64_t i = first; i < end; ++i) start[i * page] = 0;
                  });
}

class LockedPageSource final : public PageSource {
 public:
  LockedPageSource(PageSource& host, std::shared_ptr<Driver> gpu)
      : host_(host), gpu_(std::move(gpu)) {}

  [[nodiscard]] std::size_t granule() const override { return host_.granule(); }
  [[nodiscard]] bool is_indivisible() const override { return true; }

  std::optional<Address> reserve(std::size_t size_bytes) override {
    const std::optional<Address> start = host_.reserve(size_bytes);
    if (!start) return std::nullopt;
    if (host_.commit(*start, size_bytes)) {
      char* const pages = reinterpret_cast<char*>(*start);
      touch_pages(pages, size_bytes);
      if (const auto locked = gpu_->lock_host(pages, size_bytes, Access::ReadWrite)) {
        const std::lock_guard lock(mutex_);
        device_addresses_[*start] = locked->address;
        return start;
      }
    }
    host_.release(*start, size_bytes);
    return std::nullopt;
  }

  void release(Address start, std::size_t size_bytes) noexcept override {
    gpu_->unlock_host(reinterpret_cast<void*>(start), size_bytes);
    host_.release(start, size_bytes);
    const std::lock_guard lock(mutex_);
    device_addresses_.erase(start);
  }

  bool commit(Address /*start*/, std::size_t /*size_bytes*/) override { return true; }
  void decommit(Address /*start*/, std::size_t /*size_bytes*/) noexcept override {}

  [[nodiscard]] NativeBuffer buffer_at(Address address) const override {
    const std::lock_guard lock(mutex_);
    const auto [start, on_device] = *std::prev(device_addresses_.upper_bound(address));
    return {reinterpret_cast<void*>(on_device), start};
  }

 private:
  PageSource& host_;
  const std::shared_ptr<Driver> gpu_;
  mutable std::mutex mutex_;
  std::map<Address, Address> device_addresses_;  ///< Of each reservation.
};

}  // namespace

std::unique_ptr<PageSource> locked_pages(PageSource& host, std::shared_ptr<Driver> gpu) {
  return std::make_unique<LockedPageSource>(host, std::move(gpu));
}

}  // namespace ferrule::detail
