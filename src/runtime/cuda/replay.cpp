#include "runtime/cuda/replay.h"

#include <algorithm>
#include <cstring>
#include <string_view>
#include <typeinfo>

#include "base/counters.h"
#include "base/environment.h"
#include "ferrule/error.h"
#include "runtime/cuda/module_kernel.h"

namespace ferrule::detail::cuda {
namespace {

// Measured on an H200.
constexpr std::size_t fewest_kernels = 8;
constexpr std::size_t fewest_with_library_calls = 4;
/// Making a graph costs about as much as launching its kernels twice.
constexpr int sightings_before_graph = 3;
constexpr std::size_t most_graphs = 512;
constexpr std::size_t most_sighted = 4096;

/// The others call a library.
bool is_compiled(const Launch& launch) { return typeid(*launch.kernel) == typeid(ModuleKernel); }
bool only_enqueues(const Launch& launch) { return launch.kernel->traits().only_enqueues; }

/// Calls `visit` with the bytes of all that a launch gives its kernel.
template <typename Visit>
void for_each_argument(const Launch& launch, const Visit& visit) {
  const auto give = [&](const void* data, std::size_t size_bytes) {
    visit(std::string_view(static_cast<const char*>(data), size_bytes));
  };
  give(&launch.grid, sizeof(Size3));
  give(&launch.group, sizeof(Size3));
  for (const BoundArg& arg : launch.args)
    arg.kind == Arg::Kind::Inline ? give(arg.address, arg.size_bytes)
                                  : give(static_cast<const void*>(&arg.address), sizeof(void*));
}

std::uint64_t name_of(std::span<const Launch> launches) {
  std::uint64_t hash = 0;
  const auto mix = [&](std::uint64_t word) {
    hash = (hash ^ hash >> 29 ^ word) * 0x9e3779b97f4a7c15;
  };
  for (const Launch& launch : launches) {
    mix(reinterpret_cast<std::uintptr_t>(launch.kernel));
    if (is_compiled(launch)) continue;
    for_each_argument(launch,
                      [&](std::string_view bytes) { mix(std::hash<std::string_view>{}(bytes)); });
  }
  return hash ^ hash >> 32;
}

/// Calls `first` for each longest run of launches that `belongs`, and `second` for those between.
template <typename First, typename Second>
void for_each_run(std::span<const Launch> launches, bool (*belongs)(const Launch&),
                  const First& first, const Second& second) {
  while (!launches.empty()) {
    const auto count =
        static_cast<std::size_t>(std::ranges::find_if_not(launches, belongs) - launches.begin());
    count != 0 ? first(launches.first(count)) : second(launches.first(1));
    launches = launches.subspan(std::max<std::size_t>(count, 1));
  }
}

}  // namespace

class Replayer::Graph {
 public:
  Graph(CUcontext context, CUstream capture_stream, std::span<const Launch> launches)
      : context_(context) {
    if (!granted(api().cuStreamBeginCapture(capture_stream, capture_relaxed))) return;
    bool is_whole = true;
    try {
      for (const Launch& launch : launches) add(launch, capture_stream);
    } catch (const Error&) {  // If it matters, the ordinary launch meets it again.
      is_whole = false;
    }
    if (api().cuStreamEndCapture(capture_stream, &graph_) != CUresult::Success || !is_whole ||
        api().cuGraphInstantiateWithFlags(&exec_, graph_, 0) != CUresult::Success) {
      exec_ = nullptr;
      debug_log("CUDA refused a graph, so its kernels are launched one by one");
    }
  }
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  /// The driver lets a graph that is running finish.
  ~Graph() {
    release_in(context_, [&] {
      if (exec_ != nullptr) api().cuGraphExecDestroy(exec_);
      if (graph_ != nullptr) api().cuGraphDestroy(graph_);
    });
  }

  /// Launches that are waiting to run keep the arguments that they had.
  bool launch(std::span<const Launch> launches, CUstream stream) {
    return exec_ != nullptr &&
           std::equal(launches.begin(), launches.end(), calls_.begin(), calls_.end(),
                      [&](const Launch& launch, Call& call) { return patch(call, launch); }) &&
           granted(api().cuGraphLaunch(exec_, stream));
  }

