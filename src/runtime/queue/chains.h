// Folding small dispatches of one kernel, which may depend on one another, into one launch.
//
// Note [Chains]
// Between two kernels a GPU stands idle for longer than a small one runs. A kernel's *chained* form
// is a single threadgroup, which runs jobs in turn with a barrier after each. It is cut along z
// into *parts*, and those take the place of the job's threadgroups. The jobs differ only in their
// buffers. Its arguments are the inline ones that they share, and then a table: the numbers of jobs
// and of threadgroups as uint32, and each job's addresses.
#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/queue/recording.h"

namespace ferrule::detail {

inline constexpr int most_jobs_in_chain = 32;
inline constexpr std::uint32_t most_parts_in_chain = 8;
inline constexpr std::uint32_t most_threads_in_chain = 512;

/// Follows one recording.
class Chainer {
 public:
  /// Whether the last launch can join the one before it.
  [[nodiscard]] bool can_fold(const Recording& recording) const;
  void fold(Recording& recording, const Pipeline& chained);

 private:
  void start(Recording& recording, const Pipeline& chained);
  void add_job(Recording& recording, const BoundArg* args, std::size_t count);

  // The latest chain.
  std::size_t launch_ = SIZE_MAX;
  std::size_t first_chunk_ = 0;  ///< Of its table.
  Launch single_{};              ///< Its first job. The arguments have moved since.
  std::uint32_t jobs_ = 0;
};

}  // namespace ferrule::detail
