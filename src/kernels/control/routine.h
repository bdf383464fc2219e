// Launches that are recorded once, and run many times on other memory.
//
// Note [Routines]
// A routine is recorded over *stand-ins*: buffers with made-up addresses, one for each of its
// *operands*. It keeps its launches as an `Excerpt`. Its first operand is its
// scratch space. A *control kernel* (control.h) is a launch that runs routines, and all their
// operands are its arguments. So it can itself be part of a routine, and loops nest.
#pragma once

#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "kernels/encoder.h"
#include "runtime/queue/excerpt.h"

namespace ferrule::detail {

/// The same argument, that many bytes further on.
inline BoundArg moved_by(BoundArg arg, std::int64_t offset_bytes) {
  arg.address = static_cast<std::byte*>(arg.address) + offset_bytes;
  arg.size_bytes -= offset_bytes;
  return arg;
}

/// What a routine or a control kernel asks of whoever runs it.
struct Effort {
  double launch_count = 0;  ///< Those of a loop that the device decides on count once.
  double bytes = 0;
  double flops = 0;
  bool is_long = false;
  bool can_capture = true;  ///< Whether CUDA may record it into a graph.

  Effort& operator+=(const Effort& other);
  [[nodiscard]] Effort times(double count) const;
};

struct Routine {
  /// Each operand must have the phase of its stand-in.
  Excerpt launches;
  std::vector<Buffer> own_buffers;  ///< Those of its kernels, which are no operands.
  std::size_t scratch_bytes = 0;
  Effort effort;
};

/// Thrown for a kernel whose dispatch cannot be moved to other memory.
struct NotRelocatable {};

/// A GPU's kernel picks its loads by how far its addresses lie from multiples of this.
inline constexpr std::int64_t vector_bytes = 16;

/// What a routine may count on for an address that is moved by multiples of `stride`: 256 or 16 if
/// it is so aligned, and else its remainder by 16. Where that changes, it is the least alignment,
/// which misleads a GPU's kernels unless the operand has one element.
std::size_t phase_of(const Location& location, std::int64_t stride_bytes = 0);

class RoutineEncoder final : public Encoder {
 public:
  /// The routine will be run by a dispatch of `outer`.
  explicit RoutineEncoder(const Encoder* outer);

  [[nodiscard]] bool is_relocatable() const override { return true; }
  [[nodiscard]] Backlog* backlog() const override { return backlog_; }

  /// The stand-in of the next operand.
  Location add_operand(std::size_t phase);
  /// Scratch space that is the caller's for the whole routine, aligned to 256.
  Location reserve(std::size_t size_bytes);
  void copy(const Location& from, const Location& to, std::size_t size_bytes);

  std::shared_ptr<const Routine> finish();

 private:
  [[nodiscard]] Buffer allocate(const Request& request) override;
  [[nodiscard]] Buffer stand_in(std::size_t number, std::size_t size_bytes) const;
  [[nodiscard]] std::optional<Excerpt::Origin> origin_of(const BoundArg& arg) const;

  Backlog* backlog_;
  std::deque<Buffer> operands_;
  std::vector<std::size_t> first_offsets_;  ///< Where each starts in its stand-in.
  std::size_t reserved_bytes_ = 0;
  std::size_t kernel_scratch_bytes_ = 0;
};

}  // namespace ferrule::detail
