// A Metal kernel as a pipeline of the CPU.
#pragma once

#include <functional>
#include <string>

#include "ferrule/pipeline.h"

namespace ferrule::detail {

struct HostSource {
  std::string text;
  bool threads_meet;
};

/// Its last argument is an `msl::Geometry`. `make_source` is called only the first time for a name.
Pipeline host_pipeline(const std::string& entry_point,
                       const std::function<HostSource()>& make_source);

}  // namespace ferrule::detail
