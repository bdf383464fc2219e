#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "controls.h"
#include "device.h"
#include "foundation.h"

namespace stand_in {
namespace {

constexpr UInteger storage_bits = 0xf0;
constexpr UInteger storage_private = 0x20;
constexpr UInteger untracked = 0x100;
/// Empty addresses around a buffer, so that an overrun lands in nothing that a kernel may touch,
/// such as its own code.
constexpr std::size_t moat_bytes = std::size_t{1} << 20;

struct ResidencyDescriptor : Body {
  static constexpr auto class_name = "MTLResidencySetDescriptor";
};

const char* tally_of(Buffer::Storage storage) {
  return storage == Buffer::Storage::Borrowed ? "viewed bytes" : "allocated bytes";
}

UInteger allocated_size() {
  return stand_in_count("viewed bytes") + stand_in_count("allocated bytes");
}

/// Pages of NaN, which cost nothing until they are touched: private views of one file.
void* map_poison(std::size_t length) {
  static constexpr std::size_t file_bytes = std::size_t{16} << 20;
  static const int file = [] {
    const int made = memfd_create("poison", MFD_CLOEXEC);
    const std::vector<char> ones(file_bytes, '\xff');
    require(write(made, ones.data(), file_bytes) == file_bytes, "the poison was not written");
    return made;
  }();
  void* whole =
      mmap(nullptr, length + 2 * moat_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (whole == MAP_FAILED) return nullptr;
  char* start = static_cast<char*>(whole) + moat_bytes;
  for (std::size_t done = 0; done < length; done += file_bytes) {
    if (mmap(start + done, std::min(length - done, file_bytes), PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, file, 0) == MAP_FAILED) {
      munmap(whole, length + 2 * moat_bytes);
      return nullptr;
    }
  }
  return start;
}

void check_request(UInteger length, UInteger options) {
  require(length != 0, "a buffer of no bytes was asked for");
  require(length <= pose().max_buffer_length, "a buffer above maxBufferLength was asked for");
  require((options & ~storage_private) == untracked,
          "the stand-in has only untracked buffers, shared or private");
}

Id new_buffer(UInteger length, UInteger options) {
  check_request(length, options);
  if (should_fail("buffer") || allocated_size() + length > 2 * pose().working_set) return nullptr;
  void* start = map_poison(length);
  if (start == nullptr) return nullptr;
  const bool is_private = (options & storage_bits) == storage_private;
  return make<Buffer>(start, length,
                      is_private ? Buffer::Storage::Private : Buffer::Storage::Shared);
}

Id new_buffer_over(void* start, UInteger length, UInteger options, const void* deallocator) {
  check_request(length, options);
  require((reinterpret_cast<UInteger>(start) | length) % getpagesize() == 0,
          "a buffer with no copy must be whole pages");
  require((options & storage_bits) == 0, "a buffer with no copy must be shared");
  require(deallocator == nullptr, "the stand-in runs no deallocator");
  return should_fail("buffer") ? nullptr : make<Buffer>(start, length, Buffer::Storage::Borrowed);
}

Id new_residency_set(Id descriptor, Id* error) {
  as<ResidencyDescriptor>(descriptor);
  require(pose().has_metal3, "residency sets need the Metal3 family");
  return should_fail("residency set") ? fail(error, 1, "no more sets") : make<ResidencySet>();
}

}  // namespace

Buffer::Buffer(void* start, std::size_t size_bytes, Storage kind)
    : bytes(static_cast<std::byte*>(start)), length(size_bytes), storage(kind) {
  count(tally_of(storage), length);
}

Buffer::~Buffer() {
  require(sets == 0, "a buffer was released while a residency set had it, which leaks it");
  count(tally_of(storage), -length);
  if (storage == Storage::Borrowed) {
    require(msync(bytes, length, MS_ASYNC) == 0,
            "memory was unmapped before the buffer over it was released");
  } else {
    munmap(bytes - moat_bytes, length + 2 * moat_bytes);
  }
}

ResidencySet::~ResidencySet() {
  require(!is_requested, "a residency set was released before its residency was ended");
  wanted.clear();
  commit();
}

void ResidencySet::add(Id buffer) { wanted.insert(&as<Buffer>(buffer)); }

void ResidencySet::remove(Id buffer) {
  require(wanted.erase(&as<Buffer>(buffer)) == 1, "a buffer was removed from a set that lacks it");
}

void ResidencySet::commit() {
  const auto tally = [](const std::set<Buffer*>& buffers, int change) {
    for (Buffer* buffer : buffers) {
      buffer->sets += change;
      count("wired bytes", change * static_cast<long>(buffer->length));
    }
  };
  tally(wanted, 1);
  tally(std::exchange(committed, wanted), -1);
}

void define_memory() {
  Definition<Device>(Life::Lasting)
      .method("currentAllocatedSize", [](Device&) { return allocated_size(); })
      .method(
          "newBufferWithLength:options:",
          [](Device&, UInteger length, UInteger options) { return new_buffer(length, options); })
      .method("newBufferWithBytesNoCopy:length:options:deallocator:",
              [](Device&, void* start, UInteger length, UInteger options, const void* block) {
                return new_buffer_over(start, length, options, block);
              })
      .method(
          "newResidencySetWithDescriptor:error:",
          [](Device&, Id descriptor, Id* error) { return new_residency_set(descriptor, error); },
          15);
  Definition<Buffer>(Life::Lasting)
      .method("contents",
              [](Buffer& self) -> void* {
                require(self.storage != Buffer::Storage::Private,
                        "a private buffer has no contents");
                return self.bytes;
              })
      .method("length", [](Buffer& self) -> UInteger { return self.length; })
      .method("storageMode", [](Buffer& self) -> UInteger {
        return self.storage == Buffer::Storage::Private ? 2 : 0;
      });
  Definition<ResidencyDescriptor>(Life::Brief).with_new(15);
  Definition<ResidencySet>(Life::Lasting)
      .method<&ResidencySet::add>("addAllocation:")
      .method<&ResidencySet::remove>("removeAllocation:")
      .method<&ResidencySet::commit>("commit")
      .method("requestResidency", [](ResidencySet& self) { self.is_requested = true; })
      .method("endResidency", [](ResidencySet& self) { self.is_requested = false; });
}

}  // namespace stand_in
