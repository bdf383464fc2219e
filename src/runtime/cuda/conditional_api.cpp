#include "runtime/cuda/conditional_api.h"

#include "ferrule/error.h"
#include "runtime/process/shared_library.h"

namespace ferrule::detail::cuda {

ConditionalApi::ConditionalApi() {
  constexpr int oldest_driver = 12040;
  if (api().version < oldest_driver) throw BackendError("the driver has no conditional nodes");
  const SharedLibrary library({"libcuda.so.1"});
  library.bind(cuGraphConditionalHandleCreate, "cuGraphConditionalHandleCreate");
  library.bind(cuGraphAddNode, "cuGraphAddNode");
  library.bind(cuStreamBeginCaptureToGraph, "cuStreamBeginCaptureToGraph");
  library.bind(cuStreamGetCaptureInfo, "cuStreamGetCaptureInfo_v2");
  library.bind(cuStreamUpdateCaptureDependencies, "cuStreamUpdateCaptureDependencies");
}

}  // namespace ferrule::detail::cuda
