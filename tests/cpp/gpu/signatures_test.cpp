// The functions that ferrule binds take what NVIDIA's headers say, where those are installed.
#include <doctest/doctest.h>

#include <algorithm>

#include "distributed/nccl_api.h"
#include "gpu/passing.h"
#include "runtime/cuda/blas_api.h"
#include "runtime/cuda/compiler.h"
#include "runtime/cuda/dnn_api.h"
#include "runtime/cuda/driver_api.h"
#include "runtime/cuda/fft_api.h"

#if __has_include(<cuda.h>) && __has_include(<cublasLt.h>) && __has_include(<cudnn.h>) && \
    __has_include(<cufftXt.h>) && __has_include(<nccl.h>) && __has_include(<nvrtc.h>)

// clang-format off
#define FUNCTIONS(EACH) \
  EACH(DriverApi, cuGetErrorName) \
  EACH(DriverApi, cuGetErrorString) \
  EACH(DriverApi, cuDeviceGetCount) \
  EACH(DriverApi, cuDeviceGet) \
  EACH(DriverApi, cuDeviceGetName) \
  EACH(DriverApi, cuDeviceGetAttribute) \
  EACH(DriverApi, cuDeviceGetUuid) \
  EACH(DriverApi, cuDeviceGetPCIBusId) \
  EACH(DriverApi, cuDevicePrimaryCtxRetain) \
  EACH(DriverApi, cuCtxGetCurrent) \
  EACH(DriverApi, cuCtxPushCurrent) \
  EACH(DriverApi, cuCtxPopCurrent) \
  EACH(DriverApi, cuCtxSynchronize) \
  EACH(DriverApi, cuStreamCreate) \
  EACH(DriverApi, cuStreamDestroy) \
  EACH(DriverApi, cuStreamWaitEvent) \
  EACH(DriverApi, cuStreamQuery) \
  EACH(DriverApi, cuStreamSynchronize) \
  EACH(DriverApi, cuEventCreate) \
  EACH(DriverApi, cuEventDestroy) \
  EACH(DriverApi, cuEventRecord) \
  EACH(DriverApi, cuEventQuery) \
  EACH(DriverApi, cuEventElapsedTime) \
  EACH(DriverApi, cuMemGetInfo) \
  EACH(DriverApi, cuMemGetAllocationGranularity) \
  EACH(DriverApi, cuMemAddressReserve) \
  EACH(DriverApi, cuMemAddressFree) \
  EACH(DriverApi, cuMemCreate) \
  EACH(DriverApi, cuMemRelease) \
  EACH(DriverApi, cuMemMap) \
  EACH(DriverApi, cuMemUnmap) \
  EACH(DriverApi, cuMemSetAccess) \
  EACH(DriverApi, cuMemcpyAsync) \
  EACH(DriverApi, cuMemHostAlloc) \
  EACH(DriverApi, cuMemFreeHost) \
  EACH(DriverApi, cuMemHostRegister) \
  EACH(DriverApi, cuMemHostUnregister) \
  EACH(DriverApi, cuMemHostGetDevicePointer) \
  EACH(DriverApi, cuModuleLoadData) \
  EACH(DriverApi, cuModuleUnload) \
  EACH(DriverApi, cuModuleGetFunction) \
  EACH(DriverApi, cuFuncGetAttribute) \
  EACH(DriverApi, cuFuncSetAttribute) \
  EACH(DriverApi, cuFuncGetParamInfo) \
  EACH(DriverApi, cuLaunchKernelEx) \
  EACH(DriverApi, cuGraphCreate) \
  EACH(DriverApi, cuGraphDestroy) \
  EACH(DriverApi, cuGraphInstantiateWithFlags) \
  EACH(DriverApi, cuGraphExecDestroy) \
  EACH(DriverApi, cuGraphExecKernelNodeSetParams) \
  EACH(DriverApi, cuGraphLaunch) \
  EACH(DriverApi, cuStreamBeginCapture) \
  EACH(DriverApi, cuStreamEndCapture) \
  EACH(DriverApi, cuStreamGetCaptureInfo) \
  EACH(CompilerApi, nvrtcGetErrorString) \
  EACH(CompilerApi, nvrtcCreateProgram) \
  EACH(CompilerApi, nvrtcDestroyProgram) \
  EACH(CompilerApi, nvrtcCompileProgram) \
  EACH(CompilerApi, nvrtcGetProgramLogSize) \
  EACH(CompilerApi, nvrtcGetProgramLog) \
  EACH(CompilerApi, nvrtcGetCUBINSize) \
  EACH(CompilerApi, nvrtcGetCUBIN) \
  EACH(CompilerApi, nvrtcGetPTXSize) \
  EACH(CompilerApi, nvrtcGetPTX) \
  EACH(BlasApi, cublasLtGetStatusName) \
  EACH(BlasApi, cublasLtCreate) \
  EACH(BlasApi, cublasLtDestroy) \
  EACH(BlasApi, cublasLtMatmulDescCreate) \
  EACH(BlasApi, cublasLtMatmulDescDestroy) \
  EACH(BlasApi, cublasLtMatmulDescSetAttribute) \
  EACH(BlasApi, cublasLtMatrixLayoutCreate) \
  EACH(BlasApi, cublasLtMatrixLayoutDestroy) \
  EACH(BlasApi, cublasLtMatrixLayoutSetAttribute) \
  EACH(BlasApi, cublasLtMatmulPreferenceCreate) \
  EACH(BlasApi, cublasLtMatmulPreferenceDestroy) \
  EACH(BlasApi, cublasLtMatmulPreferenceSetAttribute) \
  EACH(BlasApi, cublasLtMatmulAlgoGetHeuristic) \
  EACH(BlasApi, cublasLtMatmul) \
  EACH(DnnApi, cudnnGetErrorString) \
  EACH(DnnApi, cudnnCreate) \
  EACH(DnnApi, cudnnDestroy) \
  EACH(DnnApi, cudnnSetStream) \
  EACH(DnnApi, cudnnGetLastErrorString) \
  EACH(DnnApi, cudnnBackendCreateDescriptor) \
  EACH(DnnApi, cudnnBackendDestroyDescriptor) \
  EACH(DnnApi, cudnnBackendSetAttribute) \
  EACH(DnnApi, cudnnBackendGetAttribute) \
  EACH(DnnApi, cudnnBackendFinalize) \
  EACH(DnnApi, cudnnBackendExecute) \
  EACH(FftApi, cufftCreate) \
  EACH(FftApi, cufftDestroy) \
  EACH(FftApi, cufftSetAutoAllocation) \
  EACH(FftApi, cufftMakePlanMany64) \
  EACH(FftApi, cufftSetStream) \
  EACH(FftApi, cufftSetWorkArea) \
  EACH(FftApi, cufftXtExec)
