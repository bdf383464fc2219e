#include "kernels/kernel_set.h"

#include <map>
#include <mutex>

namespace ferrule::detail {

const KernelSet& kernels_for(DeviceId device) {
  // Never destroyed, like the devices: queued work may outlive main.
  if (device.type == DeviceType::Cpu) {
    static const KernelSet* const host = make_cpu_kernels().release();
    return *host;
  }
  static std::mutex mutex;
  static auto* const gpus = new std::map<int, std::unique_ptr<KernelSet>>;
  const Device& handle = Device::get(device);
  const std::lock_guard lock(mutex);
  std::unique_ptr<KernelSet>& kernels = (*gpus)[device.index];
  if (!kernels) kernels = make_gpu_kernels(handle);
  return *kernels;
}

}  // namespace ferrule::detail
