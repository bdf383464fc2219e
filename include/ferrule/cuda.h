// Whether the CUDA back end can run here.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "ferrule/device_id.h"

namespace ferrule::cuda {

/// True if there is a driver, a GPU that ferrule supports, and NVRTC to compile for it.
bool is_available();
/// Empty if it is available.
std::string unavailable_reason();

struct LibraryStatus {
  std::string name;  ///< "driver", "NVRTC", "cuBLASLt", "cuDNN", "cuFFT", "cuSOLVER".
  bool found = false;
  std::string detail;  ///< The version and path, or why it was not found.
};

/// Opens each NVIDIA library that ferrule uses, and says how that went.
std::vector<LibraryStatus> libraries();

/// Looks for NVIDIA's libraries, and for LAPACK, in `directory` before the system's places. It has
/// no effect on a library that is open already. The Python package adds the folders of their
/// wheels.
void add_library_directory(const std::string& directory);

/// Waits for all work on a CUDA device, that of other libraries in the process included.
void synchronize_context(DeviceId device);

/// Compiles every kernel that `Device::pipeline` offers into `folder`, for an architecture such as
/// "sm_90", and returns how many there are. It needs NVRTC and no GPU. A process with the same
/// NVRTC version and FERRULE_KERNEL_LIBRARY set to that folder looks there before it compiles.
std::size_t precompile_library(const std::filesystem::path& folder, std::string_view architecture);

}  // namespace ferrule::cuda
