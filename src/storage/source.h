// Bytes that are outside memory, and can be fetched: those of a file, or of the spill file.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "ferrule/buffer.h"
#include "ferrule/dtype.h"

namespace ferrule::detail {

class File;

class Source {
 public:
  virtual ~Source() = default;

  [[nodiscard]] virtual std::size_t size_bytes() const = 0;
  /// Whether to map the bytes, rather than read them. See Note [Coldness] for what is streamed.
  [[nodiscard]] virtual bool maps(bool /*is_streamed*/) const { return false; }
  /// All the bytes, aligned for their dtype, in a buffer of the CPU.
  [[nodiscard]] virtual Buffer fetch(bool maps) const;
  /// Whether they will start at a multiple of `bytes`, which is at most 16.
  [[nodiscard]] virtual bool is_aligned(std::size_t /*bytes*/) const { return true; }
  /// Whether reading a part costs less than reading all.
  [[nodiscard]] virtual bool reads_parts() const { return true; }
  /// False once its file has changed or is gone.
  [[nodiscard]] virtual bool is_readable() const { return true; }
  /// What `fetch` will count as.
  [[nodiscard]] virtual std::size_t counted_bytes(bool maps) const;
  /// A hint that the bytes will soon be fetched.
  virtual void expect() const {}
  /// A source for some of the bytes, or null if that could do no better than `read`.
  [[nodiscard]] virtual std::shared_ptr<const Source> part(std::size_t /*offset*/,
                                                           std::size_t /*size_bytes*/) const {
    return nullptr;
  }
  /// Copies some of the bytes, without holding them.
  virtual void read(void* destination, std::size_t offset, std::size_t size_bytes) const = 0;
};

/// Little-endian elements of `dtype` in a part of a file. Unless `is_mapped`, they are mapped only
/// while they are streamed.
std::shared_ptr<const Source> file_source(std::shared_ptr<File> file, std::size_t offset,
                                          std::size_t size_bytes, Dtype dtype, bool is_mapped);

/// Writes the bytes to the spill file.
std::shared_ptr<const Source> spilled_source(const void* data, std::size_t size_bytes);

/// Bytes that lie together in another source.
struct Run {
  std::size_t start;  ///< In the whole.
  std::size_t size_bytes;
  std::shared_ptr<const Source> source;
  std::size_t offset;  ///< In that source.
};
/// The runs tile the whole, in any order.
std::shared_ptr<const Source> joined_source(std::vector<Run> runs);

}  // namespace ferrule::detail
