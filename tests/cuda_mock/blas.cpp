// cuBLASLt. Its one algorithm relies on all the alignment that it was promised.
#include <cstring>

#include "card.h"
#include "runtime/cuda/blas_api.h"

using namespace mock;

namespace {

struct Layout {
  cudaDataType_t type;
};

/// Of a, b, c and d.
using Alignments = std::array<std::uint32_t, 4>;

}  // namespace

MOCK_MAKES(cublasLtCreate)
MOCK_SUCCEEDS(cublasLtDestroy)
MOCK_MAKES(cublasLtMatmulDescCreate)
MOCK_SUCCEEDS(cublasLtMatmulDescDestroy)
MOCK_SUCCEEDS(cublasLtMatmulDescSetAttribute)
MOCK_SUCCEEDS(cublasLtMatrixLayoutSetAttribute)

extern "C" {

std::size_t cublasLtGetVersion() { return std::size_t(machine().driver_version) * 10; }
const char* cublasLtGetStatusName() { return "MOCK_ERROR"; }

CUresult cublasLtMatrixLayoutCreate(Layout** layout, cudaDataType_t type, std::int64_t rows,
                                    std::int64_t /*columns*/, std::int64_t stride) {
  if (stride < rows) return refuse("a matrix whose columns overlap");
  *layout = new Layout{type};
  return success;
}
CUresult cublasLtMatrixLayoutDestroy(Layout* layout) {
  delete layout;
  return success;
}

CUresult cublasLtMatmulPreferenceCreate(Alignments** preference) {
  *preference = new Alignments{256, 256, 256, 256};
  return success;
}
CUresult cublasLtMatmulPreferenceDestroy(Alignments* preference) {
  delete preference;
  return success;
}
CUresult cublasLtMatmulPreferenceSetAttribute(Alignments* preference, int attribute,
                                              const std::uint32_t* value) {
  const int index = attribute - static_cast<int>(cublasLtMatmulPreferenceAttributes_t::AlignmentA);
  if (index >= 0 && index < 4) (*preference)[index] = *value;
  return success;
}

int cublasLtMatmulAlgoGetHeuristic(void* /*handle*/, void* /*matmul*/, const Layout* a, void* /*b*/,
                                   void* /*c*/, void* /*d*/, const Alignments* preference,
                                   int /*wanted*/, cublasLtMatmulHeuristicResult_t* result,
                                   int* found) {
  if (a->type == cudaDataType_t::BFloat16 && machine().card.generation < 80)
    return BlasApi::not_supported;
  *result = {};
  std::memcpy(static_cast<void*>(result), preference, sizeof *preference);
  result->workspace_bytes = 1024;
  *found = 1;
  return 0;
}

CUresult cublasLtMatmul(void* /*handle*/, void* /*matmul*/, void* /*alpha*/, CUdeviceptr a,
                        void* /*layout*/, CUdeviceptr b, void* /*layout*/, void* /*beta*/,
                        CUdeviceptr c, void* /*layout*/, CUdeviceptr d, void* /*layout*/,
                        const Alignments* algorithm, CUdeviceptr workspace) {
  const auto [of_a, of_b, of_c, of_d] = *algorithm;
  const bool is_aligned = a % of_a + b % of_b + c % of_c + d % of_d + workspace % 256 == 0;
  return is_aligned ? success : refuse("a matmul with less alignment than it was promised");
}

}  // extern "C"
