#include "runtime/cuda/device_facts.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/system.h"
#include "runtime/cuda/compiler.h"
#include "runtime/cuda_survey.h"
#include "runtime/process/shared_library.h"

namespace ferrule::detail::cuda {

namespace {

constexpr int oldest_generation = 70;

std::string device_name(int device) {
  std::array<char, 256> name{};
  api().cuDeviceGetName(name.data(), name.size() - 1, device);
  return name.data();
}

// As nvidia-smi prints it.
std::string uuid_text(const std::array<unsigned char, 16>& uuid) {
  std::string text = "GPU";
  for (std::size_t i = 0; i < uuid.size(); ++i) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) text += '-';
    text += fmt::format("{:02x}", uuid[i]);
  }
  return text;
}

// For one multiprocessor, accumulating in float32. 0 for generations that are not known.
int matrix_flops_per_clock(int device) {
  switch (device_generation(device)) {
    case 75:
    case 86:
    case 89:
    case 120: return device_name(device).find("GeForce") != std::string::npos ? 512 : 1024;
    case 70: return 1024;
    case 80: return 2048;
    case 90: return 4096;
    case 100: return 8192;
    default: return 0;
  }
}

}  // namespace

bool is_integrated(int device) { return device_attribute(device, integrated_attribute) != 0; }

DeviceInfo read_device_info(int device) {
  DeviceInfo info;
  info.backend = Backend::Cuda;
  info.name = device_name(device);
  info.generation = device_generation(device);
  info.architecture = fmt::format("sm_{}", *info.generation);
  check(api().cuMemGetInfo(&info.recommended_working_set, &info.memory_size), "measure its memory");
  // There the driver counts the page cache as taken, although the system gives it up on demand.
  if (is_integrated(device))
    info.recommended_working_set = std::min(info.memory_size, usable_memory());
  info.max_buffer_length = info.memory_size;
  info.max_threads_per_threadgroup =
      device_attribute(device, CUdevice_attribute::MaxThreadsPerBlock);
  // Even on an integrated GPU, the host cannot address the pages that this driver hands out.
  info.has_unified_memory = false;
  info.compute_units = device_attribute(device, CUdevice_attribute::Multiprocessors);

  std::array<unsigned char, 16> uuid{};
  if (granted(api().cuDeviceGetUuid(&uuid, device))) info.uuid = uuid_text(uuid);
  std::memcpy(&info.registry_id, uuid.data(), sizeof(info.registry_id));
  std::array<char, 32> bus_id{};
  if (granted(api().cuDeviceGetPCIBusId(bus_id.data(), bus_id.size() - 1, device))) {
    info.pci_bus_id = bus_id.data();
  }
  return info;
}

Ceilings read_ceilings(int device) {
  const auto fact = [device](CUdevice_attribute attribute) -> double {
    return device_attribute(device, attribute);
  };
  const double transfers_per_second = 2e3 * fact(CUdevice_attribute::MemoryClockKilohertz);
  return {.bytes_per_second = transfers_per_second * fact(CUdevice_attribute::MemoryBusBits) / 8,
          .flops_per_second = 1e3 * fact(CUdevice_attribute::ClockKilohertz) *
                              fact(CUdevice_attribute::Multiprocessors) *
                              matrix_flops_per_clock(device)};
}

}  // namespace ferrule::detail::cuda

std::string ferrule::detail::cuda_unsupported_reason(int index) {
  using namespace cuda;
  int device = 0;
  if (const CUresult result = api().cuDeviceGet(&device, index); result != CUresult::Success) {
    return fmt::format("GPU {} cannot be opened: {}", index, describe(result));
  }
  const int generation = device_generation(device);
  if (generation < oldest_generation) {
    return fmt::format("{} is sm_{}, and ferrule needs sm_{} or later", device_name(device),
                       generation, oldest_generation);
  }
  const bool has_compiler = Loaded<CompilerApi>::find() != nullptr;
  if (generation < 75 && (!has_compiler || target_generation(generation) == 0)) {
    return fmt::format("{} is sm_{}, which needs NVRTC 12. Install the extra ferrule[cuda12]",
                       device_name(device), generation);
  }
  if (!has_compiler) {
    return fmt::format(
        "no NVRTC to compile kernels with: {}. Install the CUDA toolkit, or the extra ferrule[{}]",
        Loaded<CompilerApi>::failure(), api().version >= 13000 ? "cuda" : "cuda12");
  }
  return {};
}

bool ferrule::detail::cuda_is_integrated(int index) {
  int device = 0;
  return cuda::granted(cuda::api().cuDeviceGet(&device, index)) && cuda::is_integrated(device);
}
