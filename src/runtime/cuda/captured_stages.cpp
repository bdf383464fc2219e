#include "runtime/cuda/captured_stages.h"

#include <algorithm>

#include "base/environment.h"
#include "ferrule/error.h"

namespace ferrule::detail::cuda {
namespace {

constexpr std::size_t slot_count = 2048;
constexpr int sightings_before_capture = 3;

}  // namespace

struct CapturedStages::Captured {
  explicit Captured(CUcontext its_context) : context(its_context) {}
  Captured(const Captured&) = delete;
  Captured& operator=(const Captured&) = delete;
  ~Captured() {
    if (exec != nullptr) release_in(context, [&] { api().cuGraphExecDestroy(exec); });
  }

  CUcontext context;
  std::string description;
  /// Held, so that no other kernel gets one of their addresses.
  std::vector<std::shared_ptr<const Kernel>> kernels;
  CUgraphExec exec = nullptr;  ///< Null if CUDA refused.
};

CapturedStages::CapturedStages(CUcontext context, CUstream capture_stream)
    : context_(context), capture_stream_(capture_stream) {}
CapturedStages::~CapturedStages() = default;

bool CapturedStages::replay(std::span<const Launch> launches, CUstream stream) {
  const auto repeats = [](const Launch& launch) { return launch.kernel->traits().only_enqueues; };
  if (!std::all_of(launches.begin(), launches.end(), repeats)) return false;
  describe(launches);
  const std::size_t hash = std::hash<std::string>{}(description_);
  slots_.resize(slot_count);
  Slot& slot = slots_[hash % slot_count];
  if (slot.hash != hash) slot = {hash, 0, nullptr};
  if (!slot.captured) {
    if (++slot.sightings < sightings_before_capture) return false;
    slot.captured = capture(launches);
  }
  return slot.captured->exec != nullptr && slot.captured->description == description_ &&
         granted(api().cuGraphLaunch(slot.captured->exec, stream));
}

void CapturedStages::describe(std::span<const Launch> launches) {
  description_.clear();
  const auto put = [&](const void* data, std::size_t size_bytes) {
    description_.append(static_cast<const char*>(data), size_bytes);
  };
  for (const Launch& launch : launches) {
    put(static_cast<const void*>(&launch.kernel), sizeof(void*));
    put(&launch.grid, sizeof(Size3));
    put(&launch.group, sizeof(Size3));
    for (const BoundArg& arg : launch.args)
      arg.kind == Arg::Kind::Inline ? put(arg.address, arg.size_bytes)
                                    : put(static_cast<const void*>(&arg.address), sizeof(void*));
  }
}

std::unique_ptr<CapturedStages::Captured> CapturedStages::capture(
    std::span<const Launch> launches) const {
  auto captured = std::make_unique<Captured>(context_);
  captured->description = description_;
  for (const Launch& launch : launches)
    captured->kernels.push_back(launch.kernel->shared_from_this());
  if (!granted(api().cuStreamBeginCapture(capture_stream_, capture_relaxed))) return captured;
  bool is_whole = true;
  try {
    for (const Launch& launch : launches) launch.kernel->launch(launch, capture_stream_);
  } catch (const Error&) {  // If it matters, the ordinary launch meets it again.
    is_whole = false;
  }
  CUgraph graph = nullptr;
  if (api().cuStreamEndCapture(capture_stream_, &graph) != CUresult::Success || !is_whole ||
      api().cuGraphInstantiateWithFlags(&captured->exec, graph, 0) != CUresult::Success) {
    captured->exec = nullptr;
    debug_log("CUDA refused to capture a stage, so its kernels are launched one by one");
  }
  if (graph != nullptr) api().cuGraphDestroy(graph);
  return captured;
}

}  // namespace ferrule::detail::cuda
