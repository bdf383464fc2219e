// Running another program, with no shell.
#pragma once

#include <filesystem>
#include <span>
#include <string>

namespace ferrule::detail {

/// Looks for `words[0]` in the PATH, and waits for it. It gets no input, and what it prints is
/// added to the file `log`. Says whether it succeeded; throws std::system_error if it does not
/// start.
bool run_program(std::span<const std::string> words, const std::filesystem::path& log,
                 char* const* environment = nullptr);

/// Empty if the file cannot be read.
std::string file_contents(const std::filesystem::path& path);

}  // namespace ferrule::detail
