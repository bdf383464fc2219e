// What the planner learns about a tape's entries before it fuses anything.
#pragma once

#include <vector>

#include "kernels/program.h"
#include "plan/access.h"
#include "plan/tape.h"

namespace ferrule::detail {

/// Following a path costs host time at every launch.
inline constexpr std::size_t longest_path = 8;

constexpr bool is_reduction(Kind kind) { return kind == Kind::Reduce || kind == Kind::ArgReduce; }

/// Whether a program can compute the entry, and go on with its value.
bool is_fusible(const Tape& tape, EntryId id);
/// The inputs that a program which makes the entry can compute itself. They come last. The others,
/// such as a Gather's table, must be in memory.
std::span<const EntryId> fused_inputs(const Tape& tape, EntryId id);

/// Uses only what is in the key, and which entries are common subexpressions.
class Values {
 public:
  struct Facts {
    EntryId value = no_entry;     ///< Itself, or what it views or repeats.
    EntryId original = no_entry;  ///< Itself, or the earlier entry that it is equal to.
    EntryId shape = no_entry;     ///< The first entry that is known to have its squeezed shape.
    /// The instructions that make it from nothing but constants and an index; 0 if it needs more.
    /// Such a *free* value is made again in each kernel that uses it, and takes no memory.
    int free_cost = 0;
    int uses = 0;  ///< Of a value: the nodes that read it or a view of it.
    bool uses_index = false;
    bool is_inlined = false;  ///< It is free, and some kernel or other free value makes it again.
    bool is_kept = false;
    /// An Alias looks at its bytes, so it is neither free nor fused away.
    bool is_aliased = false;
    bool is_read_whole = false;  ///< By a kernel that cannot compute it.
    bool is_updated = false;     ///< A SliceUpdate or a Scatter would like to overwrite it.
    bool is_reshaped = false;    ///< A reshape lies between it and its value.
    EntryId barrier = no_entry;  ///< The last barrier that does.
    EntryId reduce = no_entry;   ///< A reduction of its own size that it is computed from.
  };

  Values(const Tape& tape, std::span<const EntryId> originals);

  const Facts& operator[](EntryId id) const { return facts_[id]; }
  [[nodiscard]] bool is_value(EntryId id) const { return facts_[id].value == id; }
  [[nodiscard]] bool is_free(EntryId value) const { return facts_[value].free_cost != 0; }
  /// Whether it has storage under every plan.
  [[nodiscard]] bool is_in_memory(EntryId value) const;
  /// Whether the array that a SliceUpdate or a Scatter starts from is one constant, which it can
  /// write for itself.
  [[nodiscard]] bool starts_from_constant(EntryId update) const;

  /// Whether any of the entries is `value`, or a view of it.
  [[nodiscard]] bool is_read_by(EntryId value, std::span<const EntryId> entries) const;

  /// Adds the broadcast by which `consumer` reads `input`, if there is one.
  void extend_by_broadcast(Path& path, EntryId input, EntryId consumer) const;
  /// Adds the views between `entry` and its value, but for reshapes and those that only move axes
  /// of size 1. Only an index is fused through more than `longest_path`, so for other values one
  /// last step stands for all the views beyond that.
  void extend_to_value(Path& path, EntryId entry) const;

 private:
  void find_aliased_entries();
  void find_equal_shapes();
  void classify(EntryId id);
  void classify_map(EntryId id);
  void note_uses(EntryId id);

  const Tape& tape_;
  std::vector<Facts> facts_;
};

}  // namespace ferrule::detail
