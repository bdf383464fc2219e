// The ops of a discrete GPU that can read an operand where it lies on the host: matmuls of a few
// rows, which the CPU shares, and gathers of a few rows.
#pragma once

#include <optional>
#include <span>

#include "plan/tape.h"

namespace ferrule::detail {

struct HostRead {
  enum class Of : std::uint8_t { Matrix, Experts, Rows };

  EntryId op;
  Of what;
  /// Views of evaluated arrays. The first is the largest, and the others go where that goes.
  std::span<const EntryId> weights;
};

std::optional<HostRead> host_read_of(const Tape& tape, EntryId op);

/// Gives the host page-locked copies of the weights, if it has room for them.
bool bring_to_host(const Tape& tape, const HostRead& read);
/// Whether it has such copies.
bool is_on_host(const Tape& tape, const HostRead& read);

}  // namespace ferrule::detail
