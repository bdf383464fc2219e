// Compiles rewritten Metal source for the host, with a call before each load and store.
#pragma once

#include <string>

namespace stand_in {

struct Compiled {
  void* module = nullptr;  ///< From dlopen; null if the source does not compile.
  std::string messages;
};

/// Modules are kept in STAND_IN_CACHE, or else in the build's folder, and are never unloaded.
Compiled compile(const std::string& text, unsigned long language_version);

}  // namespace stand_in
