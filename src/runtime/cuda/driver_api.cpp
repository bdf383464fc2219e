#include "runtime/cuda/driver_api.h"

#include <fmt/format.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>

#include "ferrule/error.h"
#include "runtime/cuda/posing.h"
#include "runtime/process/shared_library.h"

namespace ferrule::detail::cuda {

namespace {

constexpr int oldest_driver = 12000;

std::atomic<bool> forked{false};
std::atomic<CUresult> first_fault{CUresult::Success};

// The errors after which, as CUDA documents, all further work in the process fails: uncorrectable
// memory errors, a kernel's bad access, instruction, assertion or timeout, a destroyed context, an
// MPS client that was ended, and a failure of another device that the GPU waited for.
bool is_fatal(CUresult result) {
  constexpr std::array codes{214, 220, 226, 700, 702, 709, 710, 714,
                             715, 716, 717, 718, 719, 721, 810, 911};
  return std::find(codes.begin(), codes.end(), static_cast<int>(result)) != codes.end();
}

void throw_if_fatal(CUresult result) {
  CUresult none = CUresult::Success;
  if (is_fatal(result)) first_fault.compare_exchange_strong(none, result);
  require_usable();
}

void bind_devices(DriverApi& api, const SharedLibrary& library) {
  library.bind(api.cuGetErrorName, "cuGetErrorName");
  library.bind(api.cuGetErrorString, "cuGetErrorString");
  library.bind(api.cuDeviceGetCount, "cuDeviceGetCount");
  library.bind(api.cuDeviceGet, "cuDeviceGet");
  library.bind(api.cuDeviceGetName, "cuDeviceGetName");
  library.bind(api.cuDeviceGetAttribute, "cuDeviceGetAttribute");
  library.bind(api.cuDeviceGetUuid, "cuDeviceGetUuid_v2");
  library.bind(api.cuDeviceGetPCIBusId, "cuDeviceGetPCIBusId");
  library.bind(api.cuDevicePrimaryCtxRetain, "cuDevicePrimaryCtxRetain");
  library.bind(api.cuCtxGetCurrent, "cuCtxGetCurrent");
  library.bind(api.cuCtxPushCurrent, "cuCtxPushCurrent_v2");
  library.bind(api.cuCtxPopCurrent, "cuCtxPopCurrent_v2");
  library.bind(api.cuCtxSynchronize, "cuCtxSynchronize");
}

void bind_work(DriverApi& api, const SharedLibrary& library) {
  library.bind(api.cuStreamCreate, "cuStreamCreate");
  library.bind(api.cuStreamDestroy, "cuStreamDestroy_v2");
  library.bind(api.cuStreamWaitEvent, "cuStreamWaitEvent");
  library.bind(api.cuStreamQuery, "cuStreamQuery");
  library.bind(api.cuStreamSynchronize, "cuStreamSynchronize");
  library.bind(api.cuEventCreate, "cuEventCreate");
  library.bind(api.cuEventDestroy, "cuEventDestroy_v2");
  library.bind(api.cuEventRecord, "cuEventRecord");
  library.bind(api.cuEventQuery, "cuEventQuery");
  library.bind(api.cuEventElapsedTime, "cuEventElapsedTime");
  library.bind(api.cuModuleLoadData, "cuModuleLoadData");
  library.bind(api.cuModuleUnload, "cuModuleUnload");
  library.bind(api.cuModuleGetFunction, "cuModuleGetFunction");
  library.bind(api.cuFuncGetAttribute, "cuFuncGetAttribute");
  library.bind(api.cuFuncSetAttribute, "cuFuncSetAttribute");
  library.bind_if_present(api.cuFuncGetParamInfo, "cuFuncGetParamInfo");
  library.bind(api.cuLaunchKernelEx, "cuLaunchKernelEx");
  library.bind(api.cuGraphCreate, "cuGraphCreate");
  library.bind(api.cuGraphDestroy, "cuGraphDestroy");
  library.bind(api.cuGraphInstantiateWithFlags, "cuGraphInstantiateWithFlags");
  library.bind(api.cuGraphExecDestroy, "cuGraphExecDestroy");
  library.bind(api.cuGraphExecKernelNodeSetParams, "cuGraphExecKernelNodeSetParams_v2");
  library.bind(api.cuGraphLaunch, "cuGraphLaunch");
  library.bind(api.cuStreamBeginCapture, "cuStreamBeginCapture_v2");
  library.bind(api.cuStreamEndCapture, "cuStreamEndCapture");
  library.bind_if_present(api.cuStreamGetCaptureInfo, "cuStreamGetCaptureInfo_v3");
}

void bind_memory(DriverApi& api, const SharedLibrary& library) {
  library.bind(api.cuMemGetInfo, "cuMemGetInfo_v2");
  library.bind(api.cuMemGetAllocationGranularity, "cuMemGetAllocationGranularity");
  library.bind(api.cuMemAddressReserve, "cuMemAddressReserve");
  library.bind(api.cuMemAddressFree, "cuMemAddressFree");
  library.bind(api.cuMemCreate, "cuMemCreate");
  library.bind(api.cuMemRelease, "cuMemRelease");
  library.bind(api.cuMemMap, "cuMemMap");
  library.bind(api.cuMemUnmap, "cuMemUnmap");
  library.bind(api.cuMemSetAccess, "cuMemSetAccess");
  library.bind(api.cuMemcpyAsync, "cuMemcpyAsync");
  library.bind(api.cuMemHostAlloc, "cuMemHostAlloc");
  library.bind(api.cuMemFreeHost, "cuMemFreeHost");
  library.bind(api.cuMemHostRegister, "cuMemHostRegister_v2");
  library.bind(api.cuMemHostUnregister, "cuMemHostUnregister");
  library.bind(api.cuMemHostGetDevicePointer, "cuMemHostGetDevicePointer_v2");
}

/// CUDA 13 has no code for cards before sm_75.
int newest_toolkit(const DriverApi& driver) {
  int count = 0;
  bool has_only_old_cards = driver.cuDeviceGetCount(&count) == CUresult::Success && count > 0;
  for (int index = 0, device = 0; has_only_old_cards && index < count; ++index)
    has_only_old_cards =
        driver.cuDeviceGet(&device, index) == CUresult::Success && device_generation(device) < 75;
  return has_only_old_cards ? 12 : driver.version / 1000;
}

}  // namespace

DriverApi::DriverApi() {
  const SharedLibrary library({"libcuda.so.1"});
  path = library.path("cuInit");
  CUresult (*driver_version)(int*) = nullptr;
  library.bind(driver_version, "cuDriverGetVersion");
  if (driver_version(&version) != CUresult::Success) {
    throw BackendError(fmt::format("{} is a stub for linking, not a driver", path));
  }
  if (version < oldest_driver) {
    throw BackendError(
        fmt::format("{} supports CUDA {}.{}, and ferrule needs 12.0 or later, from driver 525 on",
                    path, version / 1000, version % 1000 / 10));
  }
  bind_devices(*this, library);
  bind_work(*this, library);
  bind_memory(*this, library);

  CUresult (*initialize)(unsigned) = nullptr;
  library.bind(initialize, "cuInit");
  initialized = initialize(0);
  if (initialized == CUresult::Success) pthread_atfork(nullptr, nullptr, [] { forked = true; });
}

const DriverApi& api() { return Loaded<DriverApi>::get(); }

std::string describe(CUresult result) {
  const char* name = nullptr;
  const char* text = nullptr;
  if (api().cuGetErrorName(result, &name) != CUresult::Success ||
      api().cuGetErrorString(result, &text) != CUresult::Success) {
    return fmt::format("CUDA error {}", static_cast<int>(result));
  }
  return fmt::format("{} ({})", name, text);
}

void fail(CUresult result, std::string_view action) {
  throw_if_fatal(result);
  const std::string message = fmt::format("CUDA could not {}: {}", action, describe(result));
  if (result == CUresult::OutOfMemory) throw OutOfMemory(message);
  throw BackendError(message);
}

bool granted(CUresult result) {
  if (result == CUresult::Success) return true;
  throw_if_fatal(result);
  return false;
}

bool is_forked_child() noexcept { return forked.load(std::memory_order_relaxed); }

void require_usable() {
  if (is_forked_child()) throw BackendError(fmt::format("{}.", forked_child_reason));
  const CUresult fault = first_fault.load(std::memory_order_relaxed);
  if (fault == CUresult::Success) return;
  throw BackendError(
      fmt::format("The GPU is lost for this process: CUDA cannot recover from {}. The CPU still "
                  "works; restart the process to use the GPU again.",
                  describe(fault)));
}

int device_attribute(int device, CUdevice_attribute attribute) {
  int value = 0;
  return api().cuDeviceGetAttribute(&value, attribute, device) == CUresult::Success ? value : 0;
}

int device_generation(int device) {
  const int own = 10 * device_attribute(device, CUdevice_attribute::CapabilityMajor) +
                  device_attribute(device, CUdevice_attribute::CapabilityMinor);
  return std::min(own, posed_generation().value_or(own));
}

std::vector<std::string> toolkit_library_names(std::string_view name) {
  const DriverApi* driver = Loaded<DriverApi>::find();
  std::vector<std::string> names;
  for (const int major : {13, 12}) {
    if (driver != nullptr && major > newest_toolkit(*driver)) continue;
    names.push_back(fmt::format("lib{}.so.{}", name, major));
  }
  return names;
}

ContextScope::ContextScope(CUcontext context) {
  require_usable();
  CUcontext current = nullptr;
  check(api().cuCtxGetCurrent(&current), "find the current context");
  if (current == context) return;
  check(api().cuCtxPushCurrent(context), "make its context current");
  pushed_ = true;
}

ContextScope::~ContextScope() {
  CUcontext popped = nullptr;
  if (pushed_) Loaded<DriverApi>::find()->cuCtxPopCurrent(&popped);
}

}  // namespace ferrule::detail::cuda