 private:
  struct Call {
    [[nodiscard]] bool has_arguments_of(const Launch& launch) const {
      std::string_view rest = arguments;
      bool is_equal = true;
      for_each_argument(launch, [&](std::string_view bytes) {
        is_equal = is_equal && rest.starts_with(bytes);
        if (is_equal) rest.remove_prefix(bytes.size());
      });
      return is_equal && rest.empty();
    }
    void take_arguments_of(const Launch& launch) {
      arguments.clear();
      for_each_argument(launch, [&](std::string_view bytes) { arguments += bytes; });
    }

    std::shared_ptr<const Kernel> kernel;  ///< Held, so that no other gets its address.
    CUgraphNode node = nullptr;            ///< Null if it cannot be patched.
    std::string arguments = {};
  };

  void add(const Launch& launch, CUstream stream) {
    launch.kernel->launch(launch, stream);
    Call& call = calls_.emplace_back(Call{launch.kernel->shared_from_this()});
    call.take_arguments_of(launch);
    if (!is_compiled(launch)) return;
    int status = 0;
    const CUgraphNode* last = nullptr;
    const CUgraphEdgeData* edges = nullptr;
    std::size_t count = 0;
    check(api().cuStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &last, &edges, &count),
          "capture a graph");
    if (count == 1) call.node = *last;
  }

  bool patch(Call& call, const Launch& launch) {
    if (launch.kernel != call.kernel.get()) return false;
    if (call.has_arguments_of(launch)) return true;
    if (call.node == nullptr) return false;
    const CUDA_KERNEL_NODE_PARAMS node =
        static_cast<const ModuleKernel&>(*launch.kernel).node_for(launch, parameters_);
    if (!granted(api().cuGraphExecKernelNodeSetParams(exec_, call.node, &node))) return false;
    call.take_arguments_of(launch);
    return true;
  }

  CUcontext context_;
  CUgraph graph_ = nullptr;
  CUgraphExec exec_ = nullptr;  ///< Null if CUDA refused.
  std::vector<Call> calls_;
  ModuleKernel::Parameters parameters_{};
};

Replayer::Replayer(CUcontext context, CUstream stream, CUstream capture_stream)
    : context_(context),
      stream_(stream),
      capture_stream_(capture_stream),
      is_on_(api().cuStreamGetCaptureInfo != nullptr && environment_flag("FERRULE_REPLAY", true)),
      sightings_(most_sighted),
      graphs_(most_graphs) {}

void Replayer::run(std::span<const Launch> launches) {
  if (!is_on_ || launches.size() < fewest_with_library_calls) return run_directly(launches);
  for_each_run(
      launches, only_enqueues, [&](auto some) { run_enqueuers(some); },
      [&](auto other) { run_directly(other); });
}

void Replayer::run_enqueuers(std::span<const Launch> launches) {
  if (launches.size() >= fewest_with_library_calls && !std::ranges::all_of(launches, is_compiled) &&
      replay(launches))
    return;
  const auto run_compiled = [&](std::span<const Launch> some) {
    if (some.size() < fewest_kernels || !replay(some)) run_directly(some);
  };
  for_each_run(launches, is_compiled, run_compiled, [&](auto call) { run_directly(call); });
}

void Replayer::run_directly(std::span<const Launch> launches) const {
  for (const Launch& launch : launches) launch.kernel->launch(launch, stream_);
}

bool Replayer::replay(std::span<const Launch> launches) {
  const std::uint64_t hash = name_of(launches);
  std::shared_ptr<Graph> graph = graphs_.find(hash).value_or(nullptr);
  if (!graph) {
    Sightings& seen = sightings_[hash % most_sighted];
    if (seen.hash != hash) seen = {hash, 0};
    if (++seen.count < sightings_before_graph) return false;
    seen = {};
    graph = graphs_.get(
        hash, [&] { return std::make_shared<Graph>(context_, capture_stream_, launches); });
  }
  if (!graph->launch(launches, stream_)) return false;
  graph_replays.add();
  return true;
}

}  // namespace ferrule::detail::cuda
