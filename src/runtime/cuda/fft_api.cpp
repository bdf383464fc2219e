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
  library.bind(cufftCreate, "cufftCreate");
  library.bind(cufftDestroy, "cufftDestroy");
  library.bind(cufftSetAutoAllocation, "cufftSetAutoAllocation");
  library.bind(cufftMakePlanMany64, "cufftMakePlanMany64");
  library.bind(cufftSetStream, "cufftSetStream");
  library.bind(cufftSetWorkArea, "cufftSetWorkArea");
  library.bind(cufftXtExec, "cufftXtExec");
}

}  // namespace ferrule::detail::cuda
