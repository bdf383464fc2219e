// The part of CUDA's driver API that ferrule uses, declared here so that the build needs no CUDA.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace ferrule::detail::cuda {

enum class Result : int {
  Success = 0,
  InvalidValue = 1,
  OutOfMemory = 2,
  StubLibrary = 34,
  NoDevice = 100,
  NotFound = 500,
  NotReady = 600,
};

enum class DeviceAttribute : int {
  MaxThreadsPerBlock = 1,
  ClockKilohertz = 13,
  Multiprocessors = 16,
  MemoryClockKilohertz = 36,
  MemoryBusBits = 37,
  CapabilityMajor = 75,
  CapabilityMinor = 76,
  VirtualMemory = 102,
};

using Context = struct OpaqueContext*;
using Stream = struct OpaqueStream*;
using Event = struct OpaqueEvent*;
using Module = struct OpaqueModule*;
using Function = struct OpaqueFunction*;
using Graph = struct OpaqueGraph*;
using GraphNode = struct OpaqueGraphNode*;
using GraphExec = struct OpaqueGraphExec*;
using DevicePointer = std::uint64_t;
using MemoryHandle = std::uint64_t;

inline constexpr unsigned stream_non_blocking = 1;
inline constexpr unsigned event_disable_timing = 2;
inline constexpr unsigned host_portable = 1;
inline constexpr unsigned host_device_map = 2;
inline constexpr unsigned host_read_only = 8;
inline constexpr int capture_relaxed = 2;
inline constexpr int granularity_minimum = 0;
inline constexpr int function_max_threads = 0;
inline constexpr int function_max_dynamic_shared_bytes = 8;

struct MemoryLocation {
  int type = 1;  // A device.
  int ordinal = 0;
};

struct AllocationProperties {
  int type = 1;  // Pinned.
  int handle_types = 0;
  MemoryLocation location;
  void* windows_metadata = nullptr;
  std::array<unsigned char, 8> flags{};
};

struct AccessDescription {
  MemoryLocation location;
  int flags = 3;  // Read and write.
};

struct LaunchAttribute {
  static constexpr int programmatic_stream_serialization = 6;

  int id = 0;
  alignas(8) std::array<int, 16> value{};
};

struct LaunchConfiguration {
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes;
  Stream stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct KernelNode {
  Function function;
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes;
  void** parameters;
  std::array<void*, 3> unused = {};
};

/// Zeros are an ordinary edge.
struct GraphEdge {
  static constexpr unsigned char programmatic = 1;

  unsigned char from_port = 0;
  unsigned char to_port = 0;
  unsigned char type = 0;
  std::array<unsigned char, 5> reserved = {};
};

/// Get it from `Loaded<DriverApi>`. Opening it initialises the driver, and makes no context.
struct DriverApi {
  DriverApi();

  int version = 0;  ///< 13000 for 13.0.
  std::string path;
  Result initialized = Result::Success;  ///< What cuInit said.

  Result (*error_name)(Result, const char**);
  Result (*error_string)(Result, const char**);

  Result (*device_count)(int*);
  Result (*device_get)(int*, int);
  Result (*device_name)(char*, int, int);
  Result (*device_attribute)(int*, DeviceAttribute, int);
  Result (*device_uuid)(std::array<unsigned char, 16>*, int);
  Result (*device_bus_id)(char*, int, int);

  Result (*context_retain)(Context*, int);
  Result (*context_current)(Context*);
  Result (*context_push)(Context);
  Result (*context_pop)(Context*);
  Result (*context_synchronize)();

  Result (*stream_create)(Stream*, unsigned);
  Result (*stream_destroy)(Stream);
  Result (*stream_wait_event)(Stream, Event, unsigned);
  Result (*stream_query)(Stream);
  Result (*stream_synchronize)(Stream);

  Result (*event_create)(Event*, unsigned);
  Result (*event_destroy)(Event);
  Result (*event_record)(Event, Stream);
  Result (*event_query)(Event);
  Result (*event_milliseconds)(float*, Event, Event);

