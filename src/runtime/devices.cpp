// Which devices there are, the process's handles on them, and which is the default.
#include <fmt/format.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <mutex>
#include <vector>

#include "base/environment.h"
#include "base/launcher.h"
#include "base/system.h"
#include "base/text.h"
#include "ferrule/cuda.h"
#include "ferrule/device.h"
#include "ferrule/error.h"
#include "ferrule/metal.h"
#include "runtime/cuda_survey.h"
#include "runtime/device_scope.h"
#include "runtime/device_state.h"
#include "runtime/process/exit.h"
#include "runtime/process/fork.h"

namespace ferrule {
namespace {

constexpr int most_gpus = 64;

/// The CPU's, then the GPUs'. They are never destroyed, so that arrays may outlive main.
std::array<std::atomic<const Device*>, 1 + most_gpus> handles;
std::array<std::mutex, 1 + most_gpus> opening;

constexpr DeviceId unchosen{DeviceType::Cpu, -1};
std::atomic<DeviceId> chosen_default{unchosen};

/// Empty if the GPU can be used.
std::string why_unusable(int index) {
  return metal::is_available() ? "" : detail::cuda_unsupported_reason(index);
}

/// The processes that a launcher starts on a machine take its usable GPUs in turn.
std::int16_t own_gpu_index() {
  std::vector<std::int16_t> usable;
  for (int index = 0; index < device_count(DeviceType::Gpu); ++index) {
    if (why_unusable(index).empty()) usable.push_back(static_cast<std::int16_t>(index));
  }
  const std::optional<detail::Launcher> launcher = detail::find_launcher();
  return usable.empty() ? gpu.index : usable[(launcher ? launcher->local_rank : 0) % usable.size()];
}

/// For a user who chose no device, and might not notice that the work is slow.
void report_unused_gpus() {
  const int count = device_count(DeviceType::Gpu);
  if (count == 0 && detail::has_nvidia_gpu()) {
    fmt::print(stderr, "ferrule: the GPU is not used: {}. FERRULE_DEVICE=cpu hides this line.\n",
               cuda::unavailable_reason());
  }
  for (int index = 0; index < count; ++index) {
    if (const std::string reason = why_unusable(index); !reason.empty())
      fmt::print(stderr, "ferrule: gpu:{} is not used: {}.\n", index, reason);
  }
}

DeviceId own_gpu() { return {DeviceType::Gpu, own_gpu_index()}; }

DeviceId initial_device() {
  static const DeviceId initial = [] {
    const std::optional<std::string> text = detail::environment_text("FERRULE_DEVICE");
    if (!text) {
      report_unused_gpus();
      return is_available(gpu) ? own_gpu() : cpu;
    }
    try {
      return parse_device(*text);
    } catch (const InvalidArgument& error) {
      throw InvalidArgument(fmt::format("FERRULE_DEVICE: {}", error.what()));
    } catch (const BackendError& error) {
      throw BackendError(fmt::format("FERRULE_DEVICE: {}", error.what()));
    }
  }();
  return initial;
}

bool has_host_memory(DeviceId id) {
  return id == cpu || metal::is_available() || detail::cuda_is_integrated(id.index);
}

/// Where a GPU has the host's memory, the host's limit is the only one, and so is the default
/// device's too.
bool stands_for_gpu(DeviceId id) {
  return id == cpu && initial_device() != cpu && has_host_memory(initial_device());
}

std::size_t default_limit(DeviceId id, const DeviceInfo& own) {
  const DeviceInfo info = metal::is_available() && stands_for_gpu(id) ? *metal::device_info() : own;
  // Beyond Metal's working set, the system pages the GPU's buffers in and out at every step.
  const std::size_t whole =
      info.backend == Backend::Metal
          ? std::min(info.memory_size / 100 * 95, info.recommended_working_set)
          : info.recommended_working_set / 100 * 95;
  const std::optional<detail::Launcher> launcher = detail::find_launcher();
  return launcher && has_host_memory(id) ? whole / std::max(launcher->local_size, 1) : whole;
}

std::shared_ptr<detail::Driver> open_driver(DeviceId id) {
  if (id == cpu) return detail::open_cpu_driver();
  return metal::is_available() ? detail::open_metal_driver() : detail::open_cuda_driver(id.index);
}

Device open(DeviceId id, detail::Lifetime lifetime) {
  detail::debug_enabled();  // A value that cannot be read is reported here, where it can be.
  std::shared_ptr<detail::Driver> driver = open_driver(id);
  const bool joins_host = id != cpu && has_host_memory(id) && lifetime == detail::Lifetime::Process;
  std::shared_ptr<detail::Account> account =
      joins_host ? Device::cpu().state().allocator.account()
                 : std::make_shared<detail::Account>(
                       default_limit(id, driver->info()),
                       detail::memory_ceiling(id, driver->info().memory_size));
  return Device(
      std::make_shared<detail::DeviceState>(id, std::move(driver), std::move(account), lifetime));
}

std::string why_no_gpu() {
  return detail::has_metal_framework() ? metal::unavailable_reason() : cuda::unavailable_reason();
}

/// The default device if that is a GPU.
DeviceId best_gpu() {
  return initial_device().type == DeviceType::Gpu ? initial_device() : own_gpu();
}

}  // namespace

std::optional<std::size_t> detail::memory_ceiling(DeviceId id, std::size_t memory_bytes) {
  std::optional<std::size_t> ceiling = environment_size("FERRULE_MEMORY_LIMIT", memory_bytes);
  if (ceiling && !stands_for_gpu(id) && id != initial_device()) ceiling.reset();
  if (!has_host_memory(id)) return ceiling;
  const auto host = environment_size("FERRULE_HOST_MEMORY_LIMIT", memory_bytes);
  return host ? std::min(*host, ceiling.value_or(*host)) : ceiling;
}

void detail::require_available(DeviceId id) {
  if (is_available(id)) return;
  const int count = device_count(id.type);
  throw BackendError(fmt::format(
      "there is no device {}:{}: {}", id.type == DeviceType::Cpu ? "cpu" : "gpu", id.index,
      count == 0 ? why_no_gpu() : fmt::format("this machine has {}.", count)));
}

std::string to_string(DeviceId device) {
  return device.type == DeviceType::Cpu ? "cpu" : fmt::format("gpu:{}", device.index);
}

DeviceId parse_device(std::string_view text) {
  const std::string lowered = detail::lower_case(detail::trim(text));
  const std::size_t colon = lowered.find(':');
  const std::string kind = lowered.substr(0, colon);
  const std::optional<std::int16_t> index =
      colon != std::string::npos ? detail::parse_integer<std::int16_t>(lowered.substr(colon + 1))
      : kind == "cpu"            ? cpu.index
                                 : own_gpu_index();
  if (!index || (kind != "cpu" && kind != "gpu" && kind != "cuda" && kind != "metal")) {
    throw InvalidArgument(
        fmt::format("'{}' is not a device. Write cpu, gpu, cuda, cuda:1 or metal.", text));
  }
  if (kind == "metal" && !metal::is_available()) {
    throw BackendError(fmt::format("there is no Metal device: {}.", metal::unavailable_reason()));
  }
  if (kind == "cuda" && metal::is_available()) {
    throw BackendError("there is no CUDA device: this machine's GPU is Metal's.");
  }
  const DeviceId id{kind == "cpu" ? DeviceType::Cpu : DeviceType::Gpu, *index};
  detail::require_available(id);
  return id;
}

int device_count(DeviceType type) {
  if (type == DeviceType::Cpu) return 1;
  static const int gpus =
      metal::is_available() ? 1 : std::min(detail::cuda_device_count(), most_gpus);
  return gpus;
}

bool is_available(DeviceId device) {
  return device.index >= 0 && device.index < device_count(device.type);
}

namespace {
thread_local std::optional<DeviceId> scoped_device;
}

detail::DeviceScope::DeviceScope(StreamOrDevice where)
    : previous_(std::exchange(scoped_device, where.device())) {}
detail::DeviceScope::~DeviceScope() { scoped_device = previous_; }

DeviceId default_device() {
  if (scoped_device) return *scoped_device;
  const DeviceId chosen = chosen_default.load(std::memory_order_relaxed);
  return chosen != unchosen ? chosen : initial_device();
}

void set_default_device(DeviceId device) {
  detail::require_available(device);
  chosen_default = device;
}

const Device& Device::get(DeviceId id) {
  detail::require_available(id);
  const std::size_t slot = id == ferrule::cpu ? 0 : 1 + id.index;
  if (const Device* handle = handles[slot].load(std::memory_order_acquire)) return *handle;
  const std::lock_guard lock(opening[slot]);
  if (handles[slot] == nullptr) {
    handles[slot] = new Device(open(id, detail::Lifetime::Process));
    detail::finish_work_at_exit();
    detail::keep_usable_after_fork(handles[slot].load()->state());
  }
  return *handles[slot];
}

const Device& Device::cpu() { return get(ferrule::cpu); }

std::optional<Device> Device::shared() {
  if (!is_available(gpu)) return std::nullopt;
  return get(best_gpu());
}

std::optional<Device> Device::system_default() {
  if (!is_available(gpu)) return std::nullopt;
  return open(best_gpu(), detail::Lifetime::Counted);
}

std::vector<Device> Device::all() {
  std::vector<Device> devices{cpu()};
  for (int index = 0; index < device_count(DeviceType::Gpu); ++index) {
    if (why_unusable(index).empty())
      devices.push_back(get({DeviceType::Gpu, static_cast<std::int16_t>(index)}));
  }
  return devices;
}

}  // namespace ferrule
