// The variants of one kernel that have been built.
#pragma once

#include <atomic>
#include <cstdint>

#include "ferrule/device.h"
#include "kernels/gpu/definition.h"

namespace ferrule::detail {

/// A kernel has a handful of variants, so this is a list that only grows, and a hit takes no lock.
/// Safe from any thread. It serves one device.
class PipelineTable {
 public:
  PipelineTable() = default;
  PipelineTable(const PipelineTable&) = delete;
  PipelineTable& operator=(const PipelineTable&) = delete;
  ~PipelineTable();

  /// `define` gives the KernelDefinition of the variant `key`, and is called only on a miss.
  template <typename Define>
  const Pipeline& get(const Device& device, std::uint64_t key, Define&& define) const {
    for (const Entry* at = newest_.load(std::memory_order_acquire); at != nullptr; at = at->older) {
      if (at->key == key) return at->pipeline;
    }
    return add(device, key, define());
  }

 private:
  struct Entry {
    std::uint64_t key;
    Pipeline pipeline;
    const Entry* older;
  };

  const Pipeline& add(const Device& device, std::uint64_t key,
                      const KernelDefinition& definition) const;

  mutable std::atomic<const Entry*> newest_{nullptr};
};

/// A key from up to eight values that each fit a byte.
template <typename... Fields>
constexpr std::uint64_t variant_key(Fields... fields) {
  static_assert(sizeof...(Fields) <= 8);
  std::uint64_t key = 0;
  ((key = key << 8 | static_cast<std::uint8_t>(fields)), ...);
  return key;
}

}  // namespace ferrule::detail