  Result (*memory_info)(std::size_t*, std::size_t*);
  Result (*memory_granularity)(std::size_t*, const AllocationProperties*, int);
  Result (*address_reserve)(DevicePointer*, std::size_t, std::size_t, DevicePointer, std::uint64_t);
  Result (*address_free)(DevicePointer, std::size_t);
  Result (*memory_create)(MemoryHandle*, std::size_t, const AllocationProperties*, std::uint64_t);
  Result (*memory_release)(MemoryHandle);
  Result (*memory_map)(DevicePointer, std::size_t, std::size_t, MemoryHandle, std::uint64_t);
  Result (*memory_unmap)(DevicePointer, std::size_t);
  Result (*memory_set_access)(DevicePointer, std::size_t, const AccessDescription*, std::size_t);
  Result (*copy_async)(DevicePointer, DevicePointer, std::size_t, Stream);

  Result (*host_allocate)(void**, std::size_t, unsigned);
  Result (*host_free)(void*);
  Result (*host_register)(void*, std::size_t, unsigned);
  Result (*host_unregister)(void*);
  Result (*host_device_pointer)(DevicePointer*, void*, unsigned);

  Result (*module_load)(Module*, const void*);
  Result (*module_unload)(Module);
  Result (*module_function)(Function*, Module, const char*);
  Result (*function_attribute)(int*, int, Function);
  Result (*set_function_attribute)(Function, int, int);
  /// Null before CUDA 12.4.
  Result (*function_parameter)(Function, std::size_t, std::size_t*, std::size_t*);
  Result (*launch)(const LaunchConfiguration*, Function, void**, void**);

  Result (*graph_create)(Graph*, unsigned);
  Result (*graph_destroy)(Graph);
  Result (*graph_add_kernel)(GraphNode*, Graph, const GraphNode*, std::size_t, const KernelNode*);
  /// Null before CUDA 12.3.
  Result (*graph_add_edges)(Graph, const GraphNode*, const GraphNode*, const GraphEdge*,
                            std::size_t);
  Result (*graph_instantiate)(GraphExec*, Graph, unsigned long long);
  Result (*graph_exec_destroy)(GraphExec);
  Result (*graph_exec_kernel_node_set_params)(GraphExec, GraphNode, const KernelNode*);
  Result (*graph_launch)(GraphExec, Stream);
  Result (*begin_capture)(Stream, int mode);
  Result (*end_capture)(Stream, Graph*);
};

/// Throws BackendError if there is no driver.
const DriverApi& api();

/// "CUDA_ERROR_NO_DEVICE (no CUDA-capable device is detected)".
std::string describe(Result result);

/// Throws OutOfMemory or BackendError, saying that `action` failed. A fault that CUDA does not
/// recover from is remembered: see `require_usable`.
[[noreturn]] void fail(Result result, std::string_view action);
inline void check(Result result, std::string_view action) {
  if (result != Result::Success) fail(result, action);
}
/// For calls that may be refused: false if this one was. Throws only if the GPU is lost.
bool granted(Result result);

/// Whether this process was forked from one that had started the driver, which it cannot use.
bool is_forked_child() noexcept;
inline constexpr std::string_view forked_child_reason =
    "CUDA cannot be used in a process that was forked after its parent had started CUDA. Use the "
    "CPU here, or start the process with the 'spawn' method";
/// Throws BackendError after a fatal fault, and in a forked child.
void require_usable();

int device_attribute(int device, DeviceAttribute attribute);
/// 90 for sm_90.
int device_generation(int device);

/// "libNAME.so.13" and "libNAME.so.12", without what is too new for the driver.
std::vector<std::string> toolkit_library_names(std::string_view name);

/// Makes a context current for its lifetime. Throws as `require_usable` does.
class ContextScope {
 public:
  explicit ContextScope(Context context);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  bool pushed_ = false;
};

/// For destructors: calls `release` with the context current, unless the GPU is beyond use.
template <typename Release>
void release_in(Context context, Release&& release) noexcept {
  try {
    const ContextScope scope(context);
    release();
  } catch (...) {  // What a lost context held goes with the process.
  }
}

}  // namespace ferrule::detail::cuda
