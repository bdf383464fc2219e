// The part of CUDA's driver API that ferrule uses, declared here so that the build needs no CUDA.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace ferrule::detail::cuda {

enum class CUresult : int {
  Success = 0,
  InvalidValue = 1,
  OutOfMemory = 2,
  StubLibrary = 34,
  NoDevice = 100,
  NotFound = 500,
  NotReady = 600,
};

enum class CUdevice_attribute : int {
  MaxThreadsPerBlock = 1,
  ClockKilohertz = 13,
  Multiprocessors = 16,
  MemoryClockKilohertz = 36,
  MemoryBusBits = 37,
  CapabilityMajor = 75,
  CapabilityMinor = 76,
  VirtualMemory = 102,
};

using CUcontext = struct CUctx_st*;
using CUstream = struct CUstream_st*;
using CUevent = struct CUevent_st*;
using CUmodule = struct CUmod_st*;
using CUfunction = struct CUfunc_st*;
using CUgraph = struct CUgraph_st*;
using CUgraphNode = struct CUgraphNode_st*;
using CUgraphExec = struct CUgraphExec_st*;
using CUdeviceptr = std::uint64_t;
using CUmemGenericAllocationHandle = std::uint64_t;

inline constexpr unsigned stream_non_blocking = 1;
inline constexpr unsigned event_disable_timing = 2;
inline constexpr unsigned host_portable = 1;
inline constexpr unsigned host_device_map = 2;
inline constexpr unsigned host_read_only = 8;
inline constexpr int capture_relaxed = 2;
inline constexpr int granularity_minimum = 0;
inline constexpr int function_max_threads = 0;
inline constexpr int function_max_dynamic_shared_bytes = 8;

struct CUmemLocation {
  int type = 1;  // A device.
  int ordinal = 0;
};

struct CUmemAllocationProp {
  int type = 1;  // Pinned.
  int handle_types = 0;
  CUmemLocation location;
  void* windows_metadata = nullptr;
  std::array<unsigned char, 8> flags{};
};

struct CUmemAccessDesc {
  CUmemLocation location;
  int flags = 3;  // Read and write.
};

struct CUlaunchAttribute {
  static constexpr int programmatic_stream_serialization = 6;

  int id = 0;
  alignas(8) std::array<int, 16> value{};
};

struct CUlaunchConfig {
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes;
  CUstream stream;
  const CUlaunchAttribute* attributes;
  unsigned attribute_count;
};

struct CUDA_KERNEL_NODE_PARAMS {
  CUfunction function;
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes;
  void** parameters;
  std::array<void*, 3> unused = {};
};

struct CUgraphEdgeData;

/// Get it from `Loaded<DriverApi>`. Opening it initialises the driver, and makes no context.
struct DriverApi {
  DriverApi();

  int version = 0;  ///< 13000 for 13.0.
  std::string path;
  CUresult initialized = CUresult::Success;  ///< What cuInit said.

  CUresult (*cuGetErrorName)(CUresult, const char**);
  CUresult (*cuGetErrorString)(CUresult, const char**);

  CUresult (*cuDeviceGetCount)(int*);
  CUresult (*cuDeviceGet)(int*, int);
  CUresult (*cuDeviceGetName)(char*, int, int);
  CUresult (*cuDeviceGetAttribute)(int*, CUdevice_attribute, int);
  CUresult (*cuDeviceGetUuid)(std::array<unsigned char, 16>*, int);
  CUresult (*cuDeviceGetPCIBusId)(char*, int, int);

  CUresult (*cuDevicePrimaryCtxRetain)(CUcontext*, int);
  CUresult (*cuCtxGetCurrent)(CUcontext*);
  CUresult (*cuCtxPushCurrent)(CUcontext);
  CUresult (*cuCtxPopCurrent)(CUcontext*);
  CUresult (*cuCtxSynchronize)();

  CUresult (*cuStreamCreate)(CUstream*, unsigned);
  CUresult (*cuStreamDestroy)(CUstream);
  CUresult (*cuStreamWaitEvent)(CUstream, CUevent, unsigned);
  CUresult (*cuStreamQuery)(CUstream);
  CUresult (*cuStreamSynchronize)(CUstream);

  CUresult (*cuEventCreate)(CUevent*, unsigned);
  CUresult (*cuEventDestroy)(CUevent);
  CUresult (*cuEventRecord)(CUevent, CUstream);
  CUresult (*cuEventQuery)(CUevent);
  CUresult (*cuEventElapsedTime)(float*, CUevent, CUevent);

