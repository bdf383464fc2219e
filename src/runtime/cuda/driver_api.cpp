#include "runtime/cuda/driver_api.h"

#include <fmt/format.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>

#include "ferrule/error.h"
#include "runtime/process/shared_library.h"

namespace ferrule::detail::cuda {

namespace {

constexpr int oldest_driver = 12000;

std::atomic<bool> forked{false};
std::atomic<Result> first_fault{Result::Success};

// The errors after which, as CUDA documents, all further work in the process fails: uncorrectable
// memory errors, a kernel's bad access, instruction, assertion or timeout, a destroyed context, an
// MPS client that was ended, and a failure of another device that the GPU waited for.
bool is_fatal(Result result) {
  constexpr std::array codes{214, 220, 226, 700, 702, 709, 710, 714,
                             715, 716, 717, 718, 719, 721, 810, 911};
  return std::find(codes.begin(), codes.end(), static_cast<int>(result)) != codes.end();
}

void throw_if_fatal(Result result) {
  Result none = Result::Success;
  if (is_fatal(result)) first_fault.compare_exchange_strong(none, result);
  require_usable();
}

void bind_devices(DriverApi& api, const SharedLibrary& library) {
  library.bind(api.error_name, "cuGetErrorName");
  library.bind(api.error_string, "cuGetErrorString");
  library.bind(api.device_count, "cuDeviceGetCount");
  library.bind(api.device_get, "cuDeviceGet");
  library.bind(api.device_name, "cuDeviceGetName");
  library.bind(api.device_attribute, "cuDeviceGetAttribute");
  library.bind(api.device_uuid, "cuDeviceGetUuid_v2");
  library.bind(api.device_bus_id, "cuDeviceGetPCIBusId");
  library.bind(api.context_retain, "cuDevicePrimaryCtxRetain");
  library.bind(api.context_current, "cuCtxGetCurrent");
  library.bind(api.context_push, "cuCtxPushCurrent_v2");
  library.bind(api.context_pop, "cuCtxPopCurrent_v2");
  library.bind(api.context_synchronize, "cuCtxSynchronize");
}

void bind_work(DriverApi& api, const SharedLibrary& library) {
  library.bind(api.stream_create, "cuStreamCreate");
  library.bind(api.stream_destroy, "cuStreamDestroy_v2");
  library.bind(api.stream_wait_event, "cuStreamWaitEvent");
  library.bind(api.stream_query, "cuStreamQuery");
  library.bind(api.stream_synchronize, "cuStreamSynchronize");
  library.bind(api.event_create, "cuEventCreate");
  library.bind(api.event_destroy, "cuEventDestroy_v2");
  library.bind(api.event_record, "cuEventRecord");
  library.bind(api.event_query, "cuEventQuery");
  library.bind(api.event_milliseconds, "cuEventElapsedTime");
  library.bind(api.module_load, "cuModuleLoadData");
  library.bind(api.module_unload, "cuModuleUnload");
  library.bind(api.module_function, "cuModuleGetFunction");
  library.bind(api.function_attribute, "cuFuncGetAttribute");
  library.bind(api.set_function_attribute, "cuFuncSetAttribute");
  library.bind_if_present(api.function_parameter, "cuFuncGetParamInfo");
  library.bind(api.launch, "cuLaunchKernelEx");
  library.bind(api.graph_create, "cuGraphCreate");
  library.bind(api.graph_destroy, "cuGraphDestroy");
  library.bind(api.graph_add_kernel, "cuGraphAddKernelNode_v2");
  library.bind_if_present(api.graph_add_edges, "cuGraphAddDependencies_v2");
  library.bind(api.graph_instantiate, "cuGraphInstantiateWithFlags");
  library.bind(api.graph_exec_destroy, "cuGraphExecDestroy");
  library.bind(api.graph_exec_kernel_node_set_params, "cuGraphExecKernelNodeSetParams_v2");
  library.bind(api.graph_launch, "cuGraphLaunch");
  library.bind(api.begin_capture, "cuStreamBeginCapture_v2");
  library.bind(api.end_capture, "cuStreamEndCapture");
}

void bind_memory(DriverApi& api, const SharedLibrary& library) {
  library.bind(api.memory_info, "cuMemGetInfo_v2");
  library.bind(api.memory_granularity, "cuMemGetAllocationGranularity");
  library.bind(api.address_reserve, "cuMemAddressReserve");
  library.bind(api.address_free, "cuMemAddressFree");
  library.bind(api.memory_create, "cuMemCreate");
  library.bind(api.memory_release, "cuMemRelease");
  library.bind(api.memory_map, "cuMemMap");
  library.bind(api.memory_unmap, "cuMemUnmap");
  library.bind(api.memory_set_access, "cuMemSetAccess");
  library.bind(api.copy_async, "cuMemcpyAsync");
  library.bind(api.host_allocate, "cuMemHostAlloc");
  library.bind(api.host_free, "cuMemFreeHost");
  library.bind(api.host_register, "cuMemHostRegister_v2");
  library.bind(api.host_unregister, "cuMemHostUnregister");
  library.bind(api.host_device_pointer, "cuMemHostGetDevicePointer_v2");
}

}  // namespace

DriverApi::DriverApi() {
  const SharedLibrary library({"libcuda.so.1"});
  path = library.path("cuInit");
  Result (*driver_version)(int*) = nullptr;
  library.bind(driver_version, "cuDriverGetVersion");
  if (driver_version(&version) != Result::Success) {
    throw BackendError(fmt::format("{} is a stub for linking, not a driver", path));
  }
  if (version < oldest_driver) {
    throw BackendError(fmt::format("{} supports CUDA {}.{}, and ferrule needs 12.0 or later", path,
                                   version / 1000, version % 1000 / 10));
  }
  bind_devices(*this, library);
  bind_work(*this, library);
  bind_memory(*this, library);

  Result (*initialize)(unsigned) = nullptr;
  library.bind(initialize, "cuInit");
  initialized = initialize(0);
  if (initialized == Result::Success) pthread_atfork(nullptr, nullptr, [] { forked = true; });
}

const DriverApi& api() { return Loaded<DriverApi>::get(); }

std::string describe(Result result) {
  const char* name = nullptr;
  const char* text = nullptr;
  if (api().error_name(result, &name) != Result::Success ||
      api().error_string(result, &text) != Result::Success) {
    return fmt::format("CUDA error {}", static_cast<int>(result));
  }
  return fmt::format("{} ({})", name, text);
}

void fail(Result result, std::string_view action) {
  throw_if_fatal(result);
  const std::string message = fmt::format("CUDA could not {}: {}", action, describe(result));
  if (result == Result::OutOfMemory) throw OutOfMemory(message);
  throw BackendError(message);
}

bool granted(Result result) {
  if (result == Result::Success) return true;
  throw_if_fatal(result);
  return false;
}

bool is_forked_child() noexcept { return forked.load(std::memory_order_relaxed); }

void require_usable() {
  if (is_forked_child()) throw BackendError(fmt::format("{}.", forked_child_reason));
  const Result fault = first_fault.load(std::memory_order_relaxed);
  if (fault == Result::Success) return;
  throw BackendError(
      fmt::format("The GPU is lost for this process: CUDA cannot recover from {}. The CPU still "
                  "works; restart the process to use the GPU again.",
                  describe(fault)));
}

int device_attribute(int device, DeviceAttribute attribute) {
  int value = 0;
  return api().device_attribute(&value, attribute, device) == Result::Success ? value : 0;
}

int device_generation(int device) {
  return 10 * device_attribute(device, DeviceAttribute::CapabilityMajor) +
         device_attribute(device, DeviceAttribute::CapabilityMinor);
}

std::vector<std::string> toolkit_library_names(std::string_view name) {
  const DriverApi* driver = Loaded<DriverApi>::find();
  std::vector<std::string> names;
  for (const int major : {13, 12}) {
    if (driver != nullptr && driver->version / 1000 < major) continue;
    names.push_back(fmt::format("lib{}.so.{}", name, major));
  }
  return names;
}

ContextScope::ContextScope(Context context) {
  require_usable();
  Context current = nullptr;
  check(api().context_current(&current), "find the current context");
  if (current == context) return;
  check(api().context_push(context), "make its context current");
  pushed_ = true;
}

ContextScope::~ContextScope() {
  Context popped = nullptr;
  if (pushed_) Loaded<DriverApi>::find()->context_pop(&popped);
}

}  // namespace ferrule::detail::cuda
