// The turns of a loop on a tape. See Note [Rolling].
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "plan/rolling.h"

namespace ferrule::detail {

/// It rests only on the tape's key. A *position* is a computed entry's place in its turn.
struct Repeat {
  /// How many turns back a turn may read.
  static constexpr int reach = 2;

  /// What an input of a position is a view of, in every turn.
  struct Source {
    enum class Is : std::uint8_t {
      Scalar,    ///< A Constant.
      Earlier,   ///< The entry that many before it.
      Same,      ///< One array from before the loop.
      Separate,  ///< Arrays from before the loop.
    };
    Is is;
    int distance = 0;
  };

  struct Position {
    SmallVector<Source, 3> sources;
    /// The turns whose value is held, or read after the loop: how many, and the first.
    int use_count = 0;
    int first_use = INT32_MAX;
  };

  /// The turn may be as low as `-reach`, where `entries` has what came before the loop.
  [[nodiscard]] EntryId at(int turn, int position) const {
    return entries[(turn + reach) * positions.size() + position];
  }
  [[nodiscard]] int period() const { return static_cast<int>(positions.size()); }

  /// For a scalar operand that has these bits in all turns: whether it has had others in any eval.
  bool has_varied(int position, std::size_t input, std::uint64_t bits) const;

  int turns = 0;
  std::vector<Position> positions;
  std::vector<EntryId> entries;
  /// The elements in a turn when it last was not worth rolling, which spares finding that again.
  mutable std::atomic<std::int64_t> declined_size{0};

 private:
  mutable std::mutex mutex_;
  /// The bits of each such operand, until they vary.
  mutable std::map<std::pair<int, std::size_t>, std::optional<std::uint64_t>> steady_bits_;
};

/// In the order in which they run.
struct Repeats : std::deque<Repeat> {};

}  // namespace ferrule::detail
