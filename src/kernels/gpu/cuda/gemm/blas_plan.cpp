// The library is column-major, and a row-major matrix is its transpose there. So it is asked for
// out^T = b^T a^T: its A is our b, and its B our a.
#include "kernels/gpu/cuda/gemm/blas_plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "base/sizes.h"
#include "ferrule/error.h"
#include "kernels/launches/matmul.h"
#include "runtime/process/shared_library.h"

namespace ferrule::detail::cuda {

namespace {

const BlasApi& blas() { return Loaded<BlasApi>::get(); }

void check_status(int status, std::string_view action) {
  if (status == 0) return;
  const std::string message =
      fmt::format("cuBLASLt could not {}: {}", action, blas().cublasLtGetStatusName(status));
  if (status == BlasApi::allocation_failed) throw OutOfMemory(message);
  throw BackendError(message);
}

template <typename Object, typename Attribute, typename Value>
void set(int (*setter)(Object, Attribute, const void*, std::size_t), Object object,
         Attribute attribute, Value value) {
  check_status(setter(object, attribute, &value, sizeof(value)), "describe a matmul");
}

cudaDataType_t data_type(Dtype dtype) {
  if (dtype == Dtype::Float16) return cudaDataType_t::Float16;
  if (dtype == Dtype::BFloat16) return cudaDataType_t::BFloat16;
  return dtype == Dtype::Float64 ? cudaDataType_t::Float64 : cudaDataType_t::Float32;
}

// The workspace counts against the memory limit, so it stays small beside the operands. 32 MiB is
// the most that NVIDIA recommends.
std::uint64_t workspace_limit(const BlasProblem& problem) {
  const std::size_t elements = problem.k * (problem.m + problem.n) + problem.m * problem.n;
  return std::clamp(elements * size_of(problem.dtype) / 4, 4 * mebibyte, 32 * mebibyte);
}

// The other schemes add up parts of the depth in the output's type, where 16 bits lose precision.
std::uint32_t reduction_schemes(Dtype dtype) {
  return is_half(dtype) ? BlasApi::reduce_in_compute_type : BlasApi::reduce_in_any_way;
}

}  // namespace

BlasHandle make_blas_handle(CUcontext context) {
  cublasLtHandle_t handle = nullptr;
  check_status(blas().cublasLtCreate(&handle), "start");
  return {handle, [context](cublasLtHandle_t made) {
            release_in(context, [&] { blas().cublasLtDestroy(made); });
          }};
}

BlasPlan::BlasPlan(BlasHandle handle, const BlasProblem& problem)
    : handle_(std::move(handle)),
      dtype_(problem.dtype),
      addend_(problem.addend),
      matmul_(describe_matmul(problem)),
      a_(describe_matrix(problem, problem.a, problem.m, problem.k)),
      b_(describe_matrix(problem, problem.b, problem.k, problem.n)),
      out_(describe_matrix(problem, problem.out, problem.m, problem.n)) {
  choose_algorithm(problem);
}

BlasPlan::Owned<cublasLtMatmulDesc_t> BlasPlan::describe_matmul(const BlasProblem& problem) {
  const bool doubles = problem.dtype == Dtype::Float64;
  cublasLtMatmulDesc_t made = nullptr;
  check_status(blas().cublasLtMatmulDescCreate(
                   &made, doubles ? cublasComputeType_t::Float64 : cublasComputeType_t::Float32,
                   data_type(doubles ? Dtype::Float64 : Dtype::Float32)),
               "describe a matmul");
  Owned<cublasLtMatmulDesc_t> product(made, blas().cublasLtMatmulDescDestroy);
  using enum cublasLtMatmulDescAttributes_t;
  set(blas().cublasLtMatmulDescSetAttribute, made, TransposeA, std::int32_t{problem.b.transposed});
  set(blas().cublasLtMatmulDescSetAttribute, made, TransposeB, std::int32_t{problem.a.transposed});
  if (problem.addend == Addend::Form::Row) {
    set(blas().cublasLtMatmulDescSetAttribute, made, Epilogue, BlasApi::bias_epilogue);
    // The choice of an algorithm looks only at its alignment.
    set(blas().cublasLtMatmulDescSetAttribute, made, Bias, std::uintptr_t{16});
  }
  return product;
}

BlasPlan::Owned<cublasLtMatrixLayout_t> BlasPlan::describe_matrix(const BlasProblem& problem,
                                                                  const BlasMatrix& matrix,
                                                                  std::int64_t rows,
                                                                  std::int64_t columns) {
  if (!matrix.transposed) std::swap(rows, columns);
  cublasLtMatrixLayout_t made = nullptr;
  check_status(blas().cublasLtMatrixLayoutCreate(&made, data_type(matrix.dtype), rows, columns,
                                                 matrix.leading_stride),
               "describe a matrix");
  Owned<cublasLtMatrixLayout_t> layout(made, blas().cublasLtMatrixLayoutDestroy);
  set(blas().cublasLtMatrixLayoutSetAttribute, made, cublasLtMatrixLayoutAttribute_t::BatchCount,
      problem.batch);
  set(blas().cublasLtMatrixLayoutSetAttribute, made, cublasLtMatrixLayoutAttribute_t::BatchStride,
      matrix.batch_stride);
  return layout;
}

void BlasPlan::choose_algorithm(const BlasProblem& problem) {
  cublasLtMatmulPreference_t made = nullptr;
  check_status(blas().cublasLtMatmulPreferenceCreate(&made), "describe a matmul");
  const Owned<cublasLtMatmulPreference_t> preference(made, blas().cublasLtMatmulPreferenceDestroy);
  using enum cublasLtMatmulPreferenceAttributes_t;
  set(blas().cublasLtMatmulPreferenceSetAttribute, made, WorkspaceBytes, workspace_limit(problem));
  set(blas().cublasLtMatmulPreferenceSetAttribute, made, ReductionSchemes,
      reduction_schemes(problem.dtype));
  set(blas().cublasLtMatmulPreferenceSetAttribute, made, AlignmentA, problem.b.alignment_bytes);
  set(blas().cublasLtMatmulPreferenceSetAttribute, made, AlignmentB, problem.a.alignment_bytes);
  set(blas().cublasLtMatmulPreferenceSetAttribute, made, AlignmentC, problem.out.alignment_bytes);
  set(blas().cublasLtMatmulPreferenceSetAttribute, made, AlignmentD, problem.out.alignment_bytes);

  int found = 0;
  const int status =
      blas().cublasLtMatmulAlgoGetHeuristic(handle_.get(), matmul_.get(), b_.get(), a_.get(),
                                            out_.get(), out_.get(), made, 1, &choice_, &found);
  if (status != BlasApi::not_supported) check_status(status, "choose an algorithm");
  supported_ = status == 0 && found > 0;
}

void BlasPlan::run(const void* a, const void* b, const void* addend, void* out, void* workspace,
                   CUstream stream) const {
  static constexpr float one = 1;
  static constexpr double double_one = 1;
  static constexpr double zero = 0;  // Its first bytes are a float's zero too.
  const void* alpha = dtype_ == Dtype::Float64 ? static_cast<const void*>(&double_one) : &one;
  const bool adds_matrix = addend_ == Addend::Form::Matrix;
  if (addend_ == Addend::Form::Row) {
    set(blas().cublasLtMatmulDescSetAttribute, matmul_.get(), cublasLtMatmulDescAttributes_t::Bias,
        reinterpret_cast<std::uintptr_t>(addend));
  }
  const int status = blas().cublasLtMatmul(
      handle_.get(), matmul_.get(), alpha, b, b_.get(), a, a_.get(), adds_matrix ? alpha : &zero,
      adds_matrix ? addend : out, out_.get(), out, out_.get(), &choice_.algorithm, workspace,
      choice_.workspace_bytes, stream);
  // The library's status does not tell its own failure from an earlier fault of the GPU.
  if (status != 0) granted(api().cuStreamQuery(stream));
  check_status(status, "multiply");
}

}  // namespace ferrule::detail::cuda
