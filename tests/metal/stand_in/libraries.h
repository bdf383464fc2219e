// Libraries, functions and pipelines.
#pragma once

#include <vector>

#include "../include/stand_in_call.h"
#include "objects.h"

namespace stand_in {

struct Binding {
  Integer type;
  UInteger index;
  UInteger size;
  UInteger alignment;
};

/// A kernel with values for its constants.
struct Code {
  std::string name;
  void (*entry)(const Call*) = nullptr;
  UInteger max_threads = 0;
  std::vector<Binding> bindings;
  /// Where to put each constant before the kernel runs, and its bytes.
  std::vector<std::pair<void*, std::string>> constants;
};

struct Pipeline : Body {
  static constexpr auto class_name = "MTLComputePipelineState";
  explicit Pipeline(Code kernel) : code(std::move(kernel)) {}

  const Code code;
};

}  // namespace stand_in
