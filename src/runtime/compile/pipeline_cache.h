// The pipelines that a device has built.
#pragma once

#include <cstdint>
#include <functional>
#include <future>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>

#include "ferrule/pipeline.h"

namespace ferrule::detail {

class PipelineCache {
 public:
  /// Calls `build` on a miss, under no lock. Threads that ask for the same key meanwhile share its
  /// result or its error; a failure is not remembered. `name` is for messages and traces.
  Pipeline get(const std::string& key, std::string_view name,
               const std::function<Pipeline()>& build);

 private:
  struct Entry {
    std::shared_future<Pipeline> pipeline;
    std::uint64_t last_use;
  };

  void evict_one();

  std::mutex mutex_;
  std::unordered_map<std::string, Entry> entries_;
  std::uint64_t clock_ = 0;
};

}  // namespace ferrule::detail
