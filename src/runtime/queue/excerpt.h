// A part of a recording that can be added to later ones, on other buffers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "runtime/queue/recording.h"

namespace ferrule::detail {

/// Its *operands* are the places that its arguments were derived from. It holds no buffer, and
/// never changes. The steps of an executable and the routines of a loop are both kept as these.
class Excerpt {
 public:
  using Operands = std::span<const BoundArg* const>;

  /// How far a recording has come.
  struct Mark {
    Mark() = default;
    explicit Mark(const Recording& recording);

    std::size_t launches = 0;
    std::size_t args = 0;
    std::size_t inline_chunks = 0;
    std::size_t embedded = 0;
    std::size_t effects = 0;  ///< Waits, signals and handlers.
  };

  /// The operand that a buffer's argument was derived from, and where that was.
  struct Origin {
    std::size_t operand;
    Address address;
    AddressRange reach;
  };
  /// An argument that has none stays where it is.
  using FindOrigin = std::function<std::optional<Origin>(const BoundArg&)>;

  /// The launches that have been recorded since `start`.
  Excerpt(const Recording& recording, const Mark& start, const FindOrigin& find_origin);
  /// The same for operands that each have a `Buffer` object of their own. None if more has been
  /// recorded than launches on those.
  static std::optional<Excerpt> take(const Recording& recording, const Mark& start,
                                     Operands operands);

  /// The operands must be as large, and aligned, as those that it was taken with. The caller has
  /// the recording hold them, and this.
  void append_to(Recording& recording, Operands operands) const;

 private:
  /// All addresses count from that of the operand.
  struct Relative {
    /// But for the first and the last, these say what it reaches of the operand.
    enum class Form : std::uint8_t { Inline, Whole, Within, Beyond, Unused, Unmoved };

    Form form;
    Arg::Kind kind;
    std::uint32_t operand;  ///< Or else its place in `unmoved_`.
    Address address;        ///< Of an inline argument: its first chunk.
    std::size_t inline_bytes;
    AddressRange reach;

    void resolve(const BoundArg& base, BoundArg& bound) const;
  };

  Relative relative(const BoundArg& arg, const Mark& start, const FindOrigin& find_origin);

  std::vector<Launch> launches_;
  std::vector<Relative> args_;
  std::vector<BoundArg> unmoved_;
  std::vector<Recording::InlineChunk> inline_chunks_;
  std::vector<std::pair<std::size_t, Relative>> embedded_;
  std::vector<std::shared_ptr<const Kernel>> kernels_;
};

}  // namespace ferrule::detail
