#include "runtime/memory/mapping.h"

#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <system_error>

#include "base/sizes.h"
#include "base/system.h"
#include "ferrule/error.h"
#include "runtime/device_state.h"

namespace ferrule::detail {
namespace {

std::atomic<std::size_t> mappings{0};

}  // namespace

Mapping::Mapping(int descriptor, std::size_t size_bytes, const std::filesystem::path& path)
    : size_bytes_(size_bytes), name_(path.filename().string()) {
  void* pages =
      size_bytes == 0 ? nullptr : mmap(nullptr, size_bytes, PROT_READ, MAP_SHARED, descriptor, 0);
  if (const int cause = errno; pages == MAP_FAILED) {
    if (cause != ENOMEM)
      throw IoError(
          fmt::format("cannot map {}: {}.", path.string(), std::generic_category().message(cause)));
    throw OutOfMemory(fmt::format("out of memory on cpu: the system refused to map {} bytes of {}.",
                                  size_bytes, path.string()));
  }
  pages_ = static_cast<char*>(pages);
  ++mappings;
}

Mapping::~Mapping() {
  guard_.reset();
  if (pages_ != nullptr) munmap(pages_, size_bytes_);
  --mappings;
}

std::size_t Mapping::count() { return mappings; }

std::size_t Mapping::counted_bytes(std::size_t offset, std::size_t size_bytes) {
  return round_up(offset % page_size() + size_bytes, page_size());
}

Buffer Mapping::part(std::size_t offset, std::size_t size_bytes, Locking locking) {
  // A fault maps the pages around it as well, so those are let go too. A neighbour that needs them
  // finds them in the system's cache.
  const std::size_t first = round_down(offset, huge_page_bytes);
  const std::size_t end = std::min(round_up(offset + size_bytes, huge_page_bytes), size_bytes_);
  const std::string purpose = "a part of " + name_;
  return Device::cpu().state().allocator.count_mapped(
      {.size_bytes = size_bytes, .label = {purpose}, .locking = locking}, pages_ + offset, name_,
      [self = shared_from_this(), first, end] {
        madvise(self->pages_ + first, end - first, MADV_DONTNEED);
      });
}

}  // namespace ferrule::detail
