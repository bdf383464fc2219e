// Recording work for a device, and waiting for it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <initializer_list>
#include <memory>
#include <span>
#include <type_traits>

#include "ferrule/buffer.h"
#include "ferrule/pipeline.h"
#include "ferrule/timeline.h"

namespace ferrule {

namespace detail {
class Encoder;
class Queue;
struct Recording;
class Submission;
}  // namespace detail

/// Metal's limits, which hold on every device so that a program that runs on one runs on all.
inline constexpr std::size_t max_arguments = 31;
inline constexpr std::size_t max_inline_bytes = 4096;

struct Size3 {
  std::uint32_t x = 1;
  std::uint32_t y = 1;
  std::uint32_t z = 1;
};

/// What a dispatch must do at the least, for the profile's rates.
struct Work {
  std::uint64_t bytes = 0;
  std::uint64_t flops = 0;
};

/// One argument of a kernel. It borrows what it names, until `dispatch` returns.
struct Arg {
  enum class Kind : std::uint8_t { Read, Write, Inline };

  static Arg read(const Buffer& buffer, std::size_t offset = 0) {
    return {Kind::Read, &buffer, offset, {}};
  }
  /// The kernel may read the buffer too.
  static Arg write(const Buffer& buffer, std::size_t offset = 0) {
    return {Kind::Write, &buffer, offset, {}};
  }
  static Arg bytes(const void* data, std::size_t size_bytes) {
    return {Kind::Inline, nullptr, 0, {static_cast<const std::byte*>(data), size_bytes}};
  }
  template <typename T>
  static Arg value(const T& object) {
    static_assert(std::is_trivially_copyable_v<T>);
    return bytes(&object, sizeof(T));
  }

  /// Promises that the kernel touches only these bytes of the buffer, so that on Metal it may run
  /// beside dispatches that use other parts.
  [[nodiscard]] Arg within(std::size_t first, std::size_t size_bytes) const {
    return {kind, buffer, offset, inline_bytes, first, size_bytes};
  }

  Kind kind = Kind::Inline;
  const Buffer* buffer = nullptr;
  std::size_t offset = 0;  ///< In bytes.
  std::span<const std::byte> inline_bytes;
  std::size_t reach_offset = 0;
  std::size_t reach_bytes = SIZE_MAX;
};

/// Committed work. Cheap to copy; dropping it neither waits nor cancels.
class Submitted {
 public:
  /// Work that is already done.
  Submitted() = default;
  explicit Submitted(std::shared_ptr<detail::Submission> submission)
      : submission_(std::move(submission)) {}

  /// Whether it has finished or failed. Does not block.
  [[nodiscard]] bool done() const;
  /// Blocks until it is done, and throws the device's error if it failed.
  void wait() const;

  [[nodiscard]] const std::shared_ptr<detail::Submission>& submission() const noexcept {
    return submission_;
  }

 private:
  std::shared_ptr<detail::Submission> submission_;
};

/// Whether the committing thread has anything else to do.
enum class Commit : std::uint8_t {
  Asynchronous,  ///< Return at once.
  WillWait,      ///< The caller waits next, so CPU work may run inside `commit`.
};

/// A list of dispatches. Nothing runs before `commit`, and one that is dropped runs nothing. Each
/// dispatch sees the writes of those before it, and a device's command buffers run in the order of
/// their commits. It keeps its buffers alive until it is done. One thread uses it at a time.
class CommandBuffer {
 public:
  explicit CommandBuffer(std::shared_ptr<detail::Queue> queue);
  CommandBuffer(CommandBuffer&&) noexcept;
  CommandBuffer& operator=(CommandBuffer&&) noexcept;
  ~CommandBuffer();

  /// Runs `grid` threadgroups of `group` threads each. An empty grid is checked and then skipped.
  /// Throws InvalidArgument, and records nothing, if the device would refuse the dispatch.
  void dispatch(const Pipeline& pipeline, Size3 grid, Size3 group, std::span<const Arg> args,
                Work work = {});
  void dispatch(const Pipeline& pipeline, Size3 grid, Size3 group, std::initializer_list<Arg> args,
                Work work = {}) {
    dispatch(pipeline, grid, group, std::span<const Arg>(args.begin(), args.size()), work);
  }

  /// Either buffer may be the host's. The two ranges must not overlap.
  void copy(const Buffer& source, std::size_t source_offset, const Buffer& destination,
            std::size_t destination_offset, std::size_t size_bytes);

  /// The command buffer starts only after this; if that work failed, it fails with the same error.
  void wait(const Timeline& timeline, std::uint64_t value);
  void wait(const Submitted& earlier);
  /// Signals when the command buffer is done, with its error if it failed.
  void signal(const Timeline& timeline, std::uint64_t value);
  /// Calls `handler` once the command buffer is done, with its error or null, on any thread and
  /// before its waiters wake. The handler must not throw, nor wait for this device.
  void on_completion(std::function<void(const std::exception_ptr&)> handler);

  /// Hands the work to the device. The command buffer cannot be used afterwards.
  Submitted commit(Commit mode = Commit::Asynchronous);

 private:
  friend class detail::Encoder;

  detail::Recording& open_recording();

  std::shared_ptr<detail::Queue> queue_;
  std::unique_ptr<detail::Recording> recording_;
};

}  // namespace ferrule