  CUresult (*cuMemGetInfo)(std::size_t*, std::size_t*);
  CUresult (*cuMemGetAllocationGranularity)(std::size_t*, const CUmemAllocationProp*, int);
  CUresult (*cuMemAddressReserve)(CUdeviceptr*, std::size_t, std::size_t, CUdeviceptr,
                                  std::uint64_t);
  CUresult (*cuMemAddressFree)(CUdeviceptr, std::size_t);
  CUresult (*cuMemCreate)(CUmemGenericAllocationHandle*, std::size_t, const CUmemAllocationProp*,
                          std::uint64_t);
  CUresult (*cuMemRelease)(CUmemGenericAllocationHandle);
  CUresult (*cuMemMap)(CUdeviceptr, std::size_t, std::size_t, CUmemGenericAllocationHandle,
                       std::uint64_t);
  CUresult (*cuMemUnmap)(CUdeviceptr, std::size_t);
  CUresult (*cuMemSetAccess)(CUdeviceptr, std::size_t, const CUmemAccessDesc*, std::size_t);
  CUresult (*cuMemcpyAsync)(CUdeviceptr, CUdeviceptr, std::size_t, CUstream);

  CUresult (*cuMemHostAlloc)(void**, std::size_t, unsigned);
  CUresult (*cuMemFreeHost)(void*);
  CUresult (*cuMemHostRegister)(void*, std::size_t, unsigned);
  CUresult (*cuMemHostUnregister)(void*);
  CUresult (*cuMemHostGetDevicePointer)(CUdeviceptr*, void*, unsigned);

  CUresult (*cuModuleLoadData)(CUmodule*, const void*);
  CUresult (*cuModuleUnload)(CUmodule);
  CUresult (*cuModuleGetFunction)(CUfunction*, CUmodule, const char*);
  CUresult (*cuFuncGetAttribute)(int*, int, CUfunction);
  CUresult (*cuFuncSetAttribute)(CUfunction, int, int);
  /// Null before CUDA 12.4.
  CUresult (*cuFuncGetParamInfo)(CUfunction, std::size_t, std::size_t*, std::size_t*);
  CUresult (*cuLaunchKernelEx)(const CUlaunchConfig*, CUfunction, void**, void**);

  CUresult (*cuGraphCreate)(CUgraph*, unsigned);
  CUresult (*cuGraphDestroy)(CUgraph);
  CUresult (*cuGraphInstantiateWithFlags)(CUgraphExec*, CUgraph, unsigned long long);
  CUresult (*cuGraphExecDestroy)(CUgraphExec);
  CUresult (*cuGraphExecKernelNodeSetParams)(CUgraphExec, CUgraphNode,
                                             const CUDA_KERNEL_NODE_PARAMS*);
  CUresult (*cuGraphLaunch)(CUgraphExec, CUstream);
  CUresult (*cuStreamBeginCapture)(CUstream, int mode);
  CUresult (*cuStreamEndCapture)(CUstream, CUgraph*);
  /// Null before CUDA 12.3.
  CUresult (*cuStreamGetCaptureInfo)(CUstream, int* status, std::uint64_t* id, CUgraph*,
                                     const CUgraphNode** dependencies, const CUgraphEdgeData**,
                                     std::size_t* count);
};

/// Throws BackendError if there is no driver.
const DriverApi& api();

/// "CUDA_ERROR_NO_DEVICE (no CUDA-capable device is detected)".
std::string describe(CUresult result);

/// Throws OutOfMemory or BackendError, saying that `action` failed. A fault that CUDA does not
/// recover from is remembered: see `require_usable`.
[[noreturn]] void fail(CUresult result, std::string_view action);
inline void check(CUresult result, std::string_view action) {
  if (result != CUresult::Success) fail(result, action);
}
/// For calls that may be refused: false if this one was. Throws only if the GPU is lost.
bool granted(CUresult result);

/// Whether this process was forked from one that had started the driver, which it cannot use.
bool is_forked_child() noexcept;
inline constexpr std::string_view forked_child_reason =
    "CUDA cannot be used in a process that was forked after its parent had started CUDA. Use the "
    "CPU here, or start the process with the 'spawn' method";
/// Throws BackendError after a fatal fault, and in a forked child.
void require_usable();

int device_attribute(int device, CUdevice_attribute attribute);
/// 90 for sm_90.
int device_generation(int device);

/// "libNAME.so.13" and "libNAME.so.12", without what is too new for the driver.
std::vector<std::string> toolkit_library_names(std::string_view name);

/// Makes a context current for its lifetime. Throws as `require_usable` does.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  bool pushed_ = false;
};

/// For destructors: calls `release` with the context current, unless the GPU is beyond use.
template <typename Release>
void release_in(CUcontext context, Release&& release) noexcept {
  try {
    const ContextScope scope(context);
    release();
  } catch (...) {  // What a lost context held goes with the process.
  }
}

}  // namespace ferrule::detail::cuda
