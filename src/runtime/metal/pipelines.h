// From source or a metallib to a kernel that can be dispatched.
#pragma once

#include <string>

#include "ferrule/pipeline.h"
#include "runtime/metal/objc.h"

namespace ferrule::detail::metal {

/// With IEEE arithmetic. `name` is for the message of the PipelineError.
Object compile_library(const std::string& name, const std::string& source);
/// The metallib in FERRULE_KERNEL_LIBRARY, or else `source`, compiled. Throws LibraryError.
Object open_kernel_library(const std::string& source);

/// Throws PipelineError.
Pipeline make_pipeline(const Object& library, const std::string& name,
                       const Constants& constants = {});

}  // namespace ferrule::detail::metal
