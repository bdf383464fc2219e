#include "runtime/compile/pipeline_cache.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/counters.h"
#include "ferrule/error.h"
#include "runtime/process/faults.h"
#include "runtime/profile/capture.h"

namespace ferrule::detail {
namespace {

constexpr std::size_t most_pipelines = 4096;

}  // namespace

Pipeline PipelineCache::get(const std::string& key, std::string_view name,
                            const std::function<Pipeline()>& build) {
  std::unique_lock lock(mutex_);
  if (const auto found = entries_.find(key); found != entries_.end()) {
    found->second.last_use = ++clock_;
    const std::shared_future<Pipeline> pipeline = found->second.pipeline;
    lock.unlock();
    return pipeline.get();
  }
  if (entries_.size() >= most_pipelines) evict_one();
  std::promise<Pipeline> promise;
  entries_.emplace(key, Entry{promise.get_future().share(), ++clock_});
  lock.unlock();

  try {
    if (should_fail(faults::Site::Compile)) {
      throw PipelineError(
          fmt::format("the kernel {} did not compile: a fault was injected.", name));
    }
    const CapturedSpan span("compile", name);
    Pipeline pipeline = build();
    kernels_built.add();
    promise.set_value(pipeline);
    return pipeline;
  } catch (...) {
    lock.lock();
    entries_.erase(key);
    promise.set_exception(std::current_exception());
    throw;
  }
}

void PipelineCache::evict_one() {
  entries_.erase(std::min_element(
      entries_.begin(), entries_.end(),
      [](const auto& a, const auto& b) { return a.second.last_use < b.second.last_use; }));
}

}  // namespace ferrule::detail
