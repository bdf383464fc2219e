#include "runtime/cuda/blas_api.h"

#include "runtime/process/shared_library.h"

namespace ferrule::detail::cuda {

BlasApi::BlasApi() {
  const SharedLibrary library(toolkit_library_names("cublasLt"));
  path = library.path("cublasLtMatmul");
  std::size_t (*get_version)() = nullptr;
  library.bind(get_version, "cublasLtGetVersion");
  version = get_version();
  library.bind(status_name, "cublasLtGetStatusName");
  library.bind(create, "cublasLtCreate");
  library.bind(destroy, "cublasLtDestroy");
  library.bind(product_create, "cublasLtMatmulDescCreate");
  library.bind(product_destroy, "cublasLtMatmulDescDestroy");
  library.bind(product_set, "cublasLtMatmulDescSetAttribute");
  library.bind(layout_create, "cublasLtMatrixLayoutCreate");
  library.bind(layout_destroy, "cublasLtMatrixLayoutDestroy");
  library.bind(layout_set, "cublasLtMatrixLayoutSetAttribute");
  library.bind(preference_create, "cublasLtMatmulPreferenceCreate");
  library.bind(preference_destroy, "cublasLtMatmulPreferenceDestroy");
  library.bind(preference_set, "cublasLtMatmulPreferenceSetAttribute");
  library.bind(heuristic, "cublasLtMatmulAlgoGetHeuristic");
  library.bind(matmul, "cublasLtMatmul");
}

}  // namespace ferrule::detail::cuda
