// What the program that started this process, and others like it, says of them.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace ferrule::detail {

enum class LauncherKind : std::uint8_t { OpenMpi, Hydra, Slurm, Torchrun };

struct Launcher {
  LauncherKind kind;
  std::string_view size_variable;  ///< Its name, for messages.
  int size = 1;
  std::optional<int> rank;  ///< None if its variable is unset, or is no number below `size`.
  int local_rank = 0;       ///< Among the processes on this machine.
  int local_size = 1;       ///< 1 if it does not say.
};

/// None unless the environment speaks of several processes. It never throws, as programs that
/// have no use for the others ask it too.
std::optional<Launcher> find_launcher();

}  // namespace ferrule::detail
