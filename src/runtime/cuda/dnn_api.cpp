#include "runtime/cuda/dnn_api.h"

#include <fmt/format.h>

#include "ferrule/error.h"
#include "runtime/process/shared_library.h"

namespace ferrule::detail::cuda {

DnnApi::DnnApi() {
  const SharedLibrary library({"libcudnn.so.9"});
  path = library.path("cudnnGetVersion");
  std::size_t (*get_version)() = nullptr;
  library.bind(get_version, "cudnnGetVersion");
  version = get_version();
  // Its builds for CUDA 12 and 13 have one name, and the later does not start on the earlier
  // driver.
  library.bind(get_version, "cudnnGetCudartVersion");
  const auto toolkit = static_cast<int>(get_version() / 1000);
  if (const DriverApi* driver = Loaded<DriverApi>::find();
      driver != nullptr && driver->version / 1000 < toolkit) {
    throw BackendError(fmt::format("{} is for CUDA {}, and the driver for CUDA {}", path, toolkit,
                                   driver->version / 1000));
  }
  library.bind(cudnnGetErrorString, "cudnnGetErrorString");
  library.bind(cudnnCreate, "cudnnCreate");
  library.bind(cudnnDestroy, "cudnnDestroy");
  library.bind(cudnnSetStream, "cudnnSetStream");
  library.bind(cudnnGetLastErrorString, "cudnnGetLastErrorString");
  library.bind(cudnnBackendCreateDescriptor, "cudnnBackendCreateDescriptor");
  library.bind(cudnnBackendDestroyDescriptor, "cudnnBackendDestroyDescriptor");
  library.bind(cudnnBackendSetAttribute, "cudnnBackendSetAttribute");
  library.bind(cudnnBackendGetAttribute, "cudnnBackendGetAttribute");
  library.bind(cudnnBackendFinalize, "cudnnBackendFinalize");
  library.bind(cudnnBackendExecute, "cudnnBackendExecute");
}

}  // namespace ferrule::detail::cuda
