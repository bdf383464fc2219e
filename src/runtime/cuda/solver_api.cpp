#include "runtime/cuda/solver_api.h"

#include <fmt/format.h>

#include "runtime/process/shared_library.h"

namespace ferrule::detail::cuda {

SolverApi::SolverApi() {
  // Its major version is one below the toolkit's.
  std::vector<std::string> names = toolkit_library_names("cusolver");
  for (std::string& name : names) --name.back();
  // cuBLAS is the one that it is linked to.
  const SharedLibrary library(names);
  const auto bind_each = [&](auto& functions, const std::string& prefix, const std::string& name) {
    for (std::size_t i = 0; i < functions.size(); ++i)
      library.bind(functions[i], fmt::format("{}{}{}", prefix, "SDC"[i], name).c_str());
  };
  path = library.path("cusolverGetVersion");
  int (*get_version)(int*) = nullptr;
  library.bind(get_version, "cusolverGetVersion");
  get_version(&version);
  library.bind(cublasCreate, "cublasCreate_v2");
  library.bind(cublasDestroy, "cublasDestroy_v2");
  library.bind(cublasSetStream, "cublasSetStream_v2");
  library.bind(cublasSetWorkspace, "cublasSetWorkspace_v2");
  bind_each(gemm, "cublas", "gemmStridedBatched");
  library.bind(cusolverDnCreate, "cusolverDnCreate");
  library.bind(cusolverDnDestroy, "cusolverDnDestroy");
  library.bind(cusolverDnSetStream, "cusolverDnSetStream");
  library.bind(cusolverDnCreateParams, "cusolverDnCreateParams");
  library.bind(cusolverDnDestroyParams, "cusolverDnDestroyParams");
  bind_each(potrf_size, "cusolverDn", "potrf_bufferSize");
  bind_each(potrf, "cusolverDn", "potrf");
  bind_each(getrf_size, "cusolverDn", "getrf_bufferSize");
  bind_each(getrf, "cusolverDn", "getrf");
  bind_each(getrs, "cusolverDn", "getrs");
  bind_each(geqrf_size, "cusolverDn", "geqrf_bufferSize");
  bind_each(geqrf, "cusolverDn", "geqrf");
  bind_each(orgqr_size, "cusolverDn", "orgqr_bufferSize");
  bind_each(orgqr, "cusolverDn", "orgqr");
  library.bind(syevd_size, "cusolverDnXsyevd_bufferSize");
  library.bind(syevd, "cusolverDnXsyevd");
  library.bind(gesvdp_size, "cusolverDnXgesvdp_bufferSize");
  library.bind(gesvdp, "cusolverDnXgesvdp");
  bind_each(gesvdj_size, "cusolverDn", "gesvdj_bufferSize");
  bind_each(gesvdj, "cusolverDn", "gesvdj");
  library.bind(cusolverDnCreateGesvdjInfo, "cusolverDnCreateGesvdjInfo");
  library.bind(cusolverDnDestroyGesvdjInfo, "cusolverDnDestroyGesvdjInfo");
  library.bind_if_present(geev_size, "cusolverDnXgeev_bufferSize");
  library.bind_if_present(geev, "cusolverDnXgeev");
}

}  // namespace ferrule::detail::cuda
