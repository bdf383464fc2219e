// The variants of one kernel that have been built.
#pragma once

#include <atomic>
#include <cstdint>

#include "kernels/backlog.h"
#include "kernels/encoder.h"
#include "kernels/gpu/codegen/definition.h"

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
  const Pipeline& get(const Encoder& encoder, std::uint64_t key, const Define& define,
                      int jobs = 0) const {
    if (const Pipeline* found = find(key, jobs)) return *found;
    if (const Backlog* backlog = encoder.backlog()) {
      if (const Pipeline* stand_in = backlog->find({this, key, jobs})) return *stand_in;
    }
    KernelDefinition definition = define();
    definition.jobs = jobs;
    return supply(encoder, key, std::move(definition));
  }

  /// As `get`, for a caller that must know at once whether the kernel compiles.
  template <typename Define>
  const Pipeline& get_now(const Device& device, std::uint64_t key, const Define& define) const {
    const Pipeline* found = find(key, 0);
    return found != nullptr ? *found : add(device, key, define());
  }

  /// After a dispatch of that variant which uses no scratch space: lets it share the launch of the
  /// step before, if it can. See Note [Batches].
  template <typename Define>
  void offer_to_batch(Encoder& encoder, std::uint64_t key, const Define& define) const {
    const int jobs = encoder.batch_capacity();
    if (jobs != 0) encoder.fold_into_batch(get(encoder, key, define, jobs), jobs);
  }

 private:
  struct Entry {
    std::uint64_t key;
    int jobs;
    Pipeline pipeline;
    const Entry* older;
  };

  const Pipeline* find(std::uint64_t key, int jobs) const {
    for (const Entry* at = newest_.load(std::memory_order_acquire); at != nullptr; at = at->older) {
      if (at->key == key && at->jobs == jobs) return &at->pipeline;
    }
    return nullptr;
  }
  const Pipeline& supply(const Encoder& encoder, std::uint64_t key,
                         KernelDefinition definition) const;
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
