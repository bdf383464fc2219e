#include "runtime/metal/command_stream.h"

#include "base/system.h"
#include "ferrule/error.h"
#include "runtime/metal/buffers.h"
#include "runtime/metal/gpu.h"

namespace ferrule::detail::metal {
namespace {

/// The GPU starts on a command buffer only when it is committed, and the system stops a long one.
std::size_t dispatches_per_command_buffer() {
  const char size_class = the_gpu().info.architecture_class.value_or('g');
  return size_class == 'p' ? 20 : size_class == 's' || size_class == 'd' ? 50 : 40;
}

Object require(Object made, const char* what) {
  if (!made) throw BackendError(std::string("Metal could not make ") + what + ".");
  return made;
}

Size size_of(Size3 size) { return {size.x, size.y, size.z}; }

}  // namespace

CommandStream::CommandStream(const ResidencySets& residency)
    : residency_(residency),
      most_dispatches_(dispatches_per_command_buffer()),
      placeholder_(new_shared_buffer(page_size())) {
  const Pool pool;
  open_queue();
}

CommandStream::~CommandStream() {
  if (is_forked_child()) return;
  for (const CompletionPointer& work : running_) work->wait();
}

void CommandStream::open_queue() {
  Object fence = require(Object::adopt(selectors::new_fence(the_gpu().device)), "a fence");
  Object queue =
      require(Object::adopt(selectors::new_command_queue(the_gpu().device)), "a command queue");
  selectors::set_label(queue, to_ns_string("ferrule"));
  current_queue_ = queue.get();
  queue_ = std::move(queue);
  fence_ = std::move(fence);
  attached_sets_ = 0;
  fence_was_updated_ = false;
}

/// The system may refuse all later work of a queue that has faulted.
void CommandStream::replace_queue_after_failure() {
  while (!running_.empty() && running_.front()->has_ended()) {
    if (running_.front()->failure.empty()) {
      running_.pop_front();
      continue;
    }
    for (const CompletionPointer& work : running_) work->wait();
    open_queue();
    running_.clear();
  }
}

Id CommandStream::open_command_buffer() {
  if (!command_buffer_) {
    replace_queue_after_failure();
    command_buffer_ =
        require(Object::retain(selectors::command_buffer(queue_)), "a command buffer");
  }
  return command_buffer_.get();
}

Id CommandStream::open_encoder() {
  if (!encoder_) {
    encoder_ = require(
        Object::retain(selectors::compute_encoder(open_command_buffer(), dispatch_concurrent)),
        "an encoder");
    if (fence_was_updated_) selectors::wait_for_fence(encoder_, fence_.get());
  }
  return encoder_.get();
}

void CommandStream::end_encoder() {
  if (!encoder_) return;
  selectors::update_fence(encoder_, fence_.get());
  selectors::end_encoding(encoder_);
  fence_was_updated_ = true;
  encoder_ = {};
  hazards_.clear();
}

void CommandStream::commit() {
  if (!command_buffer_) return;
  const Pool pool;
  end_encoder();
  attached_sets_ = residency_.attach_to(queue_.get(), attached_sets_);
  Completion::attach(next_, command_buffer_.get());
  selectors::commit(command_buffer_);
  command_buffer_ = {};
  dispatches_ = 0;
  running_.push_back(next_);
  unreported_.push_back(std::exchange(next_, std::make_shared<Completion>()));
}

void CommandStream::bind(Id encoder, const BoundArg& arg, std::size_t slot) const {
  if (arg.size_bytes == 0) return selectors::set_buffer(encoder, placeholder_.get(), 0, slot);
  if (arg.kind == Arg::Kind::Inline)
    return selectors::set_bytes(encoder, arg.address, arg.size_bytes, slot);
  selectors::set_buffer(encoder, static_cast<Id>(arg.native.handle),
                        reinterpret_cast<Address>(arg.address) - arg.native.start, slot);
}

void CommandStream::dispatch(Id pipeline, Size3 grid, Size3 group, std::span<const BoundArg> args) {
  if (dispatches_ == most_dispatches_) commit();
  Id encoder = open_encoder();
  if (hazards_.add(args)) selectors::memory_barrier(encoder, barrier_buffers);
  selectors::set_pipeline(encoder, pipeline);
  for (std::size_t slot = 0; slot < args.size(); ++slot) bind(encoder, args[slot], slot);
  selectors::dispatch_threadgroups(encoder, size_of(grid), size_of(group));
  ++dispatches_;
}

void CommandStream::signal_event(Id event, std::uint64_t value) {
  open_encoder();  // Even an empty one waits for the command buffers before it.
  end_encoder();
  selectors::encode_signal(command_buffer_, event, value);
}

void CommandStream::wait_for_event(Id event, std::uint64_t value) {
  end_encoder();
  selectors::encode_wait(open_command_buffer(), event, value);
  open_encoder();  // Through the fence, it holds later command buffers back too.
}

std::shared_ptr<Fence> CommandStream::fence(Timing timing) {
  require_usable();
  commit();
  const CompletionPointer last = running_.empty() ? nullptr : running_.back();
  if (timing == Timing::Off) {
    timed_ = nullptr;
    return make_fence(last, std::exchange(unreported_, {}), {});
  }
  if (!timed_) {
    timed_ = next_;
    return make_fence(last, {}, {timed_, Moment::Edge::Start});
  }
  const CompletionPointer first = std::exchange(timed_, nullptr);
  // A launch that the host ran itself has committed nothing.
  return make_fence(last, {}, first == next_ ? Moment{first, Moment::Edge::Start} : Moment{last});
}

void CommandStream::finish() {
  commit();
  make_fence(running_.empty() ? nullptr : running_.back(), unreported_, {})->wait();
}

}  // namespace ferrule::detail::metal
