// What passes between a discrete GPU and the CPU as they share one op.
//
// Note [Exchanges]
// The CPU's part runs inside the GPU's command buffer, on the thread that starts it, so the eval
// that recorded it need not wait. A first launch *posts* the small operands to a *mailbox* of
// page-locked memory. The GPU's part follows, and a last launch waits for the post alone, runs the
// CPU's part beside the GPU's, and enqueues the copy of its results.
#pragma once

#include <functional>
#include <list>
#include <memory>

#include "kernels/encoder.h"
#include "kernels/hybrid/copy_list.h"
#include "kernels/hybrid/rates.h"
#include "runtime/driver.h"

namespace ferrule::detail {

/// Where the GPU finds it.
Address address_of(const Location& location);

/// The launches that are recorded through it keep it alive.
class Exchange : public std::enable_shared_from_this<Exchange> {
 public:
  /// It records the CPU's kernels.
  using Part = std::function<void(Encoder&)>;

  /// Exchanges of one queue may share `scratch`, the CPU's working memory, which grows as needed.
  Exchange(const Device& device, std::size_t mailbox_bytes, Rates& rates, Buffer& scratch);

  // While recording.
  /// The same place, for as long as this lives.
  Location hold(const Location& location);
  /// The next bytes of the mailbox, which must have room for them and for `alignment`.
  Location take(std::size_t size_bytes);
  static constexpr std::size_t alignment = 256;
  /// Gets the scratch space for the largest part that the CPU may be given.
  void prepare(const Part& largest);
  /// `args` are the GPU's buffers that `run` touches.
  void record(Encoder& encoder, std::string name, std::span<const Arg> args, Work work,
              std::function<void(void* native_queue)> run);
  /// After the last launch, to learn the link's rate.
  void finish_recording(Encoder& encoder);

  // While the launches run, in this order.
  CopyList copies;
  /// Starts the copies.
  void post(void* native_queue);
  void wait_for_post() const { posted_->wait(); }
  /// Before and after the launches that read so many bytes of weights over the link.
  void begin_fetch(std::size_t size_bytes);
  void end_fetch();
  /// The part reads so many bytes of weights.
  void run_on_cpu(const Part& part, std::size_t size_bytes);

  Rates& rates;

 private:
  Driver& driver_;
  Buffer mailbox_;
  std::size_t taken_bytes_ = 0;
  Buffer& shared_scratch_;  ///< Only while recording.
  Buffer scratch_;
  std::list<Buffer> held_;
  std::shared_ptr<Fence> posted_;
  std::shared_ptr<Fence> fetch_start_;  ///< Null unless it is timed.
  std::shared_ptr<Fence> fetch_end_;
  std::size_t link_bytes_ = 0;
};

}  // namespace ferrule::detail
