// The wired limit, kept by residency sets.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "runtime/driver.h"
#include "runtime/metal/objc.h"

namespace ferrule::detail::metal {

/// It knows every buffer of its driver, cached ones too, and wires those that fit.
class ResidencySets final : public Residency {
 public:
  ResidencySets() = default;
  ResidencySets(const ResidencySets&) = delete;
  ResidencySets& operator=(const ResidencySets&) = delete;
  ~ResidencySets() override;

  [[nodiscard]] bool is_supported() const override;
  std::size_t set_limit(std::size_t limit) override;
  void report(MemoryStats& stats) const override;

  void add(Id buffer, std::size_t size_bytes, Access access);
  /// Before the buffer is released.
  void remove(Id buffer) noexcept;
  /// Gives a queue the sets that were made after the `attached` that it has, and returns its count.
  std::size_t attach_to(Id queue, std::size_t attached) const;

 private:
  struct Set {
    Object object;
    std::size_t size_bytes = 0;
    bool has_changed = false;
  };
  struct Entry {
    std::size_t size_bytes;
    bool is_mapped;
    std::optional<std::size_t> set;
  };

  std::optional<std::size_t> choose_set(std::size_t size_bytes);
  void try_wire(Id buffer, Entry& entry);
  void unwire(Id buffer, Entry& entry) noexcept;
  void commit_changes() noexcept;

  mutable std::mutex mutex_;
  std::map<Id, Entry> buffers_;
  std::vector<Set> sets_;
  std::size_t limit_ = 0;
  std::size_t wired_ = 0;
  std::size_t wired_mapped_ = 0;
};

}  // namespace ferrule::detail::metal
