// Buffers and residency sets.
#pragma once

#include <cstddef>
#include <mutex>
#include <set>

#include "objects.h"

namespace stand_in {

struct Buffer : Body {
  static constexpr auto class_name = "MTLBuffer";
  enum class Storage { Shared, Private, Borrowed };

  Buffer(void* start, std::size_t size_bytes, Storage kind);
  ~Buffer() override;

  std::byte* const bytes;
  const std::size_t length;
  const Storage storage;
  std::atomic<int> sets = 0;  ///< The residency sets that have it, as they were last committed.
};

struct ResidencySet : Body {
  static constexpr auto class_name = "MTLResidencySet";
  ~ResidencySet() override;

  void add(Id buffer);
  void remove(Id buffer);
  void commit();

  std::set<Buffer*> wanted;
  std::set<Buffer*> committed;
  bool is_requested = false;
};

}  // namespace stand_in
