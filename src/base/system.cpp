#include "base/system.h"

#include <sched.h>
#include <unistd.h>

#ifdef __APPLE__
#include <mach/mach.h>
#include <sys/sysctl.h>
#endif

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <fstream>
#include <thread>

#include "base/environment.h"
#include "base/launcher.h"
#include "base/sizes.h"
#include "base/text.h"

namespace ferrule::detail {
namespace {

namespace fs = std::filesystem;

#ifdef __APPLE__
/// 0 if the system has no such key. Some have 32 bits, which fill the low half.
std::uint64_t system_number(const char* key) {
  std::uint64_t value = 0;
  std::size_t size_bytes = sizeof(value);
  return sysctlbyname(key, &value, &size_bytes, nullptr, 0) == 0 ? value : 0;
}
#else
/// The text after the colon of the first line that starts with `key`.
std::optional<std::string> find_field(const fs::path& path, std::string_view key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    const std::size_t colon = line.find(':');
    if (line.starts_with(key) && colon != std::string::npos) {
      return std::string(trim(std::string_view(line).substr(colon + 1)));
    }
  }
  return std::nullopt;
}

#endif

/// None for a missing file, and for "max" and -1, which mean no limit.
std::optional<std::size_t> read_limit(const fs::path& path, int word = 0) {
  std::ifstream file(path);
  std::string text;
  for (int i = 0; i <= word; ++i) {
    if (!(file >> text)) return std::nullopt;
  }
  return parse_integer<std::size_t>(text);
}

template <typename T>
void tighten(std::optional<T>& limit, std::optional<T> other) {
  if (other && (!limit || *other < *limit)) limit = other;
}

std::optional<double> ratio(std::optional<std::size_t> quota, std::optional<std::size_t> period) {
  if (!quota || !period || *period == 0) return std::nullopt;
  return static_cast<double>(*quota) / static_cast<double>(*period);
}

void read_group(const fs::path& folder, ContainerLimits& limits) {
  // Past memory.high the system kills nothing, but slows the process to a crawl.
  for (const char* file : {"memory.max", "memory.high", "memory.limit_in_bytes"})
    tighten(limits.memory_bytes, read_limit(folder / file));
  tighten(limits.processors,
          ratio(read_limit(folder / "cpu.max"), read_limit(folder / "cpu.max", 1)));
  tighten(limits.processors,
          ratio(read_limit(folder / "cpu.cfs_quota_us"), read_limit(folder / "cpu.cfs_period_us")));
}

int allowed_processors() {
  int count = static_cast<int>(std::thread::hardware_concurrency());
  // What the processes that a launcher started here have between them.
  int shared = std::max(count, static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN)));
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) count = CPU_COUNT(&allowed);
#elif defined(__APPLE__)
  // The performance cores: every parallel loop would wait for an efficiency core's share.
  if (const std::uint64_t fast = system_number("hw.perflevel0.logicalcpu"))
    count = shared = static_cast<int>(fast);
#endif
  if (const std::optional<double> quota = container_limits().processors) {
    shared = static_cast<int>(std::min<double>(shared, std::ceil(*quota)));
  }
  if (const std::optional<Launcher> launcher = find_launcher())
    shared /= std::max(launcher->local_size, 1);
  return std::max(std::min(count, shared), 1);
}

}  // namespace

ContainerLimits container_limits(const fs::path& root) {
  ContainerLimits limits;
  // Each line is "id:controllers:path". Version 2 has no controllers, and so no folder for them.
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::size_t first = line.find(':');
    const std::size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    // A container often has its own group mounted at the top, so missing folders are no error.
    fs::path folder = root / "sys/fs/cgroup" / line.substr(first + 1, second - first - 1);
    read_group(folder, limits);
    for (const fs::path& part : fs::path(line.substr(second + 1)).relative_path()) {
      folder /= part;
      read_group(folder, limits);
    }
  }
  return limits;
}

std::size_t page_size() {
  static const auto size_bytes = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  return size_bytes;
}

std::size_t usable_memory() {
  std::optional<std::size_t> limit = container_limits().memory_bytes;
  if (physical_memory() != 0) tighten(limit, std::optional(physical_memory()));
  return limit.value_or(PTRDIFF_MAX);
}

#ifdef __APPLE__

std::size_t physical_memory() { return system_number("hw.memsize"); }

std::size_t available_memory() {
  static const mach_port_t host = mach_host_self();
  vm_statistics64_data_t pages{};
  mach_msg_type_number_t count = HOST_VM_INFO64_COUNT;
  if (host_statistics64(host, HOST_VM_INFO64, reinterpret_cast<host_info64_t>(&pages), &count) !=
      KERN_SUCCESS)
    return usable_memory();
  return std::min((std::size_t{pages.free_count} + pages.inactive_count) * page_size(),
                  usable_memory());
}

std::string processor_name() {
  char name[128] = {};
  std::size_t size_bytes = sizeof(name) - 1;
  return sysctlbyname("machdep.cpu.brand_string", name, &size_bytes, nullptr, 0) == 0 ? name
                                                                                      : "CPU";
}

#else

std::size_t physical_memory() {
  const long pages = sysconf(_SC_PHYS_PAGES);
  return pages > 0 ? static_cast<std::size_t>(pages) * page_size() : 0;
}

std::size_t available_memory() {
  const std::string field = find_field("/proc/meminfo", "MemAvailable").value_or("");
  const auto kibibytes = parse_integer<std::size_t>(field.substr(0, field.find(' ')));
  return kibibytes ? std::min(*kibibytes * kibibyte, usable_memory()) : usable_memory();
}

std::string processor_name() { return find_field("/proc/cpuinfo", "model name").value_or("CPU"); }

#endif

std::size_t last_cache_bytes(const fs::path& root) {
  const fs::path folder = root / "sys/devices/system/cpu/cpu0/cache/index3";
  std::size_t kibibytes = 0;
  std::string mask;
  std::ifstream(folder / "size") >> kibibytes;
  std::ifstream(folder / "shared_cpu_map") >> mask;
  int sharers = 0;
  for (const char& digit : mask) {
    unsigned bits = 0;
    std::from_chars(&digit, &digit + 1, bits, 16);
    sharers += std::popcount(bits);
  }
  // A virtual machine is told of the whole cache, and not of the others that share it.
  constexpr std::size_t most_for_a_thread = 16 * mebibyte;
  return std::min(kibibytes * kibibyte * ceil_div(thread_count(), std::max(sharers, 1)),
                  most_for_a_thread * thread_count());
}

bool outgrows_caches([[maybe_unused]] std::size_t size_bytes) {
#if defined(__x86_64__) && defined(__linux__)
  static const std::size_t cache_bytes = last_cache_bytes();
  return cache_bytes != 0 && size_bytes > cache_bytes + cache_bytes / 8;
#else
  return false;
#endif
}

int thread_count() {
  static const int count = [] {
    const std::optional<int> chosen = environment_integer("FERRULE_THREADS", 1, 1024);
    return chosen ? *chosen : allowed_processors();
  }();
  return count;
}

}  // namespace ferrule::detail
