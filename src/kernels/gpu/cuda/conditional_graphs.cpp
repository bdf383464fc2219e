// Loops and branches that the device decides on, as CUDA's conditional graph nodes.
#include <chrono>
#include <thread>

#include "base/cancellation.h"
#include "base/counters.h"
#include "base/environment.h"
#include "base/recent_cache.h"
#include "ferrule/error.h"
#include "kernels/control/control.h"
#include "runtime/cuda/conditional_api.h"
#include "runtime/device_state.h"
#include "runtime/process/shared_library.h"

namespace ferrule::detail {
namespace {

using namespace cuda;

/// What a launch of the one kernel does. The first three are the tests.
enum class Task : std::int32_t { While, If, Unless, Stop, Resume };

constexpr std::string_view decide_source = R"(
extern "C" __device__ void cudaGraphSetConditional(unsigned long long handle, unsigned value);
__device__ volatile int is_stopped;

extern "C" __global__ void ferrule_decide(const bool* flags, unsigned long long count,
                                          unsigned long long handle, int task) {
  if (task >= 3) {
    is_stopped = task == 3;
    return;
  }
  bool found = false;
  for (unsigned long long i = threadIdx.x; i < count; i += blockDim.x) found |= flags[i];
  found = __syncthreads_or(found);
  if (threadIdx.x == 0) cudaGraphSetConditional(handle, found != (task == 2) && !is_stopped);
}
)";

const ConditionalApi& conditionals() { return Loaded<ConditionalApi>::get(); }

/// A stream for a short while, with the context current.
class Stream {
 public:
  Stream() { check(api().cuStreamCreate(&stream_, stream_non_blocking), "make a stream"); }
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream() { api().cuStreamDestroy(stream_); }

  [[nodiscard]] CUstream get() const { return stream_; }

 private:
  CUstream stream_ = nullptr;
};

void record_into(CUgraph graph, const ConditionalGraphs::Body& body) {
  const Stream stream;
  check(conditionals().cuStreamBeginCaptureToGraph(stream.get(), graph, nullptr, nullptr, 0,
                                                   capture_relaxed),
        "record a graph");
  CUgraph same = nullptr;
  try {
    body(stream.get());
  } catch (...) {
    api().cuStreamEndCapture(stream.get(), &same);
    throw;
  }
  check(api().cuStreamEndCapture(stream.get(), &same), "record a graph");
}

class CudaConditionalGraphs final : public ConditionalGraphs {
 public:
  explicit CudaConditionalGraphs(const Device& device)
      : context_(static_cast<CUcontext>(device.state().driver->native_handle())),
        decide_(device.pipeline_from_source("ferrule_decide",
                                            [] { return std::string(decide_source); })) {}

  void add(void* stream, Test test, const BoundArg& flags, std::size_t flag_count,
           const Body& body) const override {
    auto* const outer = static_cast<CUstream>(stream);
    CUgraph graph = nullptr;
    const CUgraphNode* before = nullptr;
    std::size_t before_count = 0;
    const auto look = [&] {
      int status = 0;
      check(conditionals().cuStreamGetCaptureInfo(outer, &status, nullptr, &graph, &before,
                                                  &before_count),
            "look at a graph");
    };
    CUgraphNodeParams parameters{.context = context_};
    if (test == Test::While) parameters.conditional = CUgraphNodeParams::Conditional::While;
    look();
    check(conditionals().cuGraphConditionalHandleCreate(&parameters.handle, graph, context_, 0, 0),
          "make a condition");
    launch(outer, static_cast<Task>(test), flags, flag_count, parameters.handle);
    look();
    CUgraphNode node = nullptr;
    check(conditionals().cuGraphAddNode(&node, graph, before, before_count, &parameters),
          "add a conditional node");
    check(
        conditionals().cuStreamUpdateCaptureDependencies(outer, &node, 1, set_capture_dependencies),
        "add a conditional node");
    record_into(parameters.bodies[0], [&](void* inner) {
      body(inner);
      if (test == Test::While) launch(inner, Task::While, flags, flag_count, parameters.handle);
    });
  }

  bool run(void* stream, const std::vector<void*>& key, const Body& body) override {
    if (is_refused_) return false;
    Executable executable;
    try {
      executable = executables_.get(key, [&] { return instantiate(body); });
    } catch (const Error& error) {
      require_usable();
      debug_log(std::string(error.what()) + ", so the host decides when a loop ends");
      is_refused_ = true;
      return false;
    }
    check(api().cuGraphLaunch(executable.get(), static_cast<CUstream>(stream)), "start a loop");
    graph_replays.add();
    await(static_cast<CUstream>(stream));
    return true;
  }

 private:
  using Executable = std::shared_ptr<CUgraphExec_st>;

  void launch(void* stream, Task task, const BoundArg& flags = {nullptr, 0, Arg::Kind::Read},
              std::uint64_t count = 0, CUgraphConditionalHandle handle = 0) const {
    const BoundArg args[] = {flags,
                             {&count, sizeof(count), Arg::Kind::Inline},
                             {&handle, sizeof(handle), Arg::Kind::Inline},
                             {&task, sizeof(task), Arg::Kind::Inline}};
    const Kernel& kernel = *decide_.kernel();
    kernel.launch({&kernel, {}, {count > 32 ? 1024U : 32U}, args, {}}, stream);
  }

  [[nodiscard]] Executable instantiate(const Body& body) const {
    CUgraph graph = nullptr;
    check(api().cuGraphCreate(&graph, 0), "make a graph");
    // A capture that fails frees its graph.
    record_into(graph, body);
    CUgraphExec made = nullptr;
    const CUresult result = api().cuGraphInstantiateWithFlags(&made, graph, 0);
    api().cuGraphDestroy(graph);
    check(result, "instantiate a loop's graph");
    return {made, [context = context_](CUgraphExec old) {
              release_in(context, [&] { api().cuGraphExecDestroy(old); });
            }};
  }

  void await(CUstream stream) const {
    using namespace std::chrono_literals;
    const auto start = std::chrono::steady_clock::now();
    const Cancellation* cancellation = current_cancellation();
    CUresult result = CUresult::NotReady;
    while ((result = api().cuStreamQuery(stream)) == CUresult::NotReady) {
      if (cancellation != nullptr && cancellation->is_requested) stop(stream);
      const auto waited = std::chrono::steady_clock::now() - start;
      if (waited > 2ms)
        std::this_thread::sleep_for(std::min<decltype(waited / 64)>(waited / 64, 1ms));
    }
    check(result, "run a loop");
  }

  /// Throws, once the graph has ended.
  void stop(CUstream stream) const {
    const Stream beside;
    launch(beside.get(), Task::Stop);
    check(api().cuStreamSynchronize(beside.get()), "stop a loop");
    launch(stream, Task::Resume);
    check(api().cuStreamSynchronize(stream), "stop a loop");
    cancellation_point();
  }

  CUcontext context_;
  Pipeline decide_;
  /// By the addresses that they were recorded with, which an allocator soon hands out again.
  RecentCache<std::vector<void*>, Executable> executables_{4};
  bool is_refused_ = false;
};

}  // namespace

std::unique_ptr<ConditionalGraphs> make_conditional_graphs(const Device& device) {
  if (!environment_flag("FERRULE_REPLAY", true) || Loaded<ConditionalApi>::find() == nullptr)
    return nullptr;
  try {
    return std::make_unique<CudaConditionalGraphs>(device);
  } catch (const PipelineError&) {  // NVRTC is older than the driver.
    return nullptr;
  }
}

}  // namespace ferrule::detail
