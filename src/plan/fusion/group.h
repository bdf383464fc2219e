// A group: the nodes that share one kernel, and how its domain reaches each of them.
#pragma once

#include <vector>

#include "plan/fusion/values.h"
#include "plan/plan.h"

namespace ferrule::detail {

/// With an empty path, the value has the order of the group's elements, or of its rows.
struct Reach {
  Level level = Level::Element;
  Path path;

  friend bool operator==(const Reach&, const Reach&) = default;
};

/// A value is a member once for each way in which the group reaches it.
struct Member {
  EntryId entry;
  Reach reach;
  bool is_stored;
  int part = -1;  ///< Of a root that is a Concatenate or a SliceUpdate: the input that it stores.
};

/// A value that a group reads, as long as that does not join it.
struct Demand {
  bool operator==(const Demand& other) const {
    return value == other.value && reach == other.reach;
  }

  EntryId value;
  Reach reach;
  EntryId input;  ///< The value or a view of it.
};

struct Group {
  void add_member(const Tape& tape, const Values& values, Member member);
  /// Whether its program is within the limits of a kernel.
  [[nodiscard]] bool fits(const Tape& tape, const Values& values) const;

  EntryId root = no_entry;
  /// The root, then the rest from the latest. Empty if the root has a kernel of its own.
  std::vector<Member> members = {};
  std::vector<Demand> demands = {};
  std::vector<EntryId> whole_reads =
      {};  ///< Values that it needs in memory, whatever else joins it.
  /// A Concatenate has no members, but a group for each shape of its parts.
  std::vector<Group> parts = {};
  EntryId domain = no_entry;
  AxisMask reduced = 0;          ///< Of the domain's squeezed axes; 0 for a group with no rows.
  EntryId reduction = no_entry;  ///< One that has those rows.
  /// It reaches members through reshapes or as pieces, which not all sizes allow.
  bool needs_layout_guard = false;
  bool is_online = false;  ///< See Note [Online reductions].
};

struct FusionGroups {
  std::vector<Group> groups;  ///< In an order in which they could run.
  std::vector<Guard> guards;
};

/// Whether the member is read from its parts. See Note [Piecewise loads].
bool is_piecewise(const Tape& tape, const Member& member);
/// Those that its instruction takes.
std::span<const EntryId> inputs_of(const Tape& tape, const Member& member);
/// How a group reaches one of those.
Reach reach_input(const Tape& tape, const Values& values, const Member& member, std::size_t index);

/// Whether the two have one squeezed shape. If only their present sizes say so, it adds a guard.
bool assume_same_shape(const Tape& tape, const Values& values, EntryId a, EntryId b,
                       std::vector<Guard>& guards);

}  // namespace ferrule::detail
