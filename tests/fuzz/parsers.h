// Each of ferrule's own parsers, as a function of bytes that must return whatever they are.
#pragma once

#include <span>
#include <string_view>

namespace ferrule::testing {

struct Parser {
  std::string_view name;
  /// Parses, and then uses the result. Throws only a ferrule::Error, for bad input.
  void (*run)(std::string_view bytes);
};

std::span<const Parser> parsers();

}  // namespace ferrule::testing
