#include "plan/making_order.h"

#include <algorithm>
#include <numeric>

namespace ferrule::detail {

std::vector<EntryId> in_order_of_making(const Tape& tape) {
  if (tape.size() == 0) return {};
  const std::uint32_t origin = tape.node(tape.size() - 1).serial;
  const auto serial = [&](EntryId id) {
    return static_cast<std::int32_t>(tape.node(id).serial - origin);
  };
  // When each counts as made, and then when it was made if that is later.
  std::vector<std::pair<std::int32_t, std::int32_t>> made(tape.size());
  for (EntryId id = 0; id < tape.size(); ++id) made[id] = {serial(id), INT32_MAX};
  for (EntryId id = tape.size(); id-- > 0;) {
    const auto [counted, later] = made[id];
    for (const EntryId input : tape.inputs(id)) {
      const std::int32_t own = serial(input);
      made[input] = std::min(made[input], {counted, own > counted ? std::min(own, later) : later});
    }
  }
  std::vector<EntryId> order(tape.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](EntryId id) { return std::pair(made[id], id); });
  return order;
}

}  // namespace ferrule::detail
