// What a kernel records its dispatches into.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ferrule/command_buffer.h"
#include "ferrule/device.h"
#include "runtime/queue/batches.h"

namespace ferrule::detail {

class Backlog;
struct Request;

/// A byte position in a buffer that outlives the recording call.
struct Location {
  const Buffer* buffer = nullptr;
  std::size_t offset = 0;
  /// The part of the buffer that the array lies in.
  std::size_t reach_offset = 0;
  std::size_t reach_bytes = SIZE_MAX;
  /// No work in flight writes it, nor does this command buffer.
  bool is_settled = false;
  /// It is a result that will have left the caches before anything reads it.
  bool is_cold = false;

  [[nodiscard]] Arg read() const {
    return Arg::read(*buffer, offset).within(reach_offset, reach_bytes);
  }
  [[nodiscard]] Arg write() const {
    return Arg::write(*buffer, offset).within(reach_offset, reach_bytes);
  }
  [[nodiscard]] Location operator+(std::size_t bytes) const {
    return {buffer, offset + bytes, reach_offset, reach_bytes, is_settled, is_cold};
  }
};

/// For a parameter that the kernel will not use in this launch: none of the bytes of some buffer.
inline Arg unused_argument(const Buffer& any) { return Arg::read(any, any.size()).within(0, 0); }

/// Recording runs nothing, so a kernel that cannot be compiled or get its scratch space just
/// throws.
class Encoder {
 public:
  explicit Encoder(const Device& device) : device_(device), commands_(device.command_buffer()) {}
  Encoder(const Encoder&) = delete;
  Encoder& operator=(const Encoder&) = delete;
  virtual ~Encoder() = default;

  [[nodiscard]] const Device& device() const { return device_; }
  /// If so, its commands will be dropped.
  [[nodiscard]] virtual bool is_dry_run() const { return false; }
  /// In a dry run, where kernels that are missing may be left to be built later.
  [[nodiscard]] virtual Backlog* backlog() const { return nullptr; }
  /// If so, its buffers stand for others, and so may be given to a kernel only as arguments, never
  /// as addresses. See Note [Routines].
  [[nodiscard]] virtual bool is_relocatable() const { return false; }
  CommandBuffer& commands() { return commands_; }
  [[nodiscard]] Recording& recording() { return *commands_.recording_; }

  /// Says that the next dispatch is independent of those since the last one of which this was not
  /// said, and that about `run_length` such follow one another.
  void allow_batch(int run_length);
  /// If the last dispatch can share the launch before it: the jobs that its batched form must have
  /// room for. Otherwise 0.
  [[nodiscard]] int batch_capacity() const {
    return batchable_ == commands_.recording_->launches.size()
               ? batcher_.capacity_for(*commands_.recording_, run_length_)
               : 0;
  }
  void fold_into_batch(const Pipeline& batched, int capacity);

  /// Working memory with undefined contents, aligned to 256 and counted against the limit. Every
  /// call may return the same memory, so an op asks once, for all that its dispatches need.
  Location scratch(std::size_t size_bytes);

  /// For a kernel whose dispatches cannot be repeated on other buffers, as when it hides an address
  /// in inline bytes. See Note [Executables].
  void bind_every_time() { demands.is_repeatable = false; }

  /// What has been asked of it since this was last reset.
  struct Demands {
    bool is_repeatable = true;
    int scratch_requests = 0;
    std::size_t scratch_bytes = 0;  ///< The most.
  } demands;

 protected:
  [[nodiscard]] virtual Buffer allocate(const Request& request);

 private:
  const Device& device_;
  CommandBuffer commands_;
  Buffer scratch_;
  Batcher batcher_;
  std::size_t batchable_ = 0;  ///< The count of launches while the last one may be folded.
  int run_length_ = 0;
};

}  // namespace ferrule::detail
