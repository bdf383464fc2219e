// Reading the FERRULE_* variables. A value that cannot be read is an error that names its variable.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace ferrule::detail {

/// None if the variable is unset or empty.
std::optional<std::string> environment_text(const char* name);
/// Reads 1, 0, on, off, true, false, yes and no.
bool environment_flag(const char* name, bool fallback);
std::optional<int> environment_integer(const char* name, int lowest, int highest);
/// As `parse_size`.
std::optional<std::size_t> environment_size(const char* name, std::size_t whole_bytes);

/// Whether FERRULE_DEBUG is on.
bool debug_enabled();
/// Whether it is "graph", which also turns it on.
bool debug_prints_graphs();
/// Writes one line to standard error if it is.
void debug_log(std::string_view message);

}  // namespace ferrule::detail
