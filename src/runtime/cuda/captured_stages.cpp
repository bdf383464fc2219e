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
  explicit Captured(Context its_context) : context(its_context) {}
  Captured(const Captured&) = delete;
  Captured& operator=(const Captured&) = delete;
  ~Captured() {
    if (ready != nullptr) release_in(context, [&] { api().graph_exec_destroy(ready); });
  }

  Context context;
  std::string description;
  /// Held, so that no other kernel gets one of their addresses.
  std::vector<std::shared_ptr<const Kernel>> kernels;
  GraphExec ready = nullptr;  ///< Null if CUDA refused.
};

CapturedStages::CapturedStages(Context context, Stream capture_stream)
    : context_(context), capture_stream_(capture_stream) {}
CapturedStages::~CapturedStages() = default;

bool CapturedStages::replay(std::span<const Launch> launches, Stream stream) {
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
  return slot.captured->ready != nullptr && slot.captured->description == description_ &&
         granted(api().graph_launch(slot.captured->ready, stream));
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
  if (!granted(api().begin_capture(capture_stream_, capture_relaxed))) return captured;
  bool is_whole = true;
  try {
    for (const Launch& launch : launches) launch.kernel->launch(launch, capture_stream_);
  } catch (const Error&) {  // If it matters, the ordinary launch meets it again.
    is_whole = false;
  }
  Graph graph = nullptr;
  if (api().end_capture(capture_stream_, &graph) != Result::Success || !is_whole ||
      api().graph_instantiate(&captured->ready, graph, 0) != Result::Success) {
    captured->ready = nullptr;
    debug_log("CUDA refused to capture a stage, so its kernels are launched one by one");
  }
  if (graph != nullptr) api().graph_destroy(graph);
  return captured;
}

}  // namespace ferrule::detail::cuda
