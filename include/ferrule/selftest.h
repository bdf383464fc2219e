// The runtime's part of `ferrule selftest`: checks that a user can run on hardware of their own.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ferrule/device.h"

namespace ferrule::selftest {

std::vector<std::string> runtime_checks();

/// Throws Error if the check fails. Returns why it was skipped, if it does not apply. It may write
/// into `scratch`, an empty folder. It changes the device's limits for a while, and injects a
/// fault, so nothing else may use ferrule meanwhile.
std::optional<std::string> run_check(std::string_view name, const Device& device,
                                     const std::filesystem::path& scratch);

}  // namespace ferrule::selftest
