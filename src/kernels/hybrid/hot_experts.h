// Which experts of a stack are on the GPU, and who multiplies by the others.
//
// Note [Hot experts]
// A stack of matrices that stays on the host has some *slots* on the GPU. Of the picked experts
// that are in none, as many are fetched as the link can bring while the CPU multiplies by the rest.
// Those take the slots of the experts that were picked least of late, so the hot ones gather on the
// GPU.
#pragma once

#include <cstdint>
#include <mutex>
#include <span>
#include <vector>

namespace ferrule::detail {

/// Its calls must come in the order in which the GPU does their work.
class HotExperts {
 public:
  struct Slots {
    std::uint64_t identity = 0;  ///< Slots that it has not met are empty.
    std::uint32_t count = 0;
  };

  struct Fetch {
    std::uint32_t expert;
    std::uint32_t slot;
  };

  struct Assignment {
    std::vector<Fetch> fetches;
    /// For each pick. One that the host takes repeats the one before.
    std::vector<std::uint32_t> slots;
    std::vector<std::uint32_t> host_picks;  ///< Their places among the picks.
  };

  explicit HotExperts(std::size_t count) : experts_(count) {}

  /// `fetch_cost` is the time that fetching an expert takes, over the CPU's for one pick.
  Assignment assign(std::span<const std::uint32_t> picks, Slots slots, double fetch_cost);

 private:
  static constexpr std::uint32_t none = UINT32_MAX;

  struct Expert {
    double heat = 0;
    std::uint32_t slot = none;
    std::uint32_t picks = 0;  ///< In the call at hand.
  };

  void age();
  std::vector<Fetch> choose_fetches(std::vector<std::uint32_t> absent, double fetch_cost);
  /// None if all are picked.
  [[nodiscard]] std::uint32_t coldest_slot() const;
  [[nodiscard]] double heat_of_slot(std::uint32_t slot) const;

  std::mutex mutex_;
  std::vector<Expert> experts_;
  std::vector<std::uint32_t> occupants_;  ///< Of each slot.
  std::uint64_t identity_ = 0;
  double heat_of_pick_ = 1;  ///< It grows, in place of all heat fading.
};

}  // namespace ferrule::detail
