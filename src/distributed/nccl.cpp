// Transfers through NCCL, which are kernels of a CUDA device.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "base/environment.h"
#include "distributed/engines.h"
#include "distributed/nccl_api.h"
#include "ferrule/cuda.h"
#include "runtime/cuda/driver_api.h"
#include "runtime/device_state.h"
#include "runtime/process/shared_library.h"

namespace ferrule::detail {
namespace {

using Clock = std::chrono::steady_clock;

const NcclApi& nccl() { return Loaded<NcclApi>::get(); }

static_assert(static_cast<int>(ReduceOp::Max) == 2 && static_cast<int>(ReduceOp::Min) == 3);

std::string describe(int result) {
  return fmt::format("NCCL failed: {}. {}", nccl().error_string(result),
                     nccl().last_error(nullptr));
}

/// Ends the job if NCCL reports a broken connection, or makes no progress. Its kernels would wait
/// for ever for a process that has gone, and they hold up the GPU's whole queue.
class Watchdog {
 public:
  static Watchdog& of(const Device& device) {
    if (instance == nullptr) instance = new Watchdog(device);
    return *instance;
  }

  /// Makes a call of NCCL's, which may wait for the other processes.
  template <typename Call>
  void watch(std::string_view name, const Call& call) {
    const cuda::ContextScope scope(static_cast<cuda::CUcontext>(device_.native_handle()));
    ++calls_;
    const int result = call();
    ++calls_;
    if (result != 0) throw BackendError(fmt::format("{}: {}", name, describe(result)));
  }

  void add(NcclApi::Handle handle) {
    const std::lock_guard lock(mutex_);
    handles_.push_back(handle);
  }

  /// Stops watching, since the others may work on for long, and gives up the communicators.
  void leave() {
    const std::lock_guard lock(mutex_);
    has_left_ = true;
    const cuda::ContextScope scope(static_cast<cuda::CUcontext>(device_.native_handle()));
    for (; !handles_.empty(); handles_.pop_back()) nccl().destroy(handles_.back());
  }

  static inline Watchdog* instance = nullptr;

 private:
  explicit Watchdog(const Device& device) : device_(device), patience_(timeout()) {
    std::thread([this] {
      for (;;) {
        std::this_thread::sleep_for(std::chrono::seconds(1));
        look();
      }
    }).detach();
  }

  void look() {
    const std::lock_guard lock(mutex_);
    if (has_left_) return;
    for (const NcclApi::Handle handle : handles_) {
      int result = 0;
      nccl().async_error(handle, &result);
      if (result != 0 && result != NcclApi::in_progress) end_job(describe(result));
    }
    if (!is_stalled()) last_progress_ = Clock::now();
    if (Clock::now() - last_progress_ < patience_) return;
    end_job(fmt::format(
        "NCCL has waited {} s for another process, which has ended or evaluates other collectives. "
        "{} sets that time.",
        patience_.count(), timeout_variable));
  }

  /// Whether the host is in the call that it was in, or the GPU is short of the calls seen before.
  bool is_stalled() {
    try {
      if (fence_ && !fence_->passed()) return true;
      const std::uint64_t calls = calls_;
      if (std::exchange(calls_seen_, calls) == calls) return calls % 2 != 0;
      fence_ = device_.state().driver->fence(Timing::Off);
    } catch (const Error&) {  // The program is told of a lost GPU by its own work.
    }
    return false;
  }

  const Device& device_;
  const std::chrono::seconds patience_;
  std::atomic<std::uint64_t> calls_{0};  ///< Odd during a call.
  std::mutex mutex_;                     ///< Guards the rest.
  std::vector<NcclApi::Handle> handles_;
  bool has_left_ = false;
  std::uint64_t calls_seen_ = 0;
  std::shared_ptr<Fence> fence_;
  Clock::time_point last_progress_ = Clock::now();
};

/// The stream of the transfers that run beside the GPU's queue. All communicators share it, so that
/// every process runs their transfers in one order, as NCCL requires.
class SideStream {
 public:
  static SideStream& of(const Device& device) {
    static auto* const instance = new SideStream(device);
    return *instance;
  }

