// Which dispatches need a barrier between them, and so which may run at the same time.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "runtime/kernel.h"

namespace ferrule::detail {

/// What has been read and written since the last barrier.
class Hazards {
 public:
  /// Adds a dispatch, and says whether a barrier must go before it.
  bool add(std::span<const BoundArg> args) {
    const bool conflicts = std::any_of(args.begin(), args.end(), [&](const BoundArg& arg) {
      return meets(written_, arg.reach) ||
             (arg.kind == Arg::Kind::Write && meets(read_, arg.reach));
    });
    if (conflicts) clear();
    for (const BoundArg& arg : args) {
      if (arg.reach.begin == arg.reach.end) continue;
      (arg.kind == Arg::Kind::Write ? written_ : read_).push_back(arg.reach);
    }
    return conflicts;
  }

  void clear() {
    read_.clear();
    written_.clear();
  }

 private:
  static bool meets(const std::vector<AddressRange>& ranges, AddressRange wanted) {
    return std::any_of(ranges.begin(), ranges.end(), [&](AddressRange range) {
      return std::max(range.begin, wanted.begin) < std::min(range.end, wanted.end);
    });
  }

  std::vector<AddressRange> read_;
  std::vector<AddressRange> written_;
};

}  // namespace ferrule::detail
