// Laying a stage's temporaries out in one buffer.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "base/sizes.h"
#include "ferrule/small_vector.h"

namespace ferrule::detail {

/// First fit. Temporaries are added in the order of their first steps.
class Arena {
 public:
  /// Returns an offset that no other temporary has from step `first` through step `last`.
  std::size_t add(std::size_t size_bytes, std::int32_t first, std::int32_t last) {
    const auto has_ended = [&](const Span& span) { return span.last < first; };
    alive_.resize(std::remove_if(alive_.begin(), alive_.end(), has_ended) - alive_.begin());
    const std::size_t size = round_up(size_bytes, alignment);
    std::size_t offset = 0;
    Span* next = alive_.begin();
    for (; next != alive_.end() && next->start < offset + size; ++next) offset = next->end;
    alive_.insert(next, {offset, offset + size, last});
    size_bytes_ = std::max(size_bytes_, offset + size);
    return offset;
  }

  [[nodiscard]] std::size_t size_bytes() const { return size_bytes_; }

 private:
  static constexpr std::size_t alignment = 256;

  struct Span {
    std::size_t start;
    std::size_t end;
    std::int32_t last;
  };

  SmallVector<Span, 16> alive_;  ///< By offset.
  std::size_t size_bytes_ = 0;
};

}  // namespace ferrule::detail
