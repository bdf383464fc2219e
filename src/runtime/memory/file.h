// A file that arrays are still to be read from.
//
// Note [The same file]
// A file is known by its inode, its size and its times, which are compared after every read. So a
// read gives the bytes that the file had when it was opened, or fails. A write within the tick of
// the file's last change may leave its times as they are: until that tick is over, a small file is
// also known by its digest, and opening a large one waits.
//
// Note [Few descriptors]
// Only the files that were used last have a descriptor, and the others are opened again by their
// paths. A file that is no longer at its path keeps its descriptor. Once such files have taken all
// descriptors, the smallest is copied to the spill file.
#pragma once

#include <sys/stat.h>

#include <cstddef>
#include <filesystem>
#include <memory>
#include <string>

#include "runtime/memory/spill.h"

namespace ferrule::detail {

class Mapping;

inline constexpr int end_of_file = -1;
/// In parallel. Returns 0, an errno, or `end_of_file`.
int read_fully(int descriptor, void* destination, std::size_t offset, std::size_t size_bytes);
/// Has the system start reading a part into its own cache.
void read_ahead(int descriptor, std::size_t offset, std::size_t size_bytes);

/// Safe from any thread. Every failure of the file is an IoError that names it.
class File : public std::enable_shared_from_this<File> {
 public:
  /// Gives the same object again while the file is unchanged.
  static std::shared_ptr<File> open(const std::filesystem::path& path);
  /// While the result lives, the file of that status may leave its path and stay readable.
  static std::shared_ptr<void> hold(const struct stat& status);

  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  [[nodiscard]] std::size_t size() const noexcept { return size_bytes_; }
  void read(void* destination, std::size_t offset, std::size_t size_bytes);
  void expect(std::size_t offset, std::size_t size_bytes);
  [[nodiscard]] bool is_readable();

  /// The one mapping that the file's tensors share. Null if there can be none.
  [[nodiscard]] std::shared_ptr<Mapping> shared_mapping();
  /// Throws OutOfMemory if the system refuses.
  [[nodiscard]] std::shared_ptr<Mapping> new_mapping();
  /// Throws if the mapped pages may have other bytes now, or none.
  void check_mapping();

 private:
  /// The descriptor is in use while there is a copy of this.
  using Descriptor = std::shared_ptr<const int>;

  explicit File(const std::filesystem::path& path);

  // These are called under the lock that all files share.
  static Descriptor open_descriptor(const std::filesystem::path& path);
  static void close_all_but(std::size_t count);
  void keep(Descriptor descriptor);
  /// Null if the file is closed, and no longer at its path.
  Descriptor find_descriptor();
  Descriptor descriptor();
  [[nodiscard]] bool is_at_path() const;
  bool is_unchanged(int descriptor);
  void require_unchanged(int descriptor);
  bool copy_to_spill_file();

  std::filesystem::path name_;  ///< As it was given.
  std::filesystem::path path_;  ///< Absolute, and with no links.
  Descriptor descriptor_;
  struct stat status_ {};
  std::size_t size_bytes_ = 0;
  std::string digest_;       ///< Empty once the times can be trusted.
  std::string_view change_;  ///< Empty until one is seen.
  std::weak_ptr<Mapping> mapping_;
  std::unique_ptr<const SpilledBytes> copy_;
};

}  // namespace ferrule::detail
