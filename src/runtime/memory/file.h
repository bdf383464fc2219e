// A file that is open for reading. It stays the same file if its path is replaced or removed.
#pragma once

#include <cstddef>
#include <filesystem>

#include "ferrule/buffer.h"
#include "runtime/memory/allocation.h"

namespace ferrule::detail {

inline constexpr int end_of_file = -1;
/// Returns 0, an errno, or `end_of_file`.
int read_fully(int descriptor, void* destination, std::size_t offset, std::size_t size_bytes);
/// Has the system start reading a part into its own cache.
void read_ahead(int descriptor, std::size_t offset, std::size_t size_bytes);

/// Safe from any thread. Every failure of the file is an IoError that names it.
class File {
 public:
  explicit File(const std::filesystem::path& path);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  [[nodiscard]] const std::filesystem::path& path() const noexcept { return path_; }
  /// When it was opened.
  [[nodiscard]] std::size_t size() const noexcept { return size_bytes_; }

  void read(void* destination, std::size_t offset, std::size_t size_bytes) const;
  void expect(std::size_t offset, std::size_t size_bytes) const {
    read_ahead(descriptor_, offset, size_bytes);
  }
  /// Throws unless the file still has these bytes. Touching a mapped page past its end would kill
  /// the process.
  void require(std::size_t offset, std::size_t size_bytes) const;
  /// A read-only buffer of the CPU, counted as mapped. It may outlive this object.
  [[nodiscard]] Buffer map(std::size_t offset, std::size_t size_bytes,
                           Locking locking = Locking::ByWiredLimit) const;

 private:
  std::filesystem::path path_;
  int descriptor_ = -1;
  std::size_t size_bytes_ = 0;
};

}  // namespace ferrule::detail
