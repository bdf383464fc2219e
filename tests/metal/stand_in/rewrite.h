// Turns the parts of Metal source that clang does not know into C++ for OpenCL.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

namespace stand_in {

struct EntryPoint {
  std::string symbol;  ///< Of its function. Its table of bindings is `symbol + "_bindings"`.
  unsigned long max_threads = 0;  ///< 0 if the source does not say.
  std::set<unsigned long> constants;
};

struct Rewritten {
  std::string text;  ///< With every line where it was.
  std::map<std::string, EntryPoint> entry_points;
  /// The type of each function constant. The variable's address is `stand_in_constant_<index>`.
  std::map<unsigned long, std::string> constants;
};

/// What it does not understand it leaves, for the compiler to report.
Rewritten rewrite(const std::string& source);

}  // namespace stand_in
