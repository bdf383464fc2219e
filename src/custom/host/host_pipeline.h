// A Metal kernel as a pipeline of the CPU.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "ferrule/pipeline.h"
#include "kernels/msl/msl_place.device.h"

namespace ferrule::detail {

struct HostSource {
  std::string text;
  bool threads_meet;
  std::optional<msl::Geometry> geometry;  ///< Without one, it is the last argument.
};

/// `make_source` is called only the first time for a name.
Pipeline host_pipeline(const std::string& entry_point,
                       const std::function<HostSource()>& make_source);

}  // namespace ferrule::detail
