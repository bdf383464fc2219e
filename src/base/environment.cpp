#include "base/environment.h"

#include <fmt/format.h>

#include <cstdio>
#include <cstdlib>

#include "base/sizes.h"
#include "base/text.h"
#include "ferrule/error.h"

namespace ferrule::detail {

std::optional<std::string> environment_text(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || trim(value).empty()) return std::nullopt;
  return value;
}

bool environment_flag(const char* name, bool fallback) {
  const std::optional<std::string> text = environment_text(name);
  if (!text) return fallback;
  const std::string word = lower_case(trim(*text));
  if (word == "1" || word == "on" || word == "true" || word == "yes") return true;
  if (word == "0" || word == "off" || word == "false" || word == "no") return false;
  throw InvalidArgument(fmt::format("{}: '{}' is neither 1 nor 0.", name, *text));
}

std::optional<int> environment_integer(const char* name, int lowest, int highest) {
  const std::optional<std::string> text = environment_text(name);
  if (!text) return std::nullopt;
  const std::optional<int> value = parse_integer<int>(trim(*text));
  if (value && *value >= lowest && *value <= highest) return value;
  throw InvalidArgument(
      fmt::format("{}: '{}' is not a whole number from {} to {}.", name, *text, lowest, highest));
}

std::optional<std::size_t> environment_size(const char* name, std::size_t whole_bytes) {
  const std::optional<std::string> text = environment_text(name);
  if (!text) return std::nullopt;
  try {
    return parse_size(*text, whole_bytes);
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(fmt::format("{}: {}", name, error.what()));
  }
}

bool debug_prints_graphs() {
  static const bool prints = environment_text("FERRULE_DEBUG") == "graph";
  return prints;
}

bool debug_enabled() {
  static const bool enabled = debug_prints_graphs() || environment_flag("FERRULE_DEBUG", false);
  return enabled;
}

void debug_log(std::string_view message) {
  if (debug_enabled()) std::fputs(fmt::format("ferrule: {}\n", message).c_str(), stderr);
}

}  // namespace ferrule::detail
