// Devices, streams, graphs and memory. All work has ended as soon as it starts.
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>

#include "card.h"
#include "runtime/cuda/device_facts.h"

using namespace mock;

namespace {

constexpr std::size_t granule = 2 << 20;
constexpr auto not_supported = CUresult{801};

std::mutex plain_mutex;
std::map<CUdeviceptr, std::size_t> plain_sizes;

void* pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

CUresult reserve(CUdeviceptr* start, std::size_t size) {
  void* pages = mmap(nullptr, size + granule, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) return CUresult::OutOfMemory;
  *start = (reinterpret_cast<CUdeviceptr>(pages) + granule - 1) / granule * granule;
  return success;
}

template <typename T>
CUresult give(T* place, T value) {
  *place = value;
  return success;
}

}  // namespace

MOCK_SUCCEEDS(cuInit)
MOCK_SUCCEEDS(cuDeviceGetUuid_v2)
MOCK_SUCCEEDS(cuDeviceGetPCIBusId)
MOCK_MAKES(cuDevicePrimaryCtxRetain)
MOCK_SUCCEEDS(cuCtxGetCurrent)
MOCK_SUCCEEDS(cuCtxPushCurrent_v2)
MOCK_SUCCEEDS(cuCtxPopCurrent_v2)
MOCK_SUCCEEDS(cuCtxSynchronize)

MOCK_MAKES(cuStreamCreate)
MOCK_SUCCEEDS(cuStreamDestroy_v2)
MOCK_SUCCEEDS(cuStreamWaitEvent)
MOCK_SUCCEEDS(cuStreamQuery)
MOCK_SUCCEEDS(cuStreamSynchronize)
MOCK_MAKES(cuEventCreate)
MOCK_SUCCEEDS(cuEventDestroy_v2)
MOCK_SUCCEEDS(cuEventRecord)
MOCK_SUCCEEDS(cuEventQuery)

MOCK_MAKES(cuGraphCreate)
MOCK_SUCCEEDS(cuGraphDestroy)
MOCK_MAKES(cuGraphInstantiateWithFlags)
MOCK_SUCCEEDS(cuGraphExecDestroy)
MOCK_SUCCEEDS(cuGraphExecKernelNodeSetParams_v2)
MOCK_SUCCEEDS(cuGraphLaunch)
MOCK_SUCCEEDS(cuStreamBeginCapture_v2)
MOCK_SUCCEEDS(cuStreamEndCapture)

MOCK_SUCCEEDS(cuMemCreate)
MOCK_SUCCEEDS(cuMemRelease)
MOCK_SUCCEEDS(cuMemMap)
MOCK_SUCCEEDS(cuMemSetAccess)
MOCK_SUCCEEDS(cuMemHostRegister_v2)
MOCK_SUCCEEDS(cuMemHostUnregister)

extern "C" {

CUresult cuDriverGetVersion(int* version) { return give(version, machine().driver_version); }
CUresult cuGetErrorName(int /*error*/, const char** name) { return give(name, "MOCK_ERROR"); }
CUresult cuGetErrorString(int /*error*/, const char** text) { return give(text, "refused"); }
CUresult cuEventElapsedTime(float* milliseconds) { return give(milliseconds, 0.001F); }

CUresult cuDeviceGetCount(int* count) {
  return give(count, machine().first_generation != 0 ? 2 : 1);
}
CUresult cuDeviceGet(int* device, int index) { return give(device, index); }
CUresult cuDeviceGetName(char* name, int size) {
  std::strncpy(name, "Mock GPU", size);
  return success;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, int device) {
  const Machine& all = machine();
  const int generation =
      device == 0 && all.first_generation != 0 ? all.first_generation : all.card.generation;
  using enum CUdevice_attribute;
  const std::map<CUdevice_attribute, int> facts{{MaxThreadsPerBlock, 1024},
                                                {ClockKilohertz, 1'500'000},
                                                {Multiprocessors, all.card.units},
                                                {integrated_attribute, all.is_integrated},
                                                {MemoryClockKilohertz, 7'000'000},
                                                {MemoryBusBits, 256},
                                                {CapabilityMajor, generation / 10},
                                                {CapabilityMinor, generation % 10},
                                                {VirtualMemory, all.has_virtual_memory}};
  if (facts.contains(attribute)) return give(value, facts.at(attribute));
  return refuse("attribute " + std::to_string(static_cast<int>(attribute)) + ", which it lacks");
}

CUresult cuStreamGetCaptureInfo_v3(CUstream /*stream*/, int* /*status*/, std::uint64_t* /*id*/,
                                   CUgraph* /*graph*/, const CUgraphNode** last,
                                   const CUgraphEdgeData** /*edges*/, std::size_t* count) {
  static CUgraphNode node = nullptr;
  make(&node);
  *last = &node;
  return give<std::size_t>(count, 1);
}

CUresult cuMemGetInfo_v2(std::size_t* free_bytes, std::size_t* total_bytes) {
  *free_bytes = machine().free_bytes;
  return give(total_bytes, machine().total_bytes);
}
CUresult cuMemGetAllocationGranularity(std::size_t* size) {
  return machine().has_virtual_memory ? give(size, granule) : not_supported;
}
CUresult cuMemAddressReserve(CUdeviceptr* start, std::size_t size) {
  return machine().has_virtual_memory ? reserve(start, size) : not_supported;
}
CUresult cuMemAddressFree(CUdeviceptr start, std::size_t size) {
  return munmap(pointer(start), size) == 0 ? success : refuse("to free those addresses");
}
CUresult cuMemUnmap(CUdeviceptr start, std::size_t size) {
  return madvise(pointer(start), size, MADV_DONTNEED) == 0 ? success : refuse("to unmap that");
}

CUresult cuMemAlloc_v2(CUdeviceptr* start, std::size_t size) {
  const CUresult result = reserve(start, size);
  const std::lock_guard lock(plain_mutex);
  if (result == success) plain_sizes[*start] = size;
  return result;
}
CUresult cuMemFree_v2(CUdeviceptr start) {
  const std::lock_guard lock(plain_mutex);
  const auto entry = plain_sizes.extract(start);
  return entry ? cuMemAddressFree(start, entry.mapped()) : refuse("to free what it did not give");
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t size) {
  std::memmove(pointer(to), pointer(from), size);
  return success;
}
CUresult cuMemHostAlloc(void** memory, std::size_t size) {
  return give(memory, std::calloc(1, size));
}
CUresult cuMemFreeHost(void* memory) {
  std::free(memory);
  return success;
}
CUresult cuMemHostGetDevicePointer_v2(void** address, void* host) { return give(address, host); }

}  // extern "C"
