// A small map that forgets what was used longest ago.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>

namespace ferrule::detail {

/// Safe from any thread. Values are copied out, so they should be handles.
template <typename Key, typename Value>
class RecentCache {
 public:
  explicit RecentCache(std::size_t capacity) : capacity_(capacity) {}

  [[nodiscard]] std::optional<Value> find(const Key& key) const {
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find(key);
    if (found == entries_.end()) return std::nullopt;
    found->second.last_used = ++uses_;
    return found->second.value;
  }

  /// `make` is called on a miss, under the cache's lock.
  template <typename Make>
  Value get(const Key& key, const Make& make) const {
    const std::lock_guard lock(mutex_);
    auto found = entries_.find(key);
    if (found == entries_.end()) {
      if (entries_.size() >= capacity_) {
        entries_.erase(std::min_element(
            entries_.begin(), entries_.end(),
            [](const auto& a, const auto& b) { return a.second.last_used < b.second.last_used; }));
      }
      found = entries_.emplace(key, Entry{make()}).first;
    }
    found->second.last_used = ++uses_;
    return found->second.value;
  }

 private:
  struct Entry {
    Value value;
    std::uint64_t last_used = 0;
  };

  std::size_t capacity_;
  mutable std::mutex mutex_;
  mutable std::map<Key, Entry> entries_;
  mutable std::uint64_t uses_ = 0;
};

}  // namespace ferrule::detail
