// Whether the CUDA back end can run here.
#pragma once

#include <string>
#include <vector>

namespace ferrule::cuda {

/// True if there is a driver, a GPU that ferrule supports, and NVRTC to compile for it.
bool is_available();
/// Empty if it is available.
std::string unavailable_reason();

struct LibraryStatus {
  std::string name;  ///< "driver", "NVRTC", "cuBLASLt".
  bool found = false;
  std::string detail;  ///< The version and path, or why it was not found.
};

/// Opens each NVIDIA library that ferrule uses, and says how that went.
std::vector<LibraryStatus> libraries();

/// Looks for NVIDIA's libraries in `directory` before the system's places. It has no effect on a
/// library that is open already. The Python package adds the folders of NVIDIA's wheels.
void add_library_directory(const std::string& directory);

}  // namespace ferrule::cuda
