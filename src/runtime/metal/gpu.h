// The machine's Metal device, and the facts about it that never change.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "ferrule/device.h"
#include "runtime/metal/selectors.h"

namespace ferrule::detail::metal {

struct Gpu {
  [[nodiscard]] bool runs_macos(Integer major, Integer minor = 0) const {
    return std::pair(system.major, system.minor) >= std::pair(major, minor);
  }

  Id device = nullptr;  ///< Null if there is none to use. It is never released.
  std::string unavailable_reason;
  SystemVersion system{};
  DeviceInfo info;
  bool has_residency_sets = false;
  bool has_matrix_instructions = false;
};

/// Asks the system on the first call.
const Gpu& the_gpu();

struct Architecture {
  std::optional<int> generation;
  std::optional<char> size_class;
};

/// "applegpu_g16s" is generation 16 and class s. A virtual machine's GPU has neither.
Architecture parse_architecture(std::string_view name);

/// Turns the Neural Accelerators off for the rest of the process.
void note_nax_pipeline_error() noexcept;

}  // namespace ferrule::detail::metal
