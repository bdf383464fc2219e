// Rolling the turns of a loop that was written in the host's language into a Scan. It is defined in
// loops/.
//
// Note [Rolling]
// Such a loop makes the same nodes in every turn, so in the order of their making a tape's computed
// entries repeat, and so do the distances to their inputs. *Repeats* are searched for once for each
// key. An eval then checks that all turns have the same sizes and attributes. What they read from
// outside may differ: scalars, slices and the values of an earlier loop become sequences. A repeat
// is rolled only where its rows are independent enough to gain from that.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "plan/tape.h"

namespace ferrule::detail {

struct Repeats;

/// Null if it has none.
std::shared_ptr<const Repeats> find_repeats(const Tape& tape);
/// Whether any was rolled. The tape has then been recorded again.
bool roll(Tape& tape, const Repeats& repeats);

/// A node that may be gone by now, and another have its address.
struct NodeIdentity {
  explicit NodeIdentity(const Node& its_node) : node(&its_node), serial(its_node.serial) {}
  auto operator<=>(const NodeIdentity&) const = default;

  const Node* node;
  std::uint32_t serial;
};

/// The Constants that one operand was in each turn, and the Input that was made of their values.
struct ScalarSequence {
  NodeIdentity input;
  std::string bytes;
  std::vector<NodeIdentity> scalars;
};

/// While it lives, it gets the sequences that the calling thread's rolling makes.
struct ScalarLog {
  ScalarLog();
  ScalarLog(const ScalarLog&) = delete;
  ScalarLog& operator=(const ScalarLog&) = delete;
  ~ScalarLog();

  /// The innermost, or null.
  static ScalarLog* current();

  std::vector<ScalarSequence> sequences;

 private:
  ScalarLog* outer_;
};

}  // namespace ferrule::detail
