// The part of the graph that one eval computes, in an order in which it could run.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "ferrule/memory.h"
#include "graph/node.h"

namespace ferrule::detail {

/// A place on the tape. Plans name nodes by these, and so fit every graph with the same key.
using EntryId = std::int32_t;
inline constexpr EntryId no_entry = -1;

enum class Fusion : std::uint8_t { Off, On };

/// Everything that a plan may depend on without a guard: kinds, ops, dtypes, devices, ranks, which
/// axes have size 1, edges, axes that are reduced or permuted, and which nodes are held. Sizes,
/// offsets and scalar values are not in it.
using PlanKey = std::vector<std::uint32_t>;

/// Claims the unevaluated nodes that its targets need, for as long as it lives. Another thread's
/// eval that meets one of them waits. The graph's lock is held only while a tape is recorded.
class Tape {
 public:
  struct Entry {
    Entry(const Array& its_array, Kind its_kind, std::uint32_t its_first_input)
        : array(its_array), kind(its_kind), first_input(its_first_input) {}

    Array array;
    /// Input for all that is evaluated, and Replaced for a node that stands for its only input.
    Kind kind;
    bool is_target = false;
    bool is_anchor = false;  ///< See `rerecord`.
    /// Referred to from outside this eval, so that its value must outlive it.
    bool is_held = false;
    std::uint32_t edges = 0;
    std::uint32_t first_input = 0;
    std::uint32_t input_count = 0;
  };

  /// Waits while another eval has claimed a node that is needed. `targets` must outlive it.
  Tape(std::span<const Array> targets, Fusion fusion);
  /// A copy of `model` over clones of its nodes, one for each entry. It claims nothing.
  Tape(const Tape& model, std::span<const Array> clones);
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;
  ~Tape();

  [[nodiscard]] EntryId size() const { return static_cast<EntryId>(entries_.size()); }
  [[nodiscard]] Fusion fusion() const { return fusion_; }
  /// Whether spilling was on when the eval began.
  [[nodiscard]] bool spills() const { return spills_; }
  /// From now on an op whose indices are evaluated reads only what it picks from an absent table.
  void allow_picking() { picks_ = true; }
  [[nodiscard]] bool picks() const { return picks_; }
  /// Whether a transform has yet to read any of its nodes.
  [[nodiscard]] bool has_traced_nodes() const { return has_traced_nodes_; }
  /// The pass that it was last recorded after.
  [[nodiscard]] std::string_view origin() const { return origin_; }
  const Entry& operator[](EntryId id) const { return entries_[id]; }
  [[nodiscard]] Node& node(EntryId id) const { return *entries_[id].array.node(); }
  /// A Custom is followed by its results; each has it as its input, and an Output has its result.
  [[nodiscard]] std::span<const EntryId> inputs(EntryId id) const {
    return {inputs_.data() + entries_[id].first_input, entries_[id].input_count};
  }

  /// What an entry is a view of, or else itself.
  [[nodiscard]] EntryId base_of(EntryId id) const {
    while (is_view(entries_[id].kind)) id = inputs(id).front();
    return id;
  }

  /// Records the graph anew, after its claimed nodes were given other inputs. Nodes come as early
  /// as their place in `order` allows. Of those, it leaves out what neither a target nor one of
  /// `anchors` needs.
  void rerecord(std::vector<Array> order, std::vector<Array> anchors);

  /// The same, for a rewrite. Anchors stay, and so does an order that was given or has effects.
  void rerecord();
  /// Whether an input is held is not in the key.
  void set_held(EntryId input, bool is_held) { entries_[input].is_held = is_held; }
  void anchor(EntryId id) { entries_[id].is_anchor = true; }

  [[nodiscard]] PlanKey key() const;
  /// What the key has of an entry's kind, op, dtype, rank and device.
  [[nodiscard]] std::uint32_t op_word(EntryId id) const;
  /// Drops the tape's reference, after which the entry's node must not be used.
  void release(EntryId id) { entries_[id].array = Array(nullptr); }

 private:
  /// `first` comes before the targets. False if it met another eval's claim.
  bool record(std::span<const Array> first);
  void append(const Array& array);
  EntryId add_entry(const Array& array, Kind kind);
  void add_edge(EntryId input);
  void find_held();

  const std::span<const Array> targets_;
  const Fusion fusion_;
  const bool spills_ = memory::is_spilling();
  bool picks_ = false;
  bool keeps_order_ = false;
  bool has_traced_nodes_ = false;
  std::string_view origin_ = "recording";
  std::uint64_t claim_ = 0;
  std::vector<Entry> entries_;
  std::vector<EntryId> inputs_;
};

/// Whether two nodes have the same sizes once axes of size 1 are left out.
bool have_same_squeezed_shape(const Node& a, const Node& b);

}  // namespace ferrule::detail
