// Kernels that are wanted and not built yet, so that they can be built side by side.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <tuple>
#include <vector>

#include "ferrule/pipeline.h"

namespace ferrule::detail {

class Backlog {
 public:
  /// An owner of kernels, and two numbers that tell one of them from its others.
  using Name = std::tuple<const void*, std::uint64_t, int>;

  [[nodiscard]] const Pipeline* find(const Name& name) const {
    const auto found = stand_ins_.find(name);
    return found != stand_ins_.end() ? &found->second : nullptr;
  }
  /// `stand_in` can be recorded in the kernel's place, but not run.
  const Pipeline& add(const Name& name, Pipeline stand_in, std::function<void()> build) {
    builds_.push_back(std::move(build));
    return stand_ins_.emplace(name, std::move(stand_in)).first->second;
  }
  [[nodiscard]] const std::vector<std::function<void()>>& builds() const { return builds_; }

 private:
  std::map<Name, Pipeline> stand_ins_;
  std::vector<std::function<void()>> builds_;
};

}  // namespace ferrule::detail
