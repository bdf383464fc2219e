// Vertical fusion: deciding which producers and consumers share a kernel, as a *group*.
//
// Note [Growing groups]
// The tape is walked from its end. A Map or a Reduce joins the earliest group that uses it, if that
// group reaches it in one way only; otherwise it is the root of a new group. If it is held, or
// later groups use it too, the group stores it as a side output. A group runs in its root's
// place, before all other users of its members, so groups form no cycle, and the walk takes linear
// time. A cast to a wider dtype joins each of a few groups instead, as its input is less to read.
//
// Note [Merging groups]
// Two element-wise groups that share a value would pass it through memory, as an optimizer's moment
// goes both to its narrow state and to the parameter. If nothing reads the earlier group's results,
// that group can wait, and becomes part of the later one. A merged group is left with no domain.
//
// Note [Spaces]
// A group starts with one space of indices: its root's. Meeting a Reduce gives it a second one. If
// the Reduce has the root's shape (a mean, a logsumexp), the root's space turns out to be the rows.
// If it is reached through a broadcast along the reduced axes (a softmax, a norm), the root's space
// is the elements, and the program gets several passes.
#pragma once

#include <cstdint>
#include <vector>

#include "plan/fusion/values.h"
#include "plan/plan.h"

namespace ferrule::detail {

enum class Space : std::uint8_t { Root, Other };

/// How a group reaches a value.
struct Reach {
  Space space = Space::Root;
  Path path;

  friend bool operator==(const Reach&, const Reach&) = default;
};

struct Member {
  EntryId entry;
  Reach reach;
  bool is_stored;
};

struct Rows {
  AxisMask reduced = 0;  ///< 0 for a group with no rows.
  EntryId reduce = no_entry;
  bool are_roots_space = false;
};

struct Group {
  [[nodiscard]] Level level_of(Space space) const {
    return rows.reduced != 0 && (space == Space::Root) == rows.are_roots_space ? Level::Row
                                                                               : Level::Element;
  }

  EntryId root = no_entry;
  /// The root, then the rest from the latest. Empty if the root has a kernel of its own.
  std::vector<Member> members;
  EntryId domain = no_entry;
  Rows rows;
};

struct FusionGroups {
  std::vector<Group> groups;  ///< In the tape's order.
  std::vector<Guard> guards;
};

FusionGroups fuse_vertically(const Tape& tape, const Values& values);

/// How a group reaches the entry `input` of one of its members.
Reach reach_input(const Tape& tape, const Values& values, const Group& group, const Member& member,
                  EntryId input);

}  // namespace ferrule::detail
