#include "kernels/hybrid/exchange.h"

#include "base/counters.h"
#include "base/sizes.h"
#include "ferrule/error.h"
#include "runtime/device_state.h"
#include "runtime/profile/capture.h"

namespace ferrule::detail {
namespace {

Buffer allocate_mailbox(const Device& device, std::size_t size_bytes) {
  const Buffer host = Device::cpu().state().allocator.allocate_locked(
      {.size_bytes = size_bytes, .label = {"a matmul on the host"}}, device.state().driver);
  return host ? share_with(device, host) : device.alloc_shared(size_bytes);
}

/// Its launches do not go through the CPU's queue, where earlier work may wait for this GPU.
class CpuEncoder final : public Encoder {
 public:
  explicit CpuEncoder(std::function<Buffer(const Request&)> find_scratch)
      : Encoder(Device::cpu()), find_scratch_(std::move(find_scratch)) {}

  void run() {
    seal(recording());
    device().state().driver->run(recording().launches);
  }

 private:
  Buffer allocate(const Request& request) override { return find_scratch_(request); }

  std::function<Buffer(const Request&)> find_scratch_;
};

}  // namespace

Address address_of(const Location& location) {
  return address_of(*location.buffer, location.offset);
}

Exchange::Exchange(const Device& device, std::size_t mailbox_bytes, Rates& its_rates,
                   Buffer& scratch)
    : copies(device),
      rates(its_rates),
      driver_(*device.state().driver),
      mailbox_(allocate_mailbox(device, mailbox_bytes)),
      shared_scratch_(scratch) {}

Location Exchange::hold(const Location& location) {
  Location held = location;
  if (location.buffer != nullptr) held.buffer = &held_.emplace_back(*location.buffer);
  return held;
}

Location Exchange::take(std::size_t size_bytes) {
  return {&mailbox_, std::exchange(taken_bytes_, taken_bytes_ + round_up(size_bytes, alignment))};
}

void Exchange::prepare(const Part& largest) {
  CpuEncoder encoder([&](const Request& request) {
    if (!shared_scratch_ || shared_scratch_.size() < request.size_bytes) {
      shared_scratch_ = Device::cpu().state().allocator.allocate(
          {.size_bytes = request.size_bytes, .label = request.label});
    }
    return scratch_ = shared_scratch_;
  });
  largest(encoder);
}

void Exchange::record(Encoder& encoder, std::string name, std::span<const Arg> args, Work work,
                      std::function<void(void*)> run) {
  const auto launch = [self = shared_from_this(), run = std::move(run)](
                          const Launch& /*launch*/, void* native_queue) { run(native_queue); };
  encoder.commands().dispatch(function_pipeline(std::move(name), {encoder.device().id()}, launch),
                              {}, {}, args, work);
}

void Exchange::finish_recording(Encoder& encoder) {
  encoder.bind_every_time();
  encoder.commands().on_completion([self = shared_from_this()](const std::exception_ptr& error) {
    if (error || !self->fetch_end_) return;
    try {
      self->rates.link.add(self->link_bytes_, self->fetch_end_->seconds_since(*self->fetch_start_));
    } catch (const BackendError&) {  // Later work meets it again.
    }
  });
  host_matmuls.add();
}

void Exchange::post(void* native_queue) {
  copies.start(native_queue);
  posted_ = driver_.fence(Timing::Off);
}

void Exchange::begin_fetch(std::size_t size_bytes) {
  link_bytes_ = size_bytes;
  bytes_fetched.add(size_bytes);
  if (size_bytes != 0 && rates.link.wants_sample()) fetch_start_ = driver_.fence(Timing::On);
}

void Exchange::end_fetch() {
  if (fetch_start_) fetch_end_ = driver_.fence(Timing::On);
}

void Exchange::run_on_cpu(const Part& part, std::size_t size_bytes) {
  if (size_bytes == 0 && link_bytes_ != 0) rates.cpu.pass_over();
  if (size_bytes == 0) return;
  if (link_bytes_ == 0) rates.link.pass_over();
  // The allocator could wait for the queue that this thread is holding up.
  CpuEncoder encoder([&](const Request& request) {
    if (scratch_ && request.size_bytes <= scratch_.size()) return scratch_;
    void* const more = ::operator new (request.size_bytes, std::align_val_t{alignment});
    return Device::cpu().wrap(more, request.size_bytes,
                              [more] { ::operator delete (more, std::align_val_t{alignment}); });
  });
  part(encoder);
  wait_for_post();
  const double start = host_seconds();
  encoder.run();
  rates.cpu.add(size_bytes, host_seconds() - start);
}

}  // namespace ferrule::detail
