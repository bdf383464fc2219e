// What can be known of NVIDIA's GPUs before one is opened. The CUDA back end defines these.
#pragma once

#include <string>

namespace ferrule::detail {

/// Whether the machine has one that the user has not hidden, usable or not.
bool has_nvidia_gpu();

// These are for an index below `cuda_device_count()`.

/// Empty if ferrule can use that GPU.
std::string cuda_unsupported_reason(int index);
/// Whether its memory is the host's, as on Jetson and DGX Spark.
bool cuda_is_integrated(int index);

}  // namespace ferrule::detail
