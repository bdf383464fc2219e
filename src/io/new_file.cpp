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

NewFile::NewFile(const std::filesystem::path& path) : path_(path) {
  // A link is replaced and not followed: in a Hugging Face cache it leads to a shared blob.
  static std::atomic<unsigned> serial{0};
  do {
    temporary_ = path.parent_path() / (".ferrule-" + std::to_string(::getpid()) + "-" +
                                       std::to_string(serial++) + ".tmp");
    descriptor_ = ::open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  } while (descriptor_ < 0 && errno == EEXIST);
  if (descriptor_ < 0) fail();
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
  if (::close(std::exchange(descriptor_, -1)) != 0) fail();
  if (std::rename(temporary_.c_str(), path_.c_str()) != 0) fail();
  temporary_.clear();
}

void NewFile::fail() const {
  const std::string cause = std::generic_category().message(errno);
  throw IoError("cannot save " + path_.string() + ": " + cause + ".");
}

}  // namespace ferrule::detail
