// A copy of what an eval would compute, which may be rewritten while the graph stays as it is.
#pragma once

#include <map>
#include <unordered_map>

#include "graph/nodes.h"
#include "plan/fit/dry_run.h"

namespace ferrule::detail {

/// One that is evaluated gives an Input, which shares its storage.
Array clone_node(const Node& node, std::span<const Array> inputs);

/// An eval inside a transform keeps every value for it. Where memory may run short it runs on
/// clones, and keeps only what the user holds. The rest stays lazy, and is computed again later.
bool must_leave_trace(const Tape& tape);

/// Node for node.
struct Clones {
  /// `arrays` are the tape's targets.
  Clones(const Tape& tape, std::span<const Array> arrays);

  /// Gives the tape's nodes the values that their clones have.
  void hand_over(const Tape& tape) const;

  Arrays nodes;  ///< For each entry that is held; otherwise null.
  Arrays targets;
  Premises premises;
};

/// The graph that the search starts from. Common subexpressions are merged in it, and large arrays
/// that are held, but were not asked for, are left out.
class Draft {
 public:
  /// Only those of over `most_held_bytes` are. With `reloads`, so it is with arrays in files.
  Draft(const Tape& source, const Plan& plan, const Premises& premises, std::size_t most_held_bytes,
        bool reloads);

  [[nodiscard]] std::span<const Array> targets() const { return targets_; }
  [[nodiscard]] const Premises& premises() const { return premises_; }
  /// Gives its tape the source's order. It keeps only the references that the source will have.
  void order(Tape& tape);
  /// The entry of the source whose node can take this one's place, if any.
  [[nodiscard]] EntryId origin_of(const Node& node) const;

  /// A window of an input of the source, which is read by itself.
  struct Part {
    EntryId whole;
    Window window;
  };
  /// `whole` is of this draft.
  void note_part(const Array& part, const Node& whole, Window window);
  /// Null unless it was noted.
  [[nodiscard]] const Part* part_at(const Node& node) const;

 private:
  struct Origin {
    std::uint32_t serial;  ///< The node may be gone, and another have its address.
    EntryId entry;
  };

  Premises premises_;
  Arrays order_;
  Arrays anchors_;
  Arrays held_;
  Arrays targets_;
  std::unordered_map<const Node*, Origin> origins_;
  std::map<std::pair<const Node*, std::uint32_t>, Part> parts_;  ///< By address and serial.
};

}  // namespace ferrule::detail
