// Running a strip as one loop of machine code.
//
// Note [Assembled strips]
// A loop for each op stores every value and loads it again, and leaves memory idle while it
// computes. One loop that does all of a strip's steps on a few vectors reads all the operands side
// by side, and keeps its values in registers. On x86-64 with AVX2 such a loop is assembled in the
// process, which takes tens of microseconds and no compiler. It has a *variant* for each way in
// which its tiles come: which inputs are uniform, which outputs are non-temporal, and what is
// prefetched. In a strip with an op that cannot be traced, each run of the others gets a loop.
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

#include "kernels/cpu/elementwise/assembly/assembler.h"
#include "kernels/cpu/elementwise/tile_prefetcher.h"

namespace ferrule::detail::cpu {

/// For the programs that are made from now on. FERRULE_ASSEMBLE=0 starts with it off. It returns
/// the earlier setting.
bool set_assembling(bool on);
/// How many variants this process has made.
std::uint64_t assembled_loop_count();

/// Any number of threads may run it.
class AssembledStrip {
 public:
  static constexpr int most_ports = 40;
  static constexpr int most_prefetched = 6;

  /// A tile, with an address and a bit for each port.
  struct Binding {
    std::array<const std::byte*, most_ports + most_prefetched> addresses;
    std::uint64_t uniform = 0;
    std::uint64_t non_temporal = 0;
  };

  /// Null if it cannot be assembled. The steps must be traceable, and outlive it.
  static std::unique_ptr<AssembledStrip> of(std::span<const Step> strip);

  AssembledStrip(std::span<const Step> strip, Ports ports, int lanes);
  AssembledStrip(const AssembledStrip&) = delete;
  AssembledStrip& operator=(const AssembledStrip&) = delete;
  ~AssembledStrip();

  [[nodiscard]] std::span<const Step> steps() const { return steps_; }
  [[nodiscard]] const Ports& ports() const { return ports_; }
  /// The fewest elements that `run` takes.
  [[nodiscard]] std::int64_t turn() const { return vectors_in_turn * lanes_; }

  /// It touches nothing past the elements. If it returns false, it has done nothing.
  [[nodiscard]] bool run(Binding& binding, std::int64_t count,
                         const TilePrefetcher& prefetcher) const;

  /// Null if it cannot be had. The key has a bit for each uniform or non-temporal port.
  [[nodiscard]] AssembledLoop loop_for(std::uint64_t key) const;

 private:
  struct Variant;

  [[nodiscard]] std::int64_t align_non_temporal(Binding& binding) const;
  [[nodiscard]] LoopSpec spec_for(std::uint64_t key) const;
  void run_edge(AssembledLoop loop, const Binding& binding, std::int64_t first, std::int64_t begin,
                std::int64_t end) const;

  std::span<const Step> steps_;
  Ports ports_;
  int lanes_;
  /// It fills from the front, and owns them.
  mutable std::array<std::atomic<const Variant*>, 12> variants_{};
};

}  // namespace ferrule::detail::cpu
