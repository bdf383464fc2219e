// What a Device handle does.
#include "ferrule/device.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "base/sizes.h"
#include "base/system.h"
#include "ferrule/error.h"
#include "runtime/compile/library.h"
#include "runtime/device_state.h"
#include "runtime/memory/file.h"
#include "runtime/memory/footprint.h"
#include "runtime/memory/mapping.h"

namespace ferrule {
namespace {

using detail::Allocation;
using detail::Allocator;
using detail::DeviceState;
using detail::Locking;

Allocator& host_allocator() { return Device::cpu().state().allocator; }

bool is_host(const DeviceState& device) { return device.id.type == DeviceType::Cpu; }

bool is_metal(const DeviceState& device) { return device.info.backend == Backend::Metal; }

Buffer foreign_buffer(DeviceState& device, detail::Address address, void* host,
                      std::size_t size_bytes, std::function<void()> on_release) {
  auto allocation = std::make_unique<Allocation>();
  allocation->device = device.share();
  allocation->address = address;
  allocation->host = host;
  allocation->size = size_bytes;
  allocation->on_release = std::move(on_release);
  return Buffer(allocation.release());
}

/// A buffer of a GPU over host memory, whose pages stay locked while it lives. None if the system
/// refuses.
Buffer lock_and_wrap(DeviceState& device, void* host, std::size_t size_bytes, detail::Access access,
                     std::function<void()> on_release) {
  if (size_bytes == 0) return foreign_buffer(device, 0, host, 0, std::move(on_release));
  const std::size_t lead = reinterpret_cast<detail::Address>(host) % detail::page_size();
  void* pages = static_cast<char*>(host) - lead;
  const std::size_t length = detail::round_up(lead + size_bytes, detail::page_size());
  const std::optional<detail::LockedPages> locked = device.driver->lock_host(pages, length, access);
  if (!locked) return {};
  Buffer buffer =
      foreign_buffer(device, locked->address + lead, host, size_bytes,
                     [driver = device.driver, pages, length, then = std::move(on_release)] {
                       driver->unlock_host(pages, length);
                       if (then) then();
                     });
  buffer.allocation()->native = locked->native;
  return buffer;
}

Buffer require_locked(const DeviceState& device, Buffer buffer, std::size_t size_bytes) {
  if (buffer) return buffer;
  throw OutOfMemory(fmt::format(
      "out of memory on {}: the system refused it the use of {} ({} bytes) of the host's {}.",
      to_string(device.id), detail::format_size(size_bytes), size_bytes,
      detail::format_size(detail::usable_memory())));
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

Buffer detail::share_with(const Device& device, const Buffer& host) {
  const Access access = host.allocation()->access;
  const NativeBuffer locked = host.allocation()->native;
  Buffer shared = locked.handle == nullptr || host.device() != cpu
                      ? lock_and_wrap(device.state(), host.contents(), host.size(), access, {})
                      : foreign_buffer(device.state(),
                                       reinterpret_cast<Address>(locked.handle) +
                                           (address_of(host, 0) - locked.start),
                                       host.contents(), host.size(), {});
  if (!shared) return {};
  shared.allocation()->access = access;
  shared.allocation()->viewed = host;
  return shared;
}

DeviceInfo detail::under_ceiling(DeviceInfo info, std::size_t ceiling) {
  info.recommended_working_set = std::min(info.recommended_working_set, ceiling);
  return info;
}

DeviceState::DeviceState(DeviceId device_id, std::shared_ptr<Driver> opened,
                         std::shared_ptr<Account> account, Lifetime how_long)
    : lifetime(how_long),
      id(device_id),
      driver(std::move(opened)),
      info(under_ceiling(driver->info(), account->ceiling)),
      queue(Queue::make(id, driver)),
      wiring(*driver),
      allocator(*this, std::move(account)) {}

DeviceState::~DeviceState() {
  if (wiring.limit != 0) host_allocator().set_wired_limit(wiring, 0);
}

DeviceId Device::id() const noexcept { return state_->id; }
const DeviceInfo& Device::info() const noexcept { return state_->info; }

std::size_t Device::free_memory() const {
  const std::size_t ceiling = state_->allocator.account()->ceiling;
  return std::min(state_->driver->free_memory(),
                  ceiling - std::min(ceiling, state_->allocator.usage().in_use));
}

MemoryStats Device::memory() const {
  MemoryStats stats = state_->allocator.stats();
  detail::report_footprint(stats);
  if (const detail::Residency* residency = state_->driver->residency()) {
    residency->report(stats);
  } else if (!is_host(*state_)) {
    host_allocator().read_wiring(state_->wiring, stats);
  }
  return stats;
}

void Device::reset_peak_memory() const { state_->allocator.reset_peak(); }
void Device::clear_cache() const {
  detail::clear_footprint();
  state_->allocator.clear_cache();
}

std::size_t Device::set_memory_limit(std::size_t limit, bool relaxed) const {
  return state_->allocator.set_memory_limit(limit, relaxed);
}

std::size_t Device::set_cache_limit(std::size_t limit) const {
  return state_->allocator.set_cache_limit(limit);
}

std::size_t Device::set_wired_limit(std::size_t limit) const {
  // No more than a ceiling can be wired, so a limit above that does no harm.
  if (const std::size_t most = state_->driver->info().recommended_working_set; limit > most) {
    throw InvalidArgument(fmt::format(
        "set_wired_limit: {} is above the recommended working set of {}, which is {} ({} bytes).",
        detail::format_size(limit), to_string(id()), detail::format_size(most), most));
  }
  if (detail::Residency* residency = state_->driver->residency())
    return residency->set_limit(limit);
  return host_allocator().set_wired_limit(state_->wiring, limit);
}

bool Device::can_wire() const {
  if (const detail::Residency* residency = state_->driver->residency())
    return residency->is_supported();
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
  const bool is_own = info().has_unified_memory;
  Buffer host = (is_own ? state_->allocator : host_allocator())
                    .allocate({.size_bytes = size_bytes,
                               .label = {"a shared buffer"},
                               .locking = is_own ? Locking::ByWiredLimit : Locking::ByOwner});
  std::memset(host.contents(), 0, size_bytes);
  return is_own ? host : require_locked(*state_, detail::share_with(*this, host), size_bytes);
}

Buffer Device::alloc_private(std::size_t size_bytes) const {
  return state_->allocator.allocate({.size_bytes = size_bytes,
                                     .label = {"a private buffer"},
                                     .visibility = detail::Visibility::Private});
}

Buffer Device::map_file(const std::filesystem::path& path) const {
  const std::shared_ptr<detail::File> file = detail::File::open(path);
  Buffer host = file->new_mapping()->part(
      0, file->size(), is_host(*state_) ? Locking::ByWiredLimit : Locking::ByOwner);
  if (is_host(*state_)) return host;
  return require_locked(*state_, detail::share_with(*this, host), host.size());
}

Buffer Device::wrap(void* address, std::size_t size_bytes, std::function<void()> on_release) const {
  if (address == nullptr && size_bytes != 0) {
    throw InvalidArgument(fmt::format("wrap: a null address cannot hold {} bytes.", size_bytes));
  }
  if (is_metal(*state_)) {
    return require_locked(*state_,
                          lock_and_wrap(*state_, address, size_bytes, detail::Access::ReadWrite,
                                        std::move(on_release)),
                          size_bytes);
  }
  return foreign_buffer(*state_, reinterpret_cast<detail::Address>(address),
                        is_host(*state_) ? address : nullptr, size_bytes, std::move(on_release));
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
      return state_->driver->compile_library_kernel(std::string(name), *source);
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
