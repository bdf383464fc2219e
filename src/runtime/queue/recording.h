// The contents of a command buffer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "ferrule/command_buffer.h"
#include "runtime/compile/kernel.h"

namespace ferrule::detail {

struct TimelinePoint {
  Timeline timeline;
  std::uint64_t value;
};

struct Recording {
  struct alignas(16) InlineChunk {
    std::byte bytes[16];
  };

  /// A buffer whose address was written into inline bytes.
  struct Embedded {
    std::size_t position;  ///< In bytes, among `inline_chunks`.
    BoundArg arg;
  };

  /// Until the commit these vectors still move, so each launch's `args` has only its size, and an
  /// inline argument's address is its index in `inline_chunks`.
  std::vector<Launch> launches;
  std::vector<BoundArg> args;
  std::vector<InlineChunk> inline_chunks;
  std::vector<Embedded> embedded;
  /// For each of the first launches, while a report is captured. See `capture_origin`.
  std::vector<std::uint32_t> origins;

  std::vector<std::shared_ptr<const Kernel>> kernels;
  std::vector<Buffer> held_until_commit;  ///< See Note [Queue order].
  std::vector<Buffer> held_until_done;

  std::vector<TimelinePoint> timeline_waits;
  std::vector<std::shared_ptr<Submission>> work_waits;
  std::vector<TimelinePoint> signals;
  std::vector<std::function<void(const std::exception_ptr&)>> handlers;
  /// Its thread commits more at once, so it need not start before that. See `Driver::defer`.
  bool is_continued = false;
};

/// Once nothing moves any more, points launches at their arguments and those at their bytes.
void seal(Recording& recording);

/// Gives `bound` the addresses of a buffer's argument, and holds the buffer.
void bind_buffer(Recording& recording, const Queue& queue, const Arg& arg, BoundArg& bound);

}  // namespace ferrule::detail
