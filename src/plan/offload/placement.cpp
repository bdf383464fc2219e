#include "plan/offload/placement.h"

#include <vector>

#include "base/sizes.h"
#include "base/thread_pool.h"
#include "graph/node.h"
#include "plan/interruption.h"
#include "runtime/device_state.h"
#include "storage/eviction.h"

namespace ferrule::detail {
namespace {

/// Of the limit, when weights are loaded with spilling on.
constexpr std::size_t share_left_free = 32;
/// A larger tensor is read by all threads together.
constexpr std::size_t most_bytes_for_one_thread = 4 * mebibyte;
/// Ctrl-C is answered between two batches.
constexpr std::size_t bytes_in_a_batch = 256 * mebibyte;

void place(const Node& node) {
  const Device& device = Device::get(node.device);
  Allocator& allocator = device.state().allocator;
  if (memory::is_spilling() && !node.storage->is_on(memory_of(device)) &&
      node.storage->size_bytes() + allocator.limit() / share_left_free > allocator.room())
    return foresee_shortage();
  node.storage->on(device, label_of(node));
}

/// Whether it is yet to be read, and best by one thread while others read other tensors.
bool suits_one_thread(const Node& node) {
  if (node.storage->is_on(cpu) || memory::is_spilling() ||
      memory_of(Device::get(node.device)) != cpu)
    return false;
  const std::shared_ptr<const Source> source = node.storage->source();
  return source && (source->size_bytes() <= most_bytes_for_one_thread || !source->reads_parts());
}

void place_all(std::span<const Array> arrays) {
  InterruptionPoll poll_interruption;
  std::vector<const Node*> batch;
  std::size_t batch_bytes = 0;
  const auto place_batch = [&] {
    parallel_for(std::ssize(batch), [&](std::int64_t i) { place(*batch[i]); });
    batch.clear();
    batch_bytes = 0;
  };
  for (const Array& array : arrays) {
    const Node& node = *array.node();
    if (!node.storage->is_unplaced()) continue;
    poll_interruption();
    if (suits_one_thread(node)) {
      batch.push_back(&node);
      batch_bytes += node.storage->size_bytes();
    } else {
      place(node);
    }
    if (batch_bytes >= bytes_in_a_batch) place_batch();
  }
  if (!batch.empty()) place_batch();
}

}  // namespace

void place_on_devices(std::span<const Array> arrays) {
  handling_interruptions([&] { place_all(arrays); });
}

}  // namespace ferrule::detail
