#include "kernels/hybrid/hot_experts.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace ferrule::detail {
namespace {

/// A pick counts half after about 128 calls.
constexpr double aging = 1.0055;
constexpr double highest_heat = 1e100;

}  // namespace

HotExperts::Assignment HotExperts::assign(std::span<const std::uint32_t> picks, Slots slots,
                                          double fetch_cost) {
  const std::lock_guard lock(mutex_);
  if (std::exchange(identity_, slots.identity) != slots.identity) {
    occupants_.assign(slots.count, none);
    for (Expert& expert : experts_) expert.slot = none;
  }
  age();
  std::vector<std::uint32_t> absent;
  for (const std::uint32_t pick : picks) {
    Expert& expert = experts_[pick];
    expert.heat += heat_of_pick_;
    if (expert.picks++ == 0 && expert.slot == none) absent.push_back(pick);
  }
  Assignment result{choose_fetches(std::move(absent), fetch_cost), {}, {}};
  result.slots.reserve(picks.size());
  std::uint32_t slot = 0;
  for (std::uint32_t place = 0; place < picks.size(); ++place) {
    Expert& expert = experts_[picks[place]];
    expert.picks = 0;
    if (expert.slot == none) result.host_picks.push_back(place);
    slot = result.slots.emplace_back(expert.slot != none ? expert.slot : slot);
  }
  return result;
}

void HotExperts::age() {
  heat_of_pick_ *= aging;
  if (heat_of_pick_ < highest_heat) return;
  for (Expert& expert : experts_) expert.heat /= heat_of_pick_;
  heat_of_pick_ = 1;
}

std::vector<HotExperts::Fetch> HotExperts::choose_fetches(std::vector<std::uint32_t> absent,
                                                          double fetch_cost) {
  std::ranges::sort(absent, std::greater(), [&](std::uint32_t number) {
    return std::pair(experts_[number].picks, experts_[number].heat);
  });
  double host_picks = 0;
  for (const std::uint32_t number : absent) host_picks += experts_[number].picks;
  std::vector<Fetch> fetches;
  for (const std::uint32_t number : absent) {
    const std::uint32_t slot = coldest_slot();
    if (slot == none) break;
    Expert& expert = experts_[number];
    const bool is_sooner = static_cast<double>(fetches.size() + 1) * fetch_cost < host_picks;
    // However slow the link is, it pays for one that is clearly hotter.
    const bool is_hot = fetches.empty() && expert.heat > 2 * heat_of_slot(slot) + 3 * heat_of_pick_;
    if (!is_sooner && !is_hot) break;
    if (occupants_[slot] != none) experts_[occupants_[slot]].slot = none;
    occupants_[slot] = number;
    expert.slot = slot;
    host_picks -= expert.picks;
    fetches.push_back({number, slot});
  }
  return fetches;
}

std::uint32_t HotExperts::coldest_slot() const {
  std::uint32_t coldest = none;
  for (std::uint32_t slot = 0; slot < occupants_.size(); ++slot) {
    if (occupants_[slot] == none) return slot;
    if (experts_[occupants_[slot]].picks != 0) continue;
    if (coldest == none || heat_of_slot(slot) < heat_of_slot(coldest)) coldest = slot;
  }
  return coldest;
}

double HotExperts::heat_of_slot(std::uint32_t slot) const {
  return occupants_[slot] != none ? experts_[occupants_[slot]].heat : 0;
}

}  // namespace ferrule::detail
