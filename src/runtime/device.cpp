// What a Device handle does.
#include "ferrule/device.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "base/sizes.h"
#include "base/system.h"
#include "ferrule/error.h"
#include "runtime/device_state.h"
#include "runtime/file.h"
#include "runtime/library.h"

namespace ferrule {
namespace {

using detail::Allocation;
using detail::Allocator;
using detail::DeviceState;
using detail::Locking;

Allocator& host_allocator() { return Device::cpu().state().allocator; }

bool is_host(const DeviceState& device) { return device.id.type == DeviceType::Cpu; }

/// A buffer of a discrete GPU over whole pages of the host, which stay locked while it lives.
Buffer share_with(const Device& device, const Buffer& host) {
  const std::shared_ptr<detail::Driver> driver = device.state().driver;
  const Allocation& pages = *host.allocation();
  detail::Address address = 0;
  if (pages.counted != 0) {
    const auto locked = driver->lock_host(pages.host, pages.counted, pages.access);
    if (!locked) {
      throw OutOfMemory(fmt::format(
          "out of memory on {}: the system refused to page-lock {} ({} bytes) of the host's {}.",
          to_string(device.id()), detail::format_size(host.size()), host.size(),
          detail::format_size(detail::usable_memory())));
    }
    address = *locked;
  }
  Buffer shared = device.wrap(reinterpret_cast<void*>(address), host.size(), [driver, host] {
    const std::size_t locked_bytes = host.allocation()->counted;
    if (locked_bytes != 0) driver->unlock_host(host.contents(), locked_bytes);
  });
  shared.allocation()->host = pages.host;
  shared.allocation()->access = pages.access;
  return shared;
}

Constants sorted_constants(std::string_view name, Constants constants) {
  const auto by_index = [](const Constant& a, const Constant& b) { return a.index < b.index; };
  std::sort(constants.begin(), constants.end(), by_index);
  for (std::size_t i = 1; i < constants.size(); ++i) {
    if (constants[i].index == constants[i - 1].index) {
      throw InvalidArgument(
          fmt::format("{}: constant {} is given twice.", name, constants[i].index));
    }
  }
  return constants;
}

}  // namespace

DeviceState::DeviceState(DeviceId device_id, std::shared_ptr<Driver> opened,
                         std::size_t memory_limit)
    : id(device_id),
      driver(std::move(opened)),
      info(driver->info()),
      queue(Queue::make(id, driver)),
      wiring(*driver),
      allocator(*this, memory_limit) {}

DeviceState::~DeviceState() {
  if (wiring.limit != 0) host_allocator().set_wired_limit(wiring, 0);
}

DeviceId Device::id() const noexcept { return state_->id; }
const DeviceInfo& Device::info() const noexcept { return state_->info; }
std::size_t Device::free_memory() const { return state_->driver->free_memory(); }

MemoryStats Device::memory() const {
  MemoryStats stats = state_->allocator.stats();
  if (!is_host(*state_)) host_allocator().read_wiring(state_->wiring, stats);
  return stats;
}

void Device::reset_peak_memory() const { state_->allocator.reset_peak(); }
void Device::clear_cache() const { state_->allocator.clear_cache(); }

std::size_t Device::set_memory_limit(std::size_t limit, bool relaxed) const {
  return state_->allocator.set_memory_limit(limit, relaxed);
}

std::size_t Device::set_cache_limit(std::size_t limit) const {
  return state_->allocator.set_cache_limit(limit);
}

std::size_t Device::set_wired_limit(std::size_t limit) const {
  if (limit > info().recommended_working_set) {
    throw InvalidArgument(fmt::format(
        "set_wired_limit: {} is above the recommended working set of {}, which is {} ({} bytes).",
        detail::format_size(limit), to_string(id()),
        detail::format_size(info().recommended_working_set), info().recommended_working_set));
  }
  return host_allocator().set_wired_limit(state_->wiring, limit);
}

bool Device::can_wire() const {
  // Whether a process may lock pages depends on its limits and rights, so try it.
  const std::size_t size = detail::page_size();
  const std::unique_ptr<void, void (*)(void*)> page(std::aligned_alloc(size, size), &std::free);
  if (!page || !state_->driver->lock_host(page.get(), size, detail::Access::ReadWrite))
    return false;
  state_->driver->unlock_host(page.get(), size);
  return true;
}

Buffer Device::alloc_shared(std::size_t size_bytes) const {
  if (size_bytes > info().max_buffer_length) return alloc_private(size_bytes);  // Which refuses it.
  const Buffer host = host_allocator().allocate(
      {.size_bytes = size_bytes,
       .label = {"a shared buffer"},
       .locking = is_host(*state_) ? Locking::ByWiredLimit : Locking::ByOwner});
  std::memset(host.contents(), 0, size_bytes);
  return is_host(*state_) ? host : share_with(*this, host);
}

Buffer Device::alloc_private(std::size_t size_bytes) const {
  return state_->allocator.allocate({.size_bytes = size_bytes, .label = {"a private buffer"}});
}

Buffer Device::map_file(const std::filesystem::path& path) const {
  const detail::File file(path);
  if (is_host(*state_)) return file.map(0, file.size());
  return share_with(*this, file.map(0, file.size(), Locking::ByOwner));
}

Buffer Device::wrap(void* address, std::size_t size_bytes, std::function<void()> on_release) const {
  if (address == nullptr && size_bytes != 0) {
    throw InvalidArgument(fmt::format("wrap: a null address cannot hold {} bytes.", size_bytes));
  }
  auto allocation = std::make_unique<Allocation>();
  allocation->device = state_;
  allocation->address = reinterpret_cast<detail::Address>(address);
  allocation->host = is_host(*state_) ? address : nullptr;
  allocation->size = size_bytes;
  allocation->on_release = std::move(on_release);
  return Buffer(allocation.release());
}

Pipeline Device::pipeline(std::string_view name, const Constants& constants) const {
  const Constants sorted = sorted_constants(name, constants);
  std::string key = "library";
  for (const Constant& constant : sorted) {
    std::visit([&](auto value) { key += fmt::format(" {}={}", constant.index, value); },
               constant.value);
  }
  return state_->pipelines.get(key.append(":").append(name), name, [&] {
    const Backend backend = info().backend;
    if (backend == Backend::Cpu) {
      if (auto found = detail::cpu_library_pipeline(name, sorted)) return *found;
    } else if (const auto source = detail::gpu_library_source(backend, name, sorted)) {
      return state_->driver->compile(std::string(name),
                                     detail::inline_gpu_headers(backend, *source));
    }
    throw MissingKernel(fmt::format("the kernel library has no kernel named '{}'.", name));
  });
}

Pipeline Device::pipeline_from_source(std::string_view name,
                                      const std::function<std::string()>& make_source) const {
  return state_->pipelines.get(std::string("source:").append(name), name, [&] {
    const Backend backend = info().backend;
    const std::string source =
        backend == Backend::Cpu ? "" : detail::inline_gpu_headers(backend, make_source());
    return state_->driver->compile(std::string(name), source);
  });
}

CommandBuffer Device::command_buffer() const { return CommandBuffer(state_->queue); }
std::size_t Device::in_flight() const { return state_->queue->in_flight(); }
void Device::wait_for_capacity(std::size_t count) const { state_->queue->wait_for_capacity(count); }
void Device::drain() const { state_->queue->wait_through(state_->queue->committed()); }
void* Device::native_handle() const noexcept { return state_->driver->native_handle(); }
void* Device::native_queue() const noexcept { return state_->driver->native_queue(); }

}  // namespace ferrule
