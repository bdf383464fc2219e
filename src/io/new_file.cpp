#include "io/new_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <string>
#include <system_error>
#include <utility>

#include "base/sizes.h"
#include "ferrule/error.h"

namespace ferrule::detail {
namespace {

std::string path_of(int descriptor) { return "/proc/self/fd/" + std::to_string(descriptor); }

/// A file with no name yet, which is gone if the process is killed. -1 where there is no such
/// thing.
int open_unnamed([[maybe_unused]] const std::filesystem::path& beside) {
#ifdef O_TMPFILE
  const std::filesystem::path folder = beside.has_parent_path() ? beside.parent_path() : ".";
  const int descriptor = ::open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
  if (descriptor < 0 || ::access(path_of(descriptor).c_str(), F_OK) == 0) return descriptor;
  ::close(descriptor);
#endif
  return -1;
}

}  // namespace

template <typename Create>
void NewFile::take_temporary_name(const Create& create) {
  static std::atomic<unsigned> serial{0};
  for (;;) {
    std::filesystem::path name = path_.parent_path() / (".ferrule-" + std::to_string(::getpid()) +
                                                        "-" + std::to_string(serial++) + ".tmp");
    if (create(name.c_str()) >= 0) return temporary_.swap(name);
    if (errno != EEXIST) fail();
  }
}

// A link is replaced and not followed: in a Hugging Face cache it leads to a shared blob.
NewFile::NewFile(const std::filesystem::path& path) : path_(path), descriptor_(open_unnamed(path)) {
  if (descriptor_ < 0) {
    take_temporary_name([&](const char* name) {
      return descriptor_ = ::open(name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    });
  }
  // A private file stays private. Some file systems have no modes, so a failure is no error.
  struct stat old {};
  if (::stat(path.c_str(), &old) == 0) ::fchmod(descriptor_, old.st_mode & 0777);
}

NewFile::~NewFile() {
  if (descriptor_ >= 0) ::close(descriptor_);
  if (!temporary_.empty()) ::unlink(temporary_.c_str());
}

void NewFile::write(const void* data, std::size_t size_bytes) {
  const auto* next = static_cast<const char*>(data);
  while (size_bytes > 0) {
    // macOS refuses a write of 2 GiB or more.
    const ssize_t written = ::write(descriptor_, next, std::min(size_bytes, gibibyte));
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) fail();
    next += written;
    size_bytes -= static_cast<std::size_t>(written);
  }
}

void NewFile::commit() {
  // Without the sync, a crash after the rename could leave neither file whole.
  if (::fsync(descriptor_) != 0 && errno != EINVAL) fail();
  if (temporary_.empty()) {
    const std::string unnamed = path_of(descriptor_);
    take_temporary_name([&](const char* name) {
      return ::linkat(AT_FDCWD, unnamed.c_str(), AT_FDCWD, name, AT_SYMLINK_FOLLOW);
    });
  }
  if (::close(std::exchange(descriptor_, -1)) != 0) fail();
  if (std::rename(temporary_.c_str(), path_.c_str()) != 0) fail();
  temporary_.clear();
}

void NewFile::fail() const {
  const std::string cause = std::generic_category().message(errno);
  throw IoError("cannot save " + path_.string() + ": " + cause + ".");
}

}  // namespace ferrule::detail
