// Metal's buffers, as a source of pages and as views of the host's memory.
//
// Note [Addresses on Metal]
// The runtime thinks in addresses. A shared buffer's are the host's. A private buffer has none, so
// it is given numbers that no pointer can have. Metal tracks no hazards for any of them.
#pragma once

#include <map>
#include <mutex>
#include <utility>

#include "runtime/memory/allocation.h"
#include "runtime/metal/residency.h"

namespace ferrule::detail::metal {

inline constexpr Address first_private_address = Address{1} << 62;

class BufferPages final : public PageSource {
 public:
  BufferPages(Visibility visibility, ResidencySets& residency)
      : visibility_(visibility), residency_(residency) {}

  [[nodiscard]] std::size_t granule() const override;
  [[nodiscard]] bool is_indivisible() const override { return true; }
  std::optional<Address> reserve(std::size_t size_bytes) override;
  void release(Address start, std::size_t size_bytes) noexcept override;
  bool commit(Address /*start*/, std::size_t /*size_bytes*/) override { return true; }
  void decommit(Address /*start*/, std::size_t /*size_bytes*/) noexcept override {}
  [[nodiscard]] NativeBuffer buffer_at(Address address) const override;

 private:
  const Visibility visibility_;
  ResidencySets& residency_;
  mutable std::mutex mutex_;
  std::map<Address, Object> buffers_;
};

/// Buffers over the host's pages, with no copy. Safe from any thread.
class HostViews {
 public:
  explicit HostViews(ResidencySets& residency) : residency_(residency) {}

  std::optional<LockedPages> open(void* start, std::size_t size_bytes, Access access);
  void close(void* start, std::size_t size_bytes) noexcept;

 private:
  struct View {
    Object buffer;
    std::size_t users;
  };

  ResidencySets& residency_;
  std::mutex mutex_;
  std::map<std::pair<void*, std::size_t>, View> views_;
};

/// A shared buffer for the driver's own use. Throws OutOfMemory.
Object new_shared_buffer(std::size_t size_bytes);

}  // namespace ferrule::detail::metal