  /// The stream, once it waits for the work that is queued now.
  cuda::CUstream fork(Buffer memory) {
    order(main_, side_);
    held_.push_back(std::move(memory));
    return side_;
  }

  /// The queue's stream, once it waits for the transfers that were started.
  cuda::CUstream join() {
    if (!held_.empty()) order(side_, main_);
    held_.clear();
    return main_;
  }

 private:
  explicit SideStream(const Device& device)
      : context_(static_cast<cuda::CUcontext>(device.native_handle())),
        main_(static_cast<cuda::CUstream>(device.native_queue())) {
    const cuda::ContextScope scope(context_);
    cuda::check(cuda::api().cuStreamCreate(&side_, cuda::stream_non_blocking), "make a stream");
    cuda::check(cuda::api().cuEventCreate(&event_, cuda::event_disable_timing), "make an event");
  }

  /// A wait is for the event as it was last recorded, so one event serves for all.
  void order(cuda::CUstream earlier, cuda::CUstream later) {
    const cuda::ContextScope scope(context_);
    cuda::check(cuda::api().cuEventRecord(event_, earlier), "record an event");
    cuda::check(cuda::api().cuStreamWaitEvent(later, event_, 0), "order two streams");
  }

  cuda::CUcontext context_;
  cuda::CUstream main_;
  cuda::CUstream side_ = nullptr;
  cuda::CUevent event_ = nullptr;
  std::vector<Buffer> held_;
};

class NcclCommunicator final : public Communicator {
 public:
  static Communicator& adopt(NcclApi::Handle handle, const Device& gpu) {
    int its_rank = 0;
    int its_size = 0;
    Watchdog& watchdog = Watchdog::of(gpu);
    watchdog.watch("distributed", [&] { return nccl().rank(handle, &its_rank); });
    watchdog.watch("distributed", [&] { return nccl().size(handle, &its_size); });
    watchdog.add(handle);
    return *new NcclCommunicator(handle, its_rank, its_size, gpu);
  }

  void run(const Transfer& transfer) override { enqueue(transfer, streams_.join()); }

  void start(const Transfer& transfer, Buffer memory) override {
    enqueue(transfer, streams_.fork(std::move(memory)));
  }

  std::string run_on_host(Transfer transfer, std::string_view source) override {
    std::string received(source.size() * (transfer.pattern == Pattern::AllGather ? size : 1), '\0');
    auto* on_host = static_cast<char*>(notes_.contents());
    auto* on_gpu = static_cast<char*>(notes_.native_handle());
    std::memcpy(on_host, source.data(), source.size());
    transfer.count = static_cast<std::int64_t>(source.size());
    transfer.source = on_gpu;
    transfer.destination = on_gpu + most_host_bytes;
    run(transfer);
    gpu_.state().driver->fence(Timing::Off)->wait();
    std::memcpy(received.data(), on_host + most_host_bytes, received.size());
    return received;
  }

  Communicator& split(int color, int key) override {
    streams_.join();
    gpu_.state().driver->fence(Timing::Off)->wait();  // NCCL wants nothing outstanding.
    NcclApi::Handle part = nullptr;
    watchdog_.watch("split", [&] { return nccl().split(handle_, color, key, &part, nullptr); });
    return adopt(part, gpu_);
  }

 private:
  NcclCommunicator(NcclApi::Handle handle, int its_rank, int its_size, const Device& gpu)
      : Communicator(its_rank, its_size, gpu.id()),
        handle_(handle),
        gpu_(gpu),
        watchdog_(Watchdog::of(gpu)),
        streams_(SideStream::of(gpu)),
        notes_(gpu.alloc_shared(most_host_bytes * (its_size + 1))) {}

  void enqueue(const Transfer& t, cuda::CUstream stream) {
    const auto type = static_cast<int>(std::find(nccl_types.begin(), nccl_types.end(), t.dtype) -
                                       nccl_types.begin());
    const auto op = static_cast<int>(t.op);
    const auto count = static_cast<std::size_t>(t.count);
    watchdog_.watch(t.name, [&] {
      switch (t.pattern) {
        case Pattern::AllReduce:
          return nccl().all_reduce(t.source, t.destination, count, type, op, handle_, stream);
        case Pattern::AllGather:
          return nccl().all_gather(t.source, t.destination, count, type, handle_, stream);
        case Pattern::ReduceScatter:
          return nccl().reduce_scatter(t.source, t.destination, count, type, op, handle_, stream);
        case Pattern::Send: return nccl().send(t.source, count, type, t.peer, handle_, stream);
        case Pattern::Receive: break;
      }
      return nccl().receive(t.destination, count, type, t.peer, handle_, stream);
    });
  }

