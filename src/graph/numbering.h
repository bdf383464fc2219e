// Numbering the nodes of a traced function, as a walk meets them.
#pragma once

#include <bit>
#include <vector>

#include "graph/traced_graph.h"

namespace ferrule::detail {

/// The number of each node's value. `std::unordered_map` would allocate for each.
class Numbering {
 public:
  explicit Numbering(std::size_t expected) : slots_(std::bit_ceil(2 * expected + 2)) {}

  [[nodiscard]] bool contains(const Node* node) const {
    return slots_[place(node)].node != nullptr;
  }
  [[nodiscard]] ValueId at(const Node* node) const { return slots_[place(node)].id; }

  /// A node keeps the first number that it gets.
  void add(const Node* node, ValueId id) {
    if (2 * ++count_ > slots_.size()) {
      for (const Slot& slot : std::exchange(slots_, std::vector<Slot>(4 * slots_.size()))) {
        if (slot.node != nullptr) slots_[place(slot.node)] = slot;
      }
    }
    if (Slot& slot = slots_[place(node)]; slot.node == nullptr) slot = {node, id};
  }

 private:
  struct Slot {
    const Node* node = nullptr;
    ValueId id = 0;
  };

  /// Its own, or else an empty one. The number of slots is a power of two.
  [[nodiscard]] std::size_t place(const Node* node) const {
    std::size_t at = reinterpret_cast<std::uintptr_t>(node) * 0x9e3779b97f4a7c15 >>
                     std::countl_zero(slots_.size() - 1);
    while (slots_[at].node != nullptr && slots_[at].node != node)
      at = (at + 1) & (slots_.size() - 1);
    return at;
  }

  std::vector<Slot> slots_;
  std::size_t count_ = 0;
};

/// The nodes that were made from the first input to the last output, unless that is implausible.
inline std::size_t expected_values(const Arrays& inputs, const Arrays& outputs) {
  constexpr std::uint32_t fewest = 16;
  constexpr std::uint32_t most = 1 << 16;
  if (inputs.empty() || outputs.empty() || inputs.front().node()->trace == 0) return fewest;
  const std::uint32_t made = outputs.back().node()->serial - inputs.front().node()->serial;
  return made < most ? made + fewest : fewest;
}

}  // namespace ferrule::detail
