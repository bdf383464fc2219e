// Going through a plan's stages as a run would, with memory that is only counted.
#pragma once

#include <algorithm>
#include <optional>
#include <unordered_map>
#include <vector>

#include "ferrule/memory.h"
#include "plan/execute/stages.h"

namespace ferrule::detail {

inline constexpr std::size_t most_buffers_listed = 100;

/// What a dry run takes for granted.
struct Premises {
  /// For a tape of clones: the owners of each storage that are their originals.
  std::unordered_map<const Storage*, long> originals;
  /// In place of the limit of this memory.
  std::optional<std::pair<DeviceId, std::size_t>> limit;
};

struct DryRunOptions {
  Stager::Length length = Stager::Length::OneStep;
  /// Whether it has steps recorded, to learn their scratch space. That builds their kernels.
  bool is_exact = false;
  /// Whether an input takes room only during the steps that read it, and a result until the last.
  bool streams_inputs = false;
  bool lists_buffers = false;
  /// To be brought onto their devices at the end, as `eval` does with data from the host.
  std::span<const Array> targets = {};
  /// Where an exact dry run leaves the kernels that are missing, in place of building them.
  Backlog* backlog = nullptr;
};

struct Forecast {
  struct Memory {
    [[nodiscard]] std::size_t room() const { return limit - std::min(limit, first_need); }

    DeviceId id;
    std::size_t limit = 0;
    std::size_t granule = 0;
    std::size_t first_use = 0;
    std::size_t peak = 0;
    std::size_t final_use = 0;
    /// A *need* is what is in use, and a margin for the pages that it only partly fills.
    std::size_t need = 0;
    std::size_t first_need = 0;
    /// The most that one stage needs, if spilling takes away all that it can.
    std::size_t stage_need = 0;
    StepId largest_stage = -1;
    std::vector<std::size_t> needs;    ///< For each step.
    std::vector<std::size_t> scratch;  ///< The same. It is part of the need.
    StepId hungriest = -1;             ///< The first step with the highest need.
    std::vector<BufferInfo> largest;
  };

  /// The host's is first.
  std::vector<Memory> memories;
};

Forecast dry_run(const Tape& tape, const Plan& plan, const Premises& premises,
                 const DryRunOptions& how);

}  // namespace ferrule::detail
