// Running a strip as one loop of machine code.
//
// Note [Assembled strips]
// A loop for each op stores every value and loads it again, and leaves memory idle while it
// computes. One loop that does all of a strip's steps on a few vectors reads all the operands side
// by side, and keeps its values in registers. On x86-64 with AVX2 such a loop is assembled in the
// process, which takes tens of microseconds and no compiler. It has a *variant* for each form in
// which its tiles come. It reads and writes rows where they lie, however far apart, so a slice, a
// broadcast or a Row value needs no copy. An op that cannot be traced goes to another strip.
//
// The loop gives the bits that the steps' own loops give. So they take over wherever it is lacking:
// on other processors, for other ops, for short tiles, and if the system allows no new code.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "kernels/cpu/copy/copy.h"
#include "kernels/cpu/elementwise/assembly/assembler.h"
#include "kernels/cpu/elementwise/tile_prefetcher.h"

namespace ferrule::detail::cpu {

/// For the programs that are made from now on. FERRULE_ASSEMBLE=0 starts with it off. It returns
/// the earlier setting.
bool set_assembling(bool on);
/// How many variants this process has made.
std::uint64_t assembled_loop_count();

/// On this processor. It holds with assembling off too, so that tiles and sums are then the same.
bool can_assemble(const Step& step);

/// Any number of threads may run it.
class AssembledStrip {
 public:
  /// A tile, with an address for each port and, if it has several rows, the step between them.
  struct Binding {
    LoopFrame frame;
    LoopForm form;
  };

  /// Null if assembling is off, or it has too many ports. The steps must be traceable, and outlive
  /// it.
  static std::unique_ptr<AssembledStrip> of(std::span<const Step> strip);
  AssembledStrip(std::span<const Step> strip, Ports ports);
  AssembledStrip(const AssembledStrip&) = delete;
  AssembledStrip& operator=(const AssembledStrip&) = delete;
  ~AssembledStrip();

  [[nodiscard]] std::span<const Step> steps() const { return steps_; }
  [[nodiscard]] const Ports& ports() const { return ports_; }
  /// The fewest elements that a tile of one row must have.
  [[nodiscard]] std::int64_t turn() const { return vectors_in_turn * lanes_; }
  /// It touches nothing outside the tile. If it returns false, it has done nothing.
  [[nodiscard]] bool run(Binding& binding, TileSize size, const TilePrefetcher& prefetcher) const;

 private:
  struct Variant;
  /// Null if it cannot be had.
  [[nodiscard]] AssembledLoop loop_for(const LoopForm& form) const;
  [[nodiscard]] bool prefers_bands(TileSize size) const;
  [[nodiscard]] bool run_bands(Binding& binding, TileSize size) const;
  [[nodiscard]] bool run_rows(Binding& binding, TileSize size) const;
  void run_row(AssembledLoop plain, const Binding& binding, std::int64_t count) const;
  [[nodiscard]] std::int64_t align_non_temporal(const LoopFrame& frame, LoopForm& form) const;
  void run_edge(AssembledLoop loop, const Binding& binding, std::int64_t first, std::int64_t begin,
                std::int64_t end) const;

  std::span<const Step> steps_;
  Ports ports_;
  bool has_masks_;
  int lanes_;
  /// It fills from the front, and owns them.
  mutable std::array<std::atomic<const Variant*>, 24> variants_{};
};

}  // namespace ferrule::detail::cpu
