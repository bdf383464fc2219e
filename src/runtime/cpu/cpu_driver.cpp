// The host as a device.
#include <sys/mman.h>
#include <sys/utsname.h>

#include <algorithm>
#include <cstring>

#include "base/sizes.h"
#include "base/system.h"
#include "ferrule/error.h"
#include "runtime/compile/library.h"
#include "runtime/cpu/launches.h"
#include "runtime/driver.h"
#include "runtime/memory/allocation.h"
#include "runtime/profile/capture.h"

namespace ferrule::detail {
namespace {

void* pointer_to(Address address) { return reinterpret_cast<void*>(address); }

/// Addresses are reserved with no access, and committed by allowing it. The system then gives huge
/// pages only where all of one is committed, so resident memory never passes what is counted.
class HostPages final : public PageSource {
 public:
  [[nodiscard]] std::size_t granule() const override {
    return std::max(64 * kibibyte, page_size());
  }

  std::optional<Address> reserve(std::size_t size_bytes) override {
    void* mapping = mmap(nullptr, size_bytes + huge_page_bytes, PROT_NONE, anonymous, -1, 0);
    if (mapping == MAP_FAILED) return std::nullopt;
    const auto first = reinterpret_cast<Address>(mapping);
    const Address start = round_up(first, huge_page_bytes);
    if (start != first) munmap(mapping, start - first);
    munmap(pointer_to(start + size_bytes), first + huge_page_bytes - start);
    prefer_huge_pages(start, size_bytes);
    return start;
  }

  void release(Address start, std::size_t size_bytes) noexcept override {
    munmap(pointer_to(start), size_bytes);
  }

  bool commit(Address start, std::size_t size_bytes) override {
    return mprotect(pointer_to(start), size_bytes, PROT_READ | PROT_WRITE) == 0;
  }

  void decommit(Address start, std::size_t size_bytes) noexcept override {
    // Mapping afresh fails if the process has too many mappings; the pages must go all the same.
    if (mmap(pointer_to(start), size_bytes, PROT_NONE, anonymous | MAP_FIXED, -1, 0) ==
        MAP_FAILED) {
      madvise(pointer_to(start), size_bytes, MADV_DONTNEED);
    }
    prefer_huge_pages(start, size_bytes);
  }

 private:
  static constexpr int anonymous = MAP_PRIVATE | MAP_ANONYMOUS;

  static void prefer_huge_pages([[maybe_unused]] Address start, [[maybe_unused]] std::size_t size) {
#ifdef MADV_HUGEPAGE
    madvise(pointer_to(start), size, MADV_HUGEPAGE);
#endif
  }
};

/// The CPU finishes its work before `run` returns, so a fence is only a time.
class HostFence final : public Fence {
 public:
  [[nodiscard]] bool passed() const override { return true; }
  void wait() const override {}
  [[nodiscard]] double seconds_since(const Fence& earlier) const override {
    return seconds_ - static_cast<const HostFence&>(earlier).seconds_;
  }

 private:
  double seconds_ = host_seconds();
};

DeviceInfo describe_host() {
  utsname system{};
  uname(&system);
  DeviceInfo info;
  info.name = processor_name();
  info.architecture = system.machine;
  info.memory_size = info.recommended_working_set = usable_memory();
  info.max_buffer_length = std::max(info.memory_size, physical_memory());
  info.max_threads_per_threadgroup = KernelTraits{}.max_threads_per_threadgroup;
  info.has_unified_memory = true;
  info.compute_units = thread_count();
  return info;
}

class CpuDriver final : public Driver {
 public:
  [[nodiscard]] const DeviceInfo& info() const override { return info_; }
  [[nodiscard]] Ceilings ceilings() const override {
    static const Ceilings measured = measure_cpu_ceilings();
    return measured;
  }
  [[nodiscard]] std::size_t free_memory() const override { return available_memory(); }
  PageSource& pages() override { return pages_; }

  std::optional<LockedPages> lock_host(void* start, std::size_t size_bytes,
                                       Access /*access*/) override {
    if (mlock(start, size_bytes) != 0) return std::nullopt;
    return LockedPages{reinterpret_cast<Address>(start)};
  }
  void unlock_host(void* start, std::size_t size_bytes) noexcept override {
    munlock(start, size_bytes);
  }

  Pipeline compile(const std::string& name, const std::string& /*source*/) override {
    throw PipelineError("the kernel " + name +
                        " cannot be built from source on the CPU, which has no compiler at run "
                        "time. Only GPUs have.");
  }
  [[nodiscard]] const Pipeline& copy_pipeline() const override { return copy_; }

  void run(std::span<const Launch> launches) override { run_on_host(launches); }
  [[nodiscard]] bool takes_long(std::span<const Launch> launches) const override {
    return takes_long_on_host(launches);
  }
  std::shared_ptr<Fence> fence(Timing /*timing*/) override { return std::make_shared<HostFence>(); }

  void read(void* destination, Address source, std::size_t size_bytes) override {
    std::memcpy(destination, pointer_to(source), size_bytes);
  }

  [[nodiscard]] void* native_handle() const noexcept override { return nullptr; }
  [[nodiscard]] void* native_queue() const noexcept override { return nullptr; }

 private:
  DeviceInfo info_ = describe_host();
  HostPages pages_;
  Pipeline copy_ = function_pipeline("copy", {cpu}, [](const Launch& launch, void* /*queue*/) {
    std::memcpy(launch.pointer<void>(0), launch.pointer<void>(1), launch.value<std::size_t>(2));
  });
};

}  // namespace

std::shared_ptr<Driver> open_cpu_driver() { return std::make_shared<CpuDriver>(); }

}  // namespace ferrule::detail
