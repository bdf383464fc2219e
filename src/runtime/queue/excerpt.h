// A part of a recording that can be added to later ones, on other buffers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "runtime/queue/recording.h"

namespace ferrule::detail {

/// Its *operands* are the places that its arguments were derived from, each with a `Buffer` object
/// of its own. It holds no buffer, and never changes.
class Excerpt {
 public:
  using Operands = std::span<const BoundArg* const>;

  /// How far a recording has come.
  struct Mark {
    explicit Mark(const Recording& recording);

    std::size_t launches;
    std::size_t args;
    std::size_t inline_chunks;
    std::size_t embedded;
    std::size_t effects;  ///< Waits, signals and handlers.
  };

  /// What has been recorded since `start`. None if that is more than launches on the operands.
  static std::optional<Excerpt> take(const Recording& recording, const Mark& start,
                                     Operands operands);

  /// The operands must be as large, and aligned, as those that it was taken with. The caller has
  /// the recording hold them, and this.
  void append_to(Recording& recording, Operands operands) const;

 private:
  /// All addresses count from that of the operand.
  struct Relative {
    enum class Form : std::uint8_t { Inline, Within, Beyond, Unused };

    Form form;
    Arg::Kind kind;
    std::uint32_t operand;
    Address address;  ///< Of an inline argument: its first chunk.
    std::size_t inline_bytes;
    AddressRange reach;

    void resolve(const BoundArg& base, BoundArg& bound) const;
  };

  std::vector<Launch> launches_;
  std::vector<Relative> args_;
  std::vector<Recording::InlineChunk> inline_chunks_;
  std::vector<std::pair<std::size_t, Relative>> embedded_;
  std::vector<std::shared_ptr<const Kernel>> kernels_;
};

}  // namespace ferrule::detail
