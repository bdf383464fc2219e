// Putting the chunks of a node together into its whole value.
#pragma once

#include "plan/fit/chunk_rules.h"

namespace ferrule::detail {

class Total {
 public:
  enum class Way : std::uint8_t {
    SideBySide,
    Collected,  ///< The same, for the pieces of a slice.
    Combined,   ///< By a sum, or another reduction.
    Scattered,  ///< Each chunk updates the last one's result.
    Picked,     ///< From the chunks of a Gather's table.
    Selected,   ///< The best of the best so far and the next chunk.
    Last,       ///< A loop's state.
  };
  static Way way_of(const Tape& tape, EntryId id, const ChunkAxes& split);
  /// Of what it keeps from the first chunk to the last.
  static std::size_t size_bytes(const Tape& tape, EntryId id, const ChunkAxes& split);

  /// `start` is null, or what a sum starts from. `split` must outlive it.
  Total(const Tape& tape, EntryId id, const ChunkAxes& split, Array start);

  /// For a node that keeps its axis, or is a loop's: its value for that range.
  void add(const Array& chunk, Range range);
  /// For any other: the chunks of its inputs. With `is_earlier`, they lie before the others so far.
  void add(std::span<const Array> inputs, Range range, bool is_earlier);

  [[nodiscard]] Way way() const { return way_; }
  /// Null before the first chunk.
  [[nodiscard]] Array& so_far() { return value_; }
  [[nodiscard]] Array whole(Dtype dtype) const;

 private:
  void place(const Array& chunk, Cut cut, Range range);
  void combine(const Array& chunk);
  void pick(std::span<const Array> inputs, Range range);
  void select(const Array& input, Range range, bool is_earlier);

  const Tape& tape_;
  EntryId id_;
  const Node& node_;
  const ChunkAxes& split_;
  Way way_;
  Array value_;
  Array best_{nullptr};  ///< The values at the indices that are selected so far.
};

}  // namespace ferrule::detail
