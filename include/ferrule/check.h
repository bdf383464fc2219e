// Finding where a NaN or a bad index comes from.
#pragma once

#include <string>

#include "ferrule/error.h"

namespace ferrule {

/// What a failed check throws, from `eval`.
class CheckError : public Error {
 public:
  using Error::Error;
};

/// While checking is on, ops run one at a time, and `eval` throws at the first one that makes a NaN
/// from operands that have none, or meets an index out of range. It is slow. FERRULE_CHECK=1 starts
/// with it on. Returns the previous setting.
bool set_checking(bool on);

/// While checking or FERRULE_TRACE_MEMORY is on, `locate` is called as each op is made, and failed
/// checks and snapshots repeat its answer. The Python package sets one that gives the user's file
/// and line.
void set_source_locator(std::string (*locate)());

}  // namespace ferrule
