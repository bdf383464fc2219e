#include "kernels/hybrid/hot_experts.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <random>

namespace ferrule::detail {

TEST_CASE("each pick goes to the host or to a slot that holds its expert, and hot ones stay") {
  for (const double fetch_cost : {0.2, 1.0, 20.0}) {
    HotExperts experts(32);
    std::vector<std::uint32_t> occupants(6, UINT32_MAX);
    std::mt19937 random(7);
    const auto any = [&] { return static_cast<std::uint32_t>(random() % 32); };
    for (int call = 0; call < 200; ++call) {
      const std::vector<std::uint32_t> picks{any(), 3, any(), 30, any()};
      const HotExperts::Assignment found = experts.assign(picks, {1, 6}, fetch_cost);
      for (const auto [expert, slot] : found.fetches) occupants.at(slot) = expert;
      for (std::uint32_t place = 0; place < picks.size(); ++place) {
        const bool is_on_host = std::ranges::count(found.host_picks, place) != 0;
        REQUIRE(is_on_host != (occupants.at(found.slots[place]) == picks[place]));
      }
    }
    const std::vector<std::uint32_t> hot{30, 3};
    const HotExperts::Assignment kept = experts.assign(hot, {1, 6}, fetch_cost);
    CHECK(kept.fetches.size() + kept.host_picks.size() == 0);
    CHECK(experts.assign(hot, {}, fetch_cost).host_picks.size() == 2);
  }
}

}  // namespace ferrule::detail