  const NcclApi::Handle handle_;
  const Device& gpu_;
  Watchdog& watchdog_;
  SideStream& streams_;
  Buffer notes_;  ///< For `run_on_host`: what is sent, and then what is received.
};

NcclApi::Id new_id(const Device& gpu) {
  NcclApi::Id id{};
  Watchdog::of(gpu).watch("distributed.init", [&] { return nccl().new_id(&id); });
  return id;
}

Communicator& join(const NcclApi::Id& id, int rank, int size, const Device& gpu) {
  NcclApi::Handle handle = nullptr;
  Watchdog::of(gpu).watch("distributed.init", [&] { return nccl().join(&handle, size, id, rank); });
  return NcclCommunicator::adopt(handle, gpu);
}

/// While NCCL_COMM_ID is an address, every process gets the same id, and rank 0 listens there. It
/// is set only that long, since it would also lead other users of NCCL to that address.
class MeetingPlace {
 public:
  explicit MeetingPlace(const Launcher& launcher) : is_ours_(!environment_text(variable)) {
    if (!is_ours_) return;
    const std::optional<std::string> host = environment_text("MASTER_ADDR");
    const std::optional<int> port = environment_integer("MASTER_PORT", 1, 65534);
    if (!host || !port) {
      throw BackendError(fmt::format(
          "distributed.init: {} is {}, but MASTER_ADDR and MASTER_PORT do not say where rank 0 is.",
          launcher.size_variable, launcher.size));
    }
    const bool needs_brackets = host->find(':') != std::string::npos && !host->starts_with('[');
    // torchrun itself listens on MASTER_PORT.
    const std::string address =
        fmt::format("{}:{}", needs_brackets ? "[" + *host + "]" : *host, *port + 1);
    setenv(variable, address.c_str(), 1);
  }
  MeetingPlace(const MeetingPlace&) = delete;
  MeetingPlace& operator=(const MeetingPlace&) = delete;
  ~MeetingPlace() {
    if (is_ours_) unsetenv(variable);
  }

 private:
  static constexpr const char* variable = "NCCL_COMM_ID";
  bool is_ours_;
};

}  // namespace

EngineStatus nccl_status() {
  constexpr std::string_view remedy = "pip install 'ferrule[cuda]'";
  if (const std::string reason = ferrule::cuda::unavailable_reason(); !reason.empty())
    return {false, fmt::format("{}. It needs an NVIDIA GPU, and {}", reason, remedy)};
  const NcclApi* api = Loaded<NcclApi>::find();
  if (api == nullptr) return {false, fmt::format("{}. Run {}", Loaded<NcclApi>::failure(), remedy)};
  return {true, fmt::format("{}.{}.{}, {}", api->version / 10000, api->version / 100 % 100,
                            api->version % 100, api->path)};
}

Communicator& join_nccl(Communicator& others, DeviceId device) {
  const Device& gpu = Device::get(device);
  NcclApi::Id id = others.rank == 0 ? new_id(gpu) : NcclApi::Id{};
  const std::string all =
      others.gather_on_host("distributed.init", {id.bytes.data(), id.bytes.size()});
  all.copy(id.bytes.data(), id.bytes.size());
  return join(id, others.rank, others.size, gpu);
}

Communicator& join_nccl(const std::optional<Launcher>& launcher, DeviceId device) {
  const Device& gpu = Device::get(device);
  if (!launcher) return join(new_id(gpu), 0, 1, gpu);
  const MeetingPlace place(*launcher);
  return join(new_id(gpu), launcher->rank.value(), launcher->size, gpu);
}

void leave_nccl() {
  if (Watchdog::instance != nullptr) Watchdog::instance->leave();
}

}  // namespace ferrule::detail
