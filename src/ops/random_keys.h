// The keys that draws take from a thread's state, which a traced function takes as inputs.
#pragma once

#include <functional>

#include "ferrule/array.h"

namespace ferrule::detail {

/// One uint64. It moves the state on.
Array next_random_key(DeviceId device);

/// While it lives, the calling thread's keys come from `source`; from its state if that is empty.
class [[nodiscard]] RandomKeyScope {
 public:
  explicit RandomKeyScope(std::function<Array()> source);
  RandomKeyScope(const RandomKeyScope&) = delete;
  RandomKeyScope& operator=(const RandomKeyScope&) = delete;
  ~RandomKeyScope();

  /// The key that a draw would take outside this scope.
  [[nodiscard]] Array outer_key(DeviceId device) const;

 private:
  std::function<Array()> outer_;
};

}  // namespace ferrule::detail
