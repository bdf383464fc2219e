// How a storage's bytes get from one memory to another. The storage decides what moves and what is
// kept. A dry run gives its simulated storage a mover that only counts.
#pragma once

#include "runtime/memory/allocator.h"
#include "storage/storage.h"

namespace ferrule::detail {

class Mover {
 public:
  virtual ~Mover() = default;

  virtual Buffer allocate(const Device& device, const Request& request);
  /// As `Source::fetch`.
  virtual Buffer fetch(const Source& source, bool maps, const Label& label);
  /// As `share_with`. None for a buffer that shares its pages, if the GPU is discrete.
  virtual Buffer share(const Device& device, const Buffer& host);
  /// Into the host's memory, at once.
  virtual void read(const Storage::Copy& from, void* to, std::size_t size_bytes);
  /// By the queue of a GPU.
  virtual Submitted upload(const Device& device, const Storage::Copy& from, const Buffer& to);
  virtual void count_fetched(std::size_t size_bytes);
};

/// A buffer of the host to download a discrete GPU's copy to, page-locked for that GPU. None unless
/// the host has ample room.
Buffer locked_target(const Storage::Copy& from, std::size_t size_bytes);
/// Starts copying to the host.
Storage::Copy download(const Storage::Copy& from, std::size_t size_bytes);

}  // namespace ferrule::detail
