#include "runtime/cuda/replay.h"

#include <algorithm>
#include <cstring>
#include <typeinfo>
#include <vector>

#include "base/counters.h"
#include "base/environment.h"
#include "runtime/cuda/module_kernel.h"

namespace ferrule::detail::cuda {
namespace {

// Measured on an H200.
constexpr std::size_t fewest_kernels = 8;
constexpr std::size_t fewest_with_library_calls = 4;
/// Making a graph costs about as much as launching its kernels twice.
constexpr int sightings_before_graph = 3;
constexpr std::size_t most_sequences = 256;

/// The others call a library.
bool is_compiled(const Launch& launch) { return typeid(*launch.kernel) == typeid(ModuleKernel); }

const ModuleKernel& kernel_of(const Launch& launch) {
  return static_cast<const ModuleKernel&>(*launch.kernel);
}

/// Overwrites `known` with all that a launch gives its kernel, and says whether that changed it.
bool remember(const Launch& launch, std::vector<std::byte>& known) {
  std::size_t at = 0;
  bool has_changed = false;
  const auto put = [&](const void* data, std::size_t size_bytes) {
    if (known.size() < at + size_bytes || std::memcmp(known.data() + at, data, size_bytes) != 0) {
      known.resize(std::max(known.size(), at + size_bytes));
      std::memcpy(known.data() + at, data, size_bytes);
      has_changed = true;
    }
    at += size_bytes;
  };
  put(&launch.grid, sizeof(Size3));
  put(&launch.group, sizeof(Size3));
  for (const BoundArg& arg : launch.args)
    arg.kind == Arg::Kind::Inline ? put(arg.address, arg.size_bytes)
                                  : put(static_cast<const void*>(&arg.address), sizeof(void*));
  return has_changed;
}

class Chain {
 public:
  explicit Chain(CUcontext context) : context_(context) {}
  Chain(const Chain&) = delete;
  Chain& operator=(const Chain&) = delete;
  /// The driver lets a graph that is running finish.
  ~Chain() {
    release_in(context_, [&] {
      if (exec_ != nullptr) api().cuGraphExecDestroy(exec_);
      if (graph_ != nullptr) api().cuGraphDestroy(graph_);
    });
  }

  bool launch(std::span<const Launch> launches, CUstream stream) {
    return (exec_ == nullptr ? build(launches) : patch(launches)) &&
           granted(api().cuGraphLaunch(exec_, stream));
  }

 private:
  bool build(std::span<const Launch> launches) {
    if (!granted(api().cuGraphCreate(&graph_, 0))) return false;
    nodes_.resize(launches.size());
    arguments_.resize(launches.size());
    for (std::size_t i = 0; i < launches.size(); ++i) {
      const ModuleKernel& kernel = kernel_of(launches[i]);
      const CUDA_KERNEL_NODE_PARAMS node = kernel.node_for(launches[i], parameters_);
      remember(launches[i], arguments_[i]);
      // See Note [Dependent launch].
      const CUgraphEdgeData edge =
          kernel.start() == Start::Early
              ? CUgraphEdgeData{CUgraphEdgeData::programmatic, 0, CUgraphEdgeData::programmatic}
              : CUgraphEdgeData{};
      if (!granted(api().cuGraphAddKernelNode(&nodes_[i], graph_, nullptr, 0, &node)) ||
          (i > 0 &&
           !granted(api().cuGraphAddDependencies(graph_, &nodes_[i - 1], &nodes_[i], &edge, 1))))
        return false;
    }
    return granted(api().cuGraphInstantiateWithFlags(&exec_, graph_, 0));
  }

  /// Launches that are waiting to run keep the arguments that they had.
  bool patch(std::span<const Launch> launches) {
    for (std::size_t i = 0; i < launches.size(); ++i) {
      if (!remember(launches[i], arguments_[i])) continue;
      const CUDA_KERNEL_NODE_PARAMS node =
          kernel_of(launches[i]).node_for(launches[i], parameters_);
      if (!granted(api().cuGraphExecKernelNodeSetParams(exec_, nodes_[i], &node))) return false;
    }
    return true;
  }

  CUcontext context_;
  CUgraph graph_ = nullptr;
  CUgraphExec exec_ = nullptr;
  std::vector<CUgraphNode> nodes_;
  std::vector<std::vector<std::byte>> arguments_;
  ModuleKernel::Parameters parameters_{};
};

}  // namespace

struct Replayer::Sequence {
  std::vector<std::shared_ptr<const Kernel>> kernels;
  std::unique_ptr<Chain> chain;
  std::int64_t sightings = 0;
  bool is_refused = false;
};

Replayer::Replayer(CUcontext context, CUstream stream, CUstream capture_stream)
    : context_(context),
      stream_(stream),
      is_on_(api().cuGraphAddDependencies != nullptr && environment_flag("FERRULE_REPLAY", true)),
      sequences_(most_sequences),
      captured_(context, capture_stream) {}

void Replayer::run(std::span<const Launch> launches) {
  if (is_on_ && launches.size() >= fewest_with_library_calls &&
      !std::all_of(launches.begin(), launches.end(), is_compiled) &&
      captured_.replay(launches, stream_))
    return graph_replays.add();
  while (!launches.empty()) {
    const std::size_t compiled =
        std::find_if_not(launches.begin(), launches.end(), is_compiled) - launches.begin();
    const std::span<const Launch> some = launches.first(std::max<std::size_t>(compiled, 1));
    if (!is_on_ || compiled < fewest_kernels || !replay(some)) {
      for (const Launch& launch : some) launch.kernel->launch(launch, stream_);
    }
    launches = launches.subspan(some.size());
  }
}

bool Replayer::replay(std::span<const Launch> launches) {
  std::uint64_t hash = 0;
  for (const Launch& launch : launches)
    hash =
        (hash ^ hash >> 29 ^ reinterpret_cast<std::uintptr_t>(launch.kernel)) * 0x9e3779b97f4a7c15;
  const std::shared_ptr<Sequence> sequence = sequences_.get(hash, [&] {
    auto made = std::make_shared<Sequence>();
    for (const Launch& launch : launches)
      made->kernels.push_back(launch.kernel->shared_from_this());
    return made;
  });
  const auto is_same = [](const Launch& launch, const auto& kernel) {
    return launch.kernel == kernel.get();
  };
  if (sequence->is_refused ||
      !std::equal(launches.begin(), launches.end(), sequence->kernels.begin(),
                  sequence->kernels.end(), is_same) ||
      ++sequence->sightings < sightings_before_graph)
    return false;
  if (!sequence->chain) sequence->chain = std::make_unique<Chain>(context_);
  if (sequence->chain->launch(launches, stream_)) {
    graph_replays.add();
    return true;
  }
  debug_log("CUDA refused a graph, so its kernels are launched one by one");
  sequence->is_refused = true;
  sequence->chain.reset();
  return false;
}

}  // namespace ferrule::detail::cuda
