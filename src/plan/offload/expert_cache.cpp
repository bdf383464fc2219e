#include "plan/offload/expert_cache.h"

#include <atomic>

#include "ferrule/error.h"
#include "runtime/device_state.h"

namespace ferrule::detail {

struct ExpertCache {
  /// What the slots are copies of, beside the storage that owns this.
  struct Stack {
    bool operator==(const Stack& other) const {
      const auto locked = [](const std::weak_ptr<Storage>& part) { return part.lock(); };
      return std::ranges::equal(parts, other.parts, {}, locked, locked) && starts == other.starts &&
             layout == other.layout && count == other.count;
    }

    std::array<std::weak_ptr<Storage>, 3> parts;
    std::array<std::size_t, 3> starts;
    std::array<std::size_t, 4> layout;
    std::int64_t count;
  };

  Stack stack;
  std::shared_ptr<HotExperts> experts;
  HotExperts::Slots slots = {};
  std::shared_ptr<Storage> storage = {};
};

namespace {

struct SlotsAreGone {};

/// With it, the slots are dropped rather than written out.
class NoSource final : public Source {
 public:
  [[nodiscard]] std::size_t size_bytes() const override { return 0; }
  void read(void* /*destination*/, std::size_t /*offset*/,
            std::size_t /*size_bytes*/) const override {
    throw SlotsAreGone{};
  }
};

QuantizedMatmulShape shape_of(const Node& op) {
  return quantized_matmul_shape(op.inputs, *op.composite<QuantizedMatmulParameters>());
}

Storage& owner_of(const Tape& tape, EntryId op) {
  return *tape.node(tape.base_of(tape.inputs(op)[1])).storage;
}

ExpertCache cache_of(const Tape& tape, EntryId op) {
  const QuantizedMatmulShape shape = shape_of(tape.node(op));
  ExpertCache::Stack stack{{}, {}, slot_offsets(shape, shape.rights), shape.rights};
  for (int part = 0; part < shape.format.parts(); ++part) {
    const EntryId entry = tape.inputs(op)[1 + part];
    stack.parts[part] = tape.node(tape.base_of(entry)).storage->weak_from_this();
    stack.starts[part] = tape.node(entry).layout.offset * size_of(tape.node(entry).dtype);
  }
  const std::shared_ptr<const ExpertCache> known = owner_of(tape, op).expert_cache();
  if (known && known->stack == stack) return *known;
  return {std::move(stack), std::make_shared<HotExperts>(shape.rights)};
}

}  // namespace

ExpertSlots expert_slots(const Tape& tape, EntryId op) {
  const ExpertCache cache = cache_of(tape, op);
  const Device& device = Device::get(tape.node(op).device);
  if (!cache.storage || !cache.storage->is_on(device.id())) return {cache.experts};
  cache.storage->history.note_use(step_clock, 1);
  try {
    return {cache.experts, cache.slots, cache.storage->on(device, {}).buffer};
  } catch (const SlotsAreGone&) {  // Another thread has just evicted them.
    return {cache.experts};
  }
}

void resize_expert_slots(const Tape& tape, EntryId op, std::uint32_t count) {
  static std::atomic<std::uint64_t> slots_made{0};
  ExpertCache cache = cache_of(tape, op);
  cache.slots = {};
  cache.storage.reset();
  owner_of(tape, op).set_expert_cache(std::make_shared<ExpertCache>(cache));
  if (count == 0) return;
  const std::size_t size_bytes = slot_offsets(shape_of(tape.node(op)), count).back();
  Allocator& allocator = Device::get(tape.node(op).device).state().allocator;
  try {
    Buffer buffer = allocator.allocate({size_bytes, Ordering::QueueOrdered, {"hot experts"}});
    cache.storage = make_storage(std::make_shared<NoSource>(), size_bytes);
    cache.storage->adopt({std::move(buffer), 0, {}});
  } catch (const OutOfMemory&) {
    return;
  }
  cache.slots = {++slots_made, count};
  owner_of(tape, op).set_expert_cache(std::make_shared<ExpertCache>(std::move(cache)));
}

}  // namespace ferrule::detail
