// C++ source to code in this process, by the system's compiler and through the disk cache.
#pragma once

#include <memory>
#include <string>

namespace ferrule::detail {

/// The function `entry_point`, which stays loaded while the result lives. Throws PipelineError with
/// the compiler's message, or BackendError if there is no compiler.
std::shared_ptr<void> compile_for_host(const std::string& entry_point, const std::string& source);

}  // namespace ferrule::detail
