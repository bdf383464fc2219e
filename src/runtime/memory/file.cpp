#include "runtime/memory/file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "base/sizes.h"
#include "base/system.h"
#include "ferrule/error.h"
#include "runtime/device_state.h"

namespace ferrule::detail {
namespace {

[[noreturn]] void fail(std::string_view verb, const std::filesystem::path& path,
                       std::string_view cause) {
  throw IoError(fmt::format("cannot {} {}: {}.", verb, path.string(), cause));
}

std::string system_message() { return std::generic_category().message(errno); }

constexpr std::string_view cut_short = "the file is shorter than it was, or than it should be";

}  // namespace

int read_fully(int descriptor, void* destination, std::size_t offset, std::size_t size_bytes) {
  for (std::size_t done = 0; done < size_bytes;) {
    // macOS refuses counts above 2 GiB.
    const ssize_t count =
        pread(descriptor, static_cast<char*>(destination) + done,
              std::min(size_bytes - done, gibibyte), static_cast<off_t>(offset + done));
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return count == 0 ? end_of_file : errno;
    done += static_cast<std::size_t>(count);
  }
  return 0;
}

void read_ahead(int descriptor, std::size_t offset, std::size_t size_bytes) {
#ifdef __APPLE__
  radvisory advice{static_cast<off_t>(offset), static_cast<int>(std::min(size_bytes, gibibyte))};
  fcntl(descriptor, F_RDADVISE, &advice);
#else
  posix_fadvise(descriptor, static_cast<off_t>(offset), static_cast<off_t>(size_bytes),
                POSIX_FADV_WILLNEED);
#endif
}

File::File(const std::filesystem::path& path) : path_(path) {
  // Without O_NONBLOCK, opening a pipe by mistake would hang.
  descriptor_ = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor_ < 0) fail("open", path, system_message());
  struct stat status {};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor_);
    fail("read", path, S_ISDIR(status.st_mode) ? "it is a folder" : "it is not a regular file");
  }
  size_bytes_ = static_cast<std::size_t>(status.st_size);
}

File::~File() { close(descriptor_); }

void File::read(void* destination, std::size_t offset, std::size_t size_bytes) const {
  const int cause = read_fully(descriptor_, destination, offset, size_bytes);
  if (cause == end_of_file) fail("read", path_, cut_short);
  if (cause != 0) fail("read", path_, std::generic_category().message(cause));
}

void File::require(std::size_t offset, std::size_t size_bytes) const {
  struct stat status {};
  if (fstat(descriptor_, &status) != 0) fail("read", path_, system_message());
  const auto length_now = static_cast<std::size_t>(status.st_size);
  if (offset > length_now || size_bytes > length_now - offset) fail("read", path_, cut_short);
}

Buffer File::map(std::size_t offset, std::size_t size_bytes, Locking locking) const {
  require(offset, size_bytes);
  const std::size_t lead = size_bytes == 0 ? 0 : offset % page_size();
  const std::size_t length = lead + size_bytes;
  const auto map_pages = [&]() -> void* {
    if (length == 0) return nullptr;
    void* pages = mmap(nullptr, length, PROT_READ, MAP_SHARED, descriptor_,
                       static_cast<off_t>(offset - lead));
    if (pages != MAP_FAILED) return pages;
    if (errno != ENOMEM) fail("map", path_, system_message());
    throw OutOfMemory(fmt::format("out of memory on cpu: the system refused to map {} bytes of {}.",
                                  size_bytes, path_.string()));
  };
  const std::string name = path_.filename().string();
  const std::string purpose = "a part of " + name;
  return Device::cpu().state().allocator.map(
      {.size_bytes = size_bytes, .label = {purpose}, .locking = locking}, lead, name, map_pages,
      [length](void* pages) {
        if (length != 0) munmap(pages, length);
      });
}

}  // namespace ferrule::detail
