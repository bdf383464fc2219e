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
#include <tuple>
#include <utility>

#include "base/sizes.h"
#include "ferrule/error.h"
#include "runtime/memory/file.h"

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

/// The end of a chain of links, which need not exist.
std::filesystem::path target_of(std::filesystem::path path) {
  constexpr int longest_chain = 40;
  std::error_code is_no_link;
  for (int i = 0; i < longest_chain; ++i) {
    const std::filesystem::path next = std::filesystem::read_symlink(path, is_no_link);
    if (is_no_link) break;
    path = path.parent_path() / next;
  }
  return path;
}

}  // namespace

template <typename Create>
void NewFile::take_temporary_name(const Create& create) {
  static std::atomic<unsigned> serial{0};
  for (;;) {
    std::filesystem::path name = target_.parent_path() / (".ferrule-" + std::to_string(::getpid()) +
                                                          "-" + std::to_string(serial++) + ".tmp");
    if (create(name.c_str()) >= 0) return temporary_.swap(name);
    if (errno != EEXIST) fail();
  }
}

NewFile::NewFile(const std::filesystem::path& path) : path_(path) {
  // This also meets a circle of links, and a link that the system does not let us follow.
  struct stat old {};
  const bool exists = ::stat(path.c_str(), &old) == 0;
  if (!exists && errno != ENOENT) fail();
  if (exists && !S_ISREG(old.st_mode)) {
    descriptor_ = ::open(path.c_str(), O_WRONLY | O_CLOEXEC);
    if (descriptor_ < 0) fail();
    return;
  }
  target_ = target_of(path);
  descriptor_ = open_unnamed(target_);
  if (descriptor_ < 0) {
    take_temporary_name([&](const char* name) {
      return descriptor_ = ::open(name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    });
  }
  if (!exists) return;
  // A private file stays private. Some file systems have no modes, and only root can give a file
  // away, so a failure is no error.
  if (::fchown(descriptor_, old.st_uid, old.st_gid) != 0)
    std::ignore = ::fchown(descriptor_, static_cast<uid_t>(-1), old.st_gid);
  ::fchmod(descriptor_, old.st_mode & 0777);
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
  if (target_.empty()) return;
  // Without the sync, a crash after the rename could leave neither file whole.
  if (::fsync(descriptor_) != 0 && errno != EINVAL) fail();
  if (temporary_.empty()) {
    const std::string unnamed = path_of(descriptor_);
    take_temporary_name([&](const char* name) {
      return ::linkat(AT_FDCWD, unnamed.c_str(), AT_FDCWD, name, AT_SYMLINK_FOLLOW);
    });
  }
  if (::close(std::exchange(descriptor_, -1)) != 0) fail();
  struct stat old {};
  const std::shared_ptr<void> held = ::stat(target_.c_str(), &old) == 0 ? File::hold(old) : nullptr;
  if (std::rename(temporary_.c_str(), target_.c_str()) != 0) fail();
  temporary_.clear();
}

void NewFile::fail() const {
  const std::string cause = std::generic_category().message(errno);
  throw IoError("cannot save " + path_.string() + ": " + cause + ".");
}

}  // namespace ferrule::detail
