// Bytes that can be fetched again at any time, so that no copy of them is precious.
#pragma once

#include <cstddef>
#include <memory>

#include "ferrule/buffer.h"
#include "ferrule/dtype.h"
#include "runtime/file.h"

namespace ferrule::detail {

class Source {
 public:
  virtual ~Source() = default;

  /// All the bytes, aligned for their dtype, in a buffer of the CPU: mapped where that can be.
  [[nodiscard]] virtual Buffer fetch() const = 0;
  /// Copies some of the bytes, without holding them.
  virtual void read(void* destination, std::size_t offset, std::size_t size_bytes) const = 0;
};

/// Little-endian elements of `dtype` in a part of a file.
std::shared_ptr<const Source> file_source(std::shared_ptr<const File> file, std::size_t offset,
                                          std::size_t size_bytes, Dtype dtype);

}  // namespace ferrule::detail
