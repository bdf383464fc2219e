#include "runtime/cuda/fft_api.h"

#include "runtime/process/shared_library.h"

namespace ferrule::detail::cuda {

FftApi::FftApi() {
  // Its major version is one below the toolkit's.
  std::vector<std::string> names = toolkit_library_names("cufft");
  for (std::string& name : names) --name.back();
  const SharedLibrary library(names);
  path = library.path("cufftGetVersion");
  int (*get_version)(int*) = nullptr;
  library.bind(get_version, "cufftGetVersion");
  get_version(&version);
  library.bind(create, "cufftCreate");
  library.bind(destroy, "cufftDestroy");
  library.bind(set_own_allocation, "cufftSetAutoAllocation");
  library.bind(plan, "cufftMakePlanMany64");
  library.bind(set_stream, "cufftSetStream");
  library.bind(set_workspace, "cufftSetWorkArea");
  library.bind(run, "cufftXtExec");
}

}  // namespace ferrule::detail::cuda
