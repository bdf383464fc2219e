// Writing a file so that readers see the old one or the whole new one, and never a part.
#pragma once

#include <cstddef>
#include <filesystem>

namespace ferrule::detail {

/// Writes beside the file that `path` leads to, and takes its place at `commit`. Without that,
/// nothing is left behind. A pipe or a device is written to as it is. Every failure is an IoError
/// that names the path.
class NewFile {
 public:
  explicit NewFile(const std::filesystem::path& path);
  NewFile(const NewFile&) = delete;
  NewFile& operator=(const NewFile&) = delete;
  ~NewFile();

  void write(const void* data, std::size_t size_bytes);
  void commit();

 private:
  /// `create` makes a file of the name that it is given, and returns as a system call does.
  template <typename Create>
  void take_temporary_name(const Create& create);
  /// With the cause in errno.
  [[noreturn]] void fail() const;

  std::filesystem::path path_;
  std::filesystem::path target_;     ///< Empty for a pipe or a device.
  std::filesystem::path temporary_;  ///< Empty while the file has no name.
  int descriptor_ = -1;
};

}  // namespace ferrule::detail
