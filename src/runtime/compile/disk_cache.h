// Compiled kernels kept in a folder, which any number of processes may share.
#pragma once

#include <atomic>
#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "base/sizes.h"

namespace ferrule::detail {

/// An entry is one file that holds its whole key and a checksum, and appears by atomic rename. No
/// failure of the folder or of an entry is an error: it only makes a miss. Safe from any thread.
class DiskCache {
 public:
  static constexpr std::size_t default_capacity_bytes = 512 * mebibyte;

  explicit DiskCache(std::filesystem::path folder,
                     std::size_t capacity_bytes = default_capacity_bytes);

  /// Changes nothing in the folder.
  [[nodiscard]] std::optional<std::string> peek(std::string_view key) const;
  /// As `peek`, and marks the entry as recently used.
  [[nodiscard]] std::optional<std::string> find(std::string_view key) const;
  /// Says whether the entry was written. The least recently used ones go to make room.
  bool store(std::string_view key, std::string_view value);

 private:
  [[nodiscard]] std::filesystem::path path_of(std::string_view key) const;
  void trim() const;

  std::filesystem::path folder_;
  std::size_t capacity_bytes_;
  /// Listing the folder is slow, so a process does it at its first store and then now and again.
  std::atomic<std::size_t> bytes_since_trim_;
};

/// FERRULE_CACHE_DIR, or else "ferrule" in the user's cache folder; none if there is no such thing.
std::optional<std::filesystem::path> kernel_cache_folder();

/// The folder that FERRULE_KERNEL_LIBRARY names. Throws LibraryError if that is not a folder.
std::optional<std::filesystem::path> kernel_library_folder();

}  // namespace ferrule::detail
