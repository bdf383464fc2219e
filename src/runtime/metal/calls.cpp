// The functions of ferrule/metal.h, apart from `nax` and the capture.
#include <fmt/format.h>

#include "ferrule/metal.h"
#include "runtime/compile/library.h"
#include "runtime/device_state.h"
#include "runtime/metal/command_stream.h"
#include "runtime/metal/gpu.h"

namespace ferrule::metal {

using namespace detail::metal;

namespace {

MemoryStats stats() { return is_available() ? device()->memory() : MemoryStats{}; }

using EncodeEvent = void (CommandStream::*)(Id, std::uint64_t);

/// Returns the reference that the recorded work holds.
std::shared_ptr<const Object> record_event(CommandBuffer& commands, const char* name,
                                           EncodeEvent encode, void* event, std::uint64_t value) {
  if (!is_available()) {
    throw BackendError(
        fmt::format("{}: there is no Metal device: {}.", name, unavailable_reason()));
  }
  if (event == nullptr) throw InvalidArgument(fmt::format("{}: the event is nil.", name));
  auto held = std::make_shared<const Object>(Object::retain(static_cast<Id>(event)));
  const auto launch = [=](const detail::Launch& /*launch*/, void* stream) {
    (static_cast<CommandStream*>(stream)->*encode)(held->get(), value);
  };
  commands.dispatch(detail::function_pipeline(name, {.device = gpu}, launch), {}, {},
                    std::span<const Arg>());
  return held;
}

}  // namespace

bool is_available() { return the_gpu().device != nullptr; }
std::string unavailable_reason() { return the_gpu().unavailable_reason; }

std::optional<Device> device() {
  if (!is_available()) return std::nullopt;
  return Device::get(gpu);
}

std::optional<DeviceInfo> device_info() {
  if (!is_available()) return std::nullopt;
  const DeviceInfo& info = the_gpu().info;
  return detail::under_ceiling(info,
                               detail::memory_ceiling(cpu, info.memory_size).value_or(SIZE_MAX));
}

std::string library_source() {
  const std::string any_kernel = detail::gpu_library_kernels().front().name;
  return detail::gpu_library_source(Backend::Metal, any_kernel, {}).value().text;
}

void wait_for_event(CommandBuffer& commands, void* event, std::uint64_t value) {
  record_event(commands, "wait_for_event", &CommandStream::wait_for_event, event, value);
}

void signal_event(CommandBuffer& commands, void* event, std::uint64_t value) {
  const auto held =
      record_event(commands, "signal_event", &CommandStream::signal_event, event, value);
  // A command buffer that fails signals nothing, and the event's waiters would hang.
  commands.on_completion([=](const std::exception_ptr& error) {
    if (!error || is_forked_child()) return;
    const Pool pool;
    selectors::set_signaled_value(*held, value);
  });
}

std::size_t get_active_memory() { return stats().active_with_mapped; }
std::size_t get_peak_memory() { return stats().peak_with_mapped; }
std::size_t get_cache_memory() { return stats().cache; }

void reset_peak_memory() {
  if (is_available()) device()->reset_peak_memory();
}

void clear_cache() {
  if (is_available()) device()->clear_cache();
}

std::size_t set_memory_limit(std::size_t limit, bool relaxed) {
  return is_available() ? device()->set_memory_limit(limit, relaxed) : 0;
}

std::size_t set_cache_limit(std::size_t limit) {
  return is_available() ? device()->set_cache_limit(limit) : 0;
}

std::size_t set_wired_limit(std::size_t limit) {
  return is_available() ? device()->set_wired_limit(limit) : 0;
}

}  // namespace ferrule::metal
