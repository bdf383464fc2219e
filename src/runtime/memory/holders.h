// Saying who holds memory: in a snapshot, and in an OutOfMemory error.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ferrule/memory.h"
#include "runtime/memory/allocation.h"

namespace ferrule::detail {

BufferInfo info_of(std::size_t bytes, const Label& label);
/// The `most` largest of a list of live buffers, but for those in `left_out`, which is sorted.
std::vector<BufferInfo> list_buffers(const Allocation* live, std::size_t most,
                                     std::span<const Allocation* const> left_out = {});
void sort_by_size(std::vector<BufferInfo>& buffers);
/// "float32 (2, 3)", or nothing if it holds no array.
std::string array_text(const BufferInfo& buffer);

struct Shortage {
  DeviceId device;
  std::size_t request_bytes = 0;
  Label label;
  std::size_t in_use_bytes = 0;
  std::size_t fragmented_bytes = 0;
  std::size_t limit_bytes = 0;
  bool is_ceiling = false;
  bool is_for_eval = false;          ///< Which then says itself whether spilling would help.
  const Allocation* live = nullptr;  ///< The list of live buffers.
  std::string_view cause;            ///< Empty if it is the limit.
};

/// One line: the request, the use, the limit, the largest holders, and what to do.
std::string describe(const Shortage& shortage);

}  // namespace ferrule::detail
