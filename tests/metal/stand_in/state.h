// The machine that the stand-in poses as, and what it counts and fails for tests.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace stand_in {

/// Read from STAND_IN_MACOS and STAND_IN_GPU.
struct Pose {
  long macos_major = 26;
  long macos_minor = 2;
  bool has_device = true;
  bool has_unified_memory = true;
  std::string name;
  std::string architecture;
  long apple_family = 0;
  bool has_metal3 = true;
  std::size_t working_set = std::size_t{4} << 30;
  std::size_t max_buffer_length = std::size_t{3} << 30;
};

const Pose& pose();
std::string environment(const char* name, const std::string& otherwise = "");

/// Metal would abort, raise or go wrong silently. This prints why and aborts.
[[noreturn]] void broken_rule(const std::string& why);
inline void require(bool holds, const char* rule) {
  if (!holds) broken_rule(rule);
}

void count(std::string_view what, long change = 1);
/// Counts one event of that kind, and says whether a test wants it to fail.
bool should_fail(std::string_view kind);

}  // namespace stand_in
