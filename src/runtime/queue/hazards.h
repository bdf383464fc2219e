// Which dispatches need a barrier between them, and so which may run at the same time.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "runtime/compile/kernel.h"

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
      if (arg.reach.begin != arg.reach.end)
        include(arg.kind == Arg::Kind::Write ? written_ : read_, arg.reach);
    }
    return conflicts;
  }

  void clear() {
    read_.clear();
    written_.clear();
  }

 private:
  /// In order, with a gap between each two.
  using Ranges = std::vector<AddressRange>;

  static bool meets(const Ranges& ranges, AddressRange wanted) {
    const auto next = std::ranges::upper_bound(ranges, wanted.begin, {}, &AddressRange::end);
    return next != ranges.end() && std::max(next->begin, wanted.begin) < wanted.end;
  }

  static void include(Ranges& ranges, AddressRange added) {
    const auto first = std::ranges::lower_bound(ranges, added.begin, {}, &AddressRange::end);
    const auto last =
        std::ranges::upper_bound(first, ranges.end(), added.end, {}, &AddressRange::begin);
    if (first == last) {
      ranges.insert(first, added);
      return;
    }
    *first = {std::min(first->begin, added.begin), std::max(last[-1].end, added.end)};
    ranges.erase(first + 1, last);
  }

  Ranges read_;
  Ranges written_;
};

}  // namespace ferrule::detail
