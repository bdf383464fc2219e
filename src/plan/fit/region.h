// A part of a graph that can run in chunks, so that its large values never exist whole.
//
// Note [Chunking]
// A *region* grows from one large value and one of its axes, as far as ops can be chunked that way.
// A node may be a member more than once, if its readers cut it in different ways. A member that is
// wanted whole is an *exit*: its chunks are put side by side, or summed if its op sums the axis
// away. Exits that depend on the whole of others come in a later *pass*, which computes the chunks
// that it needs again. Across the batch of a training step, this is gradient accumulation. A chunk
// of a convolution or a stencil needs a *halo* around it, so each member is computed for all that
// its readers need. A chunk of a recurrence needs the *carry* of the one before. If it runs against
// a pass, as it does in its own gradient, an earlier pass keeps its carries as checkpoints.
#pragma once

#include <map>
#include <string>

#include "plan/fit/chunk_rules.h"
#include "plan/fit/round.h"

namespace ferrule::detail {

class Region {
 public:
  using MemberId = int;
  static constexpr MemberId outside = -1;

  struct Member {
    EntryId id;
    ChunkAxes split;
    /// Members of one node with one cut differ in this if they are read at places far apart.
    std::uint64_t lineage = 0;
    SmallVector<MemberId, 3> inputs = {};  ///< Those whose chunks it reads.
    int phase = 0;                         ///< How many passes must come before it.
    int pass = -1;                         ///< For an exit, the one that finishes it.
    int whole_after = INT32_MAX;           ///< That pass, for every member of an exit's node.
  };

  struct Pass {
    /// Its exits, or else the member whose carries it is for.
    std::vector<MemberId> roots;
    bool is_for_carries = false;
    std::vector<MemberId> members = {};  ///< Inputs first.
    bool runs_backward = false;
    StepId place = 0;  ///< The step that it comes before.
  };

  /// How far it grows.
  struct Reach {
    /// It takes in the values that are at least the seed's size over this.
    double ratio;
    /// Whether it stops at an op that allows only a few chunks, as attention over a small batch.
    bool keeps_units;
    StepId distance;  ///< From the step that it is to relieve.
  };

  Region(const Round& round, EntryId seed, ChunkAxes split, Reach reach, StepId step);

  /// It has no passes if it cannot run.
  [[nodiscard]] std::span<const Pass> passes() const { return passes_; }
  [[nodiscard]] std::span<const Member> members() const { return members_; }
  [[nodiscard]] std::int64_t units() const { return units_; }
  [[nodiscard]] EntryId seed() const { return seed_; }
  [[nodiscard]] bool has_halo() const { return has_halo_; }
  [[nodiscard]] std::string describe() const;
  /// Equal for regions that have grown alike from different seeds.
  [[nodiscard]] std::uint64_t fingerprint() const;

  /// Whether a member's own node is computed as well, for readers that want it whole.
  [[nodiscard]] bool is_left_whole(EntryId id) const { return nodes_.at(id).is_left_whole; }
  /// The member whose chunks that input comes from in a pass, unless it is read whole or done.
  [[nodiscard]] MemberId source_of(const Member& member, std::size_t input, int pass) const;

  /// What these units give of a member.
  [[nodiscard]] Range share_of(const Member& member, Range units) const;
  /// Sets the range of each member of the pass. False if one with a carry would need a halo.
  bool find_ranges(int pass, Range units, std::vector<Range>& ranges) const;

  /// An addition of an exit to a value that is there before the first chunk, and not needed after.
  struct RunningSum {
    EntryId start;
    EntryId addition;
  };
  /// The chunks of a sum can go straight into it, so that chunks of chunks need no second total.
  [[nodiscard]] std::optional<RunningSum> running_sum_of(const Member& exit) const;

 private:
  struct Membership {
    SmallVector<MemberId, 2> members;  ///< An exit is the first.
    bool is_left_whole = false;
    bool is_exit = false;
  };

  [[nodiscard]] Bytes size_of_entry(EntryId id) const;
  [[nodiscard]] bool is_large(EntryId id) const;
  [[nodiscard]] bool is_too_large(EntryId id) const;
  [[nodiscard]] bool is_kept(EntryId id) const;
  [[nodiscard]] bool can_be_copied(EntryId view) const;
  [[nodiscard]] std::uint64_t lineage_of_input(const Member& member, std::size_t input) const;
  [[nodiscard]] MemberId find(EntryId id, Cut cut, std::uint64_t lineage) const;

  bool admit(EntryId id, std::optional<ChunkAxes> split, std::uint64_t lineage);
  void admit_inputs(MemberId id);
  bool admit_through(EntryId consumer, EntryId id, Cut cut, std::uint64_t lineage);
  void admit_consumers(MemberId id);
  void spread();
  void close_gaps();
  void link();
  void find_exits();
  void find_phases();
  void make_passes();
  void add_pass(Pass pass, std::vector<bool>& has_carries);
  [[nodiscard]] bool keeps_effects_in_order() const;

  const Round& round_;
  const Tape& tape_;
  EntryId seed_;
  Reach reach_;
  StepId step_;
  std::int64_t units_ = 0;
  bool has_halo_ = false;
  std::vector<Member> members_;
  std::size_t spread_count_ = 0;
  std::map<EntryId, Membership> nodes_;
  std::vector<Pass> passes_;
};

/// How to run a region, and what that is expected to do.
struct Chunks {
  std::int64_t length = 0;     ///< In units.
  std::vector<bool> is_loop;   ///< For each pass: whether its chunks are the turns of a loop.
  std::size_t node_count = 0;  ///< Roughly.
  double cost = 0;             ///< What it adds.
  std::vector<Bytes> needs;    ///< For each step.
};

/// None if it cannot run.
std::optional<Chunks> choose_chunks(const Round& round, const Region& region);
void run_in_chunks(Round& round, const Region& region, Chunks chunks);

}  // namespace ferrule::detail
