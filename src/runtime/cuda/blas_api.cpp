#include "runtime/cuda/blas_api.h"

#include "runtime/process/shared_library.h"

namespace ferrule::detail::cuda {

BlasApi::BlasApi() {
  const SharedLibrary library(toolkit_library_names("cublasLt"));
  path = library.path("cublasLtMatmul");
  std::size_t (*get_version)() = nullptr;
  library.bind(get_version, "cublasLtGetVersion");
  version = get_version();
  library.bind(cublasLtGetStatusName, "cublasLtGetStatusName");
  library.bind(cublasLtCreate, "cublasLtCreate");
  library.bind(cublasLtDestroy, "cublasLtDestroy");
  library.bind(cublasLtMatmulDescCreate, "cublasLtMatmulDescCreate");
  library.bind(cublasLtMatmulDescDestroy, "cublasLtMatmulDescDestroy");
  library.bind(cublasLtMatmulDescSetAttribute, "cublasLtMatmulDescSetAttribute");
  library.bind(cublasLtMatrixLayoutCreate, "cublasLtMatrixLayoutCreate");
  library.bind(cublasLtMatrixLayoutDestroy, "cublasLtMatrixLayoutDestroy");
  library.bind(cublasLtMatrixLayoutSetAttribute, "cublasLtMatrixLayoutSetAttribute");
  library.bind(cublasLtMatmulPreferenceCreate, "cublasLtMatmulPreferenceCreate");
  library.bind(cublasLtMatmulPreferenceDestroy, "cublasLtMatmulPreferenceDestroy");
  library.bind(cublasLtMatmulPreferenceSetAttribute, "cublasLtMatmulPreferenceSetAttribute");
  library.bind(cublasLtMatmulAlgoGetHeuristic, "cublasLtMatmulAlgoGetHeuristic");
  library.bind(cublasLtMatmul, "cublasLtMatmul");
}

}  // namespace ferrule::detail::cuda