// clang-format on

// Ours are taken first, as NVIDIA's macros then rename the functions to their latest versions.
#define OURS(Api, name) constexpr auto our_##name = passings(decltype(Api::name){});
namespace ferrule::detail::cuda {
FUNCTIONS(OURS)
}

#include <cublasLt.h>
#include <cuda.h>
#include <cudnn.h>
#include <cufftXt.h>
#include <nccl.h>
#include <nvrtc.h>

#define ALIKE(Api, name) CHECK(std::ranges::equal(our_##name, passings(decltype(&::name){})));
#define NCCL_ALIKE(ours, theirs) \
  CHECK(std::ranges::equal(passings(decltype(NcclApi::ours){}), passings(decltype(&::theirs){})))

namespace ferrule::detail::cuda {

TEST_CASE("cuda: the signatures are NVIDIA's" * doctest::skip(CUDA_VERSION < 13000)) {
  FUNCTIONS(ALIKE)
  NCCL_ALIKE(error_string, ncclGetErrorString);
  NCCL_ALIKE(last_error, ncclGetLastError);
  NCCL_ALIKE(new_id, ncclGetUniqueId);
  NCCL_ALIKE(join, ncclCommInitRank);
  NCCL_ALIKE(split, ncclCommSplit);
  NCCL_ALIKE(destroy, ncclCommDestroy);
  NCCL_ALIKE(rank, ncclCommUserRank);
  NCCL_ALIKE(size, ncclCommCount);
  NCCL_ALIKE(async_error, ncclCommGetAsyncError);
  NCCL_ALIKE(all_reduce, ncclAllReduce);
  NCCL_ALIKE(reduce_scatter, ncclReduceScatter);
  NCCL_ALIKE(all_gather, ncclAllGather);
  NCCL_ALIKE(send, ncclSend);
  NCCL_ALIKE(receive, ncclRecv);
}

}  // namespace ferrule::detail::cuda
#else
TEST_CASE("cuda: the signatures are NVIDIA's" * doctest::skip()) {}
#endif
