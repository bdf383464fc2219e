// What the operating system lets this process use, a container's limits included.
#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>

namespace ferrule::detail {

std::size_t page_size();
/// 0 where the system does not say.
std::size_t physical_memory();
/// The smaller of the machine's memory and the container's limit.
std::size_t usable_memory();
/// What could be had now without swapping.
std::size_t available_memory();
std::string processor_name();
/// Of all the third-level caches that the pool's threads have. 0 where the system does not say.
std::size_t last_cache_bytes(const std::filesystem::path& root = "/");
/// Whether so much memory is well beyond those. Never, on a processor that
/// needs no special stores to pass it by.
bool outgrows_caches(std::size_t size_bytes);

/// FERRULE_THREADS, or else the processors that the affinity mask and the container's quota allow.
int thread_count();

/// The tightest limits of the process's control group and its ancestors, in version 1 or 2.
struct ContainerLimits {
  std::optional<std::size_t> memory_bytes;
  std::optional<double> processors;
};
/// `root` is where /proc and /sys are looked for.
ContainerLimits container_limits(const std::filesystem::path& root = "/");

}  // namespace ferrule::detail
