#include "base/system.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <fstream>
#include <thread>

#include "base/environment.h"
#include "base/sizes.h"
#include "base/text.h"

namespace ferrule::detail {
namespace {

namespace fs = std::filesystem;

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
  tighten(limits.memory_bytes, read_limit(folder / "memory.max"));
  tighten(limits.memory_bytes, read_limit(folder / "memory.limit_in_bytes"));
  tighten(limits.processors,
          ratio(read_limit(folder / "cpu.max"), read_limit(folder / "cpu.max", 1)));
  tighten(limits.processors,
          ratio(read_limit(folder / "cpu.cfs_quota_us"), read_limit(folder / "cpu.cfs_period_us")));
}

int allowed_processors() {
  int count = static_cast<int>(std::thread::hardware_concurrency());
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) count = CPU_COUNT(&allowed);
#endif
  if (const std::optional<double> quota = container_limits().processors) {
    count = static_cast<int>(std::min<double>(count, std::ceil(*quota)));
  }
  return std::max(count, 1);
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

std::size_t physical_memory() {
  const long pages = sysconf(_SC_PHYS_PAGES);
  return pages > 0 ? static_cast<std::size_t>(pages) * page_size() : 0;
}

std::size_t usable_memory() {
  std::optional<std::size_t> limit = container_limits().memory_bytes;
  if (physical_memory() != 0) tighten(limit, std::optional(physical_memory()));
  return limit.value_or(PTRDIFF_MAX);
}

std::size_t available_memory() {
  const std::string field = find_field("/proc/meminfo", "MemAvailable").value_or("");
  const auto kibibytes = parse_integer<std::size_t>(field.substr(0, field.find(' ')));
  return kibibytes ? std::min(*kibibytes * kibibyte, usable_memory()) : usable_memory();
}

std::string processor_name() { return find_field("/proc/cpuinfo", "model name").value_or("CPU"); }

int thread_count() {
  static const int count = [] {
    const std::optional<int> chosen = environment_integer("FERRULE_THREADS", 1, 1024);
    return chosen ? *chosen : allowed_processors();
  }();
  return count;
}

}  // namespace ferrule::detail
