// Many entries of a tape as one array, with few nodes and few copies. See Note [Rolling].
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "ferrule/function.h"
#include "plan/tape.h"

namespace ferrule::detail {

/// Knows which entries have become rows of a rolled loop's results.
class Stacks {
 public:
  explicit Stacks(const Tape& tape) : tape_(tape), rows_(tape.size()) {}

  /// `entries` are the rows of `stack`, in their order.
  void add(const Array& stack, std::span<const EntryId> entries);
  /// Whether an entry is such a row, or a view of one.
  [[nodiscard]] bool has(EntryId id) const { return rows_[tape_.base_of(id)].stack >= 0; }
  /// The row that a computed entry has become.
  [[nodiscard]] Array row(EntryId id) const;

  /// Arrays that have the entries along their first axes, in their order. Each is a view, of as
  /// many as are alike and evenly spaced in one array.
  [[nodiscard]] Arrays runs(std::span<const EntryId> entries) const;

 private:
  struct Row {
    int stack = -1;
    int index = 0;
  };
  /// An array, and an offset from its first element.
  [[nodiscard]] std::pair<const Array*, std::int64_t> locate(EntryId id) const;

  const Tape& tape_;
  Arrays stacks_;
  std::vector<Row> rows_;  ///< For each entry.
};

/// The concatenation along an axis of the rows of a stack.
Array joined_along(const Array& stack, int axis);

/// Whether two nodes have the same dtype and shape, and their elements lie equally far apart.
bool have_same_strides(const Node& a, const Node& b);

}  // namespace ferrule::detail
