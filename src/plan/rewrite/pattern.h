// Patterns over a tape's entries. They look only at what is in its key, so a match holds for every
// tape with that key.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "plan/tape.h"

namespace ferrule::detail {

/// The entries that a pattern's names stand for.
using Bindings = SmallVector<std::pair<char, EntryId>, 3>;

/// Whether something besides this eval's own nodes needs the entry as it is.
bool is_wanted_outside(const Tape& tape, EntryId id);
/// Whether replacing the node that reads it leaves it unused.
bool has_one_reader(const Tape& tape, EntryId id);

struct Pattern {
  /// A name that stands twice in a pattern must stand for one entry.
  [[nodiscard]] Pattern named(char its_name) &&;
  [[nodiscard]] bool matches(const Tape& tape, EntryId id, Bindings& bindings) const;

  std::optional<Kind> kind = {};
  std::optional<MapOp> map_op = {};
  /// For the first of its inputs. The rest may be anything.
  std::vector<Pattern> inputs = {};
  bool looks_through_views = false;
  bool is_read_once = false;
  char name = 0;
};

namespace pattern {

inline Pattern any(char name = 0) { return {.name = name}; }
inline Pattern op(Kind kind, std::vector<Pattern> inputs = {}) {
  return {.kind = kind, .inputs = std::move(inputs)};
}
inline Pattern op(MapOp map_op, std::vector<Pattern> inputs = {}) {
  return {.kind = Kind::Map, .map_op = map_op, .inputs = std::move(inputs)};
}
/// `base`, or a view of it.
inline Pattern view_of(Pattern base) {
  return {.inputs = {std::move(base)}, .looks_through_views = true};
}

/// With no other reader, and not held.
inline Pattern only(Pattern read) {
  read.is_read_once = true;
  return read;
}

}  // namespace pattern

/// A pattern that has matched, on a tape with all its sizes and values.
struct Match {
  [[nodiscard]] const Node& root() const { return tape.node(id); }
  [[nodiscard]] EntryId entry(char name) const;
  [[nodiscard]] const Array& operator[](char name) const { return tape[entry(name)].array; }

  const Tape& tape;
  EntryId id;
  const Bindings& bindings;
};

}  // namespace ferrule::detail
