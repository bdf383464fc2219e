// How a team shares out a row's work. See Note [Loop kernels].
#pragma once

#include <string>
#include <vector>

#include "kernels/launches/loop.h"

namespace ferrule::detail {

/// The terms of a result go to `parts` groups of `lanes` neighbours, and each member takes `steps`
/// of them. It takes `rounds` to get through all results.
struct Division {
  std::int64_t lanes = 1;
  std::int64_t parts = 1;
  std::int64_t rounds = 1;
  std::int64_t steps = 1;
  /// Whether each member keeps its elements of a constant factor in registers.
  bool keeps_constant = false;

  [[nodiscard]] bool is_shared() const { return lanes * parts > 1; }
};

/// A width's plan for one program.
struct Sharing {
  Sharing(const LoopProgram& program, int its_width);

  /// Whether each member has the elements of a view that it needs for its part of so many.
  [[nodiscard]] static bool is_own(const LoopProgram& program, const LoopProgram::View& view,
                                   std::int64_t count);
  [[nodiscard]] std::int64_t slots(std::int64_t count) const { return (count + width - 1) / width; }

  int width;
  /// For each value.
  std::vector<bool> is_exchanged;
  std::vector<Division> divisions;
  /// What a member has left for the other constants.
  std::int64_t spare_registers;

 private:
  Division divide(const LoopProgram& program, const LoopSum& contraction);
};

/// The kernel's code.
struct LoopSource {
  std::string body;
  std::size_t shared_bytes = 0;  ///< Of a team.
  std::vector<std::int64_t> numbers;
};
LoopSource write_loop(const LoopProgram& program, const Sharing& sharing);

/// A team that is wider than any threadgroup is a grid of threadgroups of this size.
inline constexpr int threads_in_grid_group = 512;
inline bool is_grid(int width) { return width > 1024; }
/// A narrow team shares its threadgroup with others.
inline int teams_in_a_group(int width) { return width < 64 ? 64 / width : 1; }

}  // namespace ferrule::detail
