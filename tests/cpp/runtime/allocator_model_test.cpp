// Random use of the allocator from many threads, against a model that only adds sizes up.
#include <atomic>
#include <cstring>
#include <mutex>
#include <random>
#include <shared_mutex>
#include <thread>

#include "base/system.h"
#include "helpers.h"

namespace ferrule::testing {
namespace {

constexpr int thread_count = 8;
constexpr std::size_t file_bytes = 300'001;

class Exercise {
 public:
  Exercise(const Device& device, std::filesystem::path file)
      : device_(device), file_(std::move(file)), idle_(device.memory()) {}

  void run(int steps) {
    {
      std::vector<std::jthread> threads;
      for (int seed = 0; seed < thread_count; ++seed) {
        threads.emplace_back([this, seed, steps] { work(seed, steps / thread_count); });
      }
    }
    CHECK(violations_ == 0);
    CHECK(device_.memory().active_with_mapped == idle_.active_with_mapped);
    // The limits were neither always nor never in the way.
    CHECK(refusals_ > steps / 100);
    CHECK(refusals_ < steps / 4);
  }

 private:
  struct Held {
    Buffer buffer;
    std::uint64_t mark;
  };

  void expect(bool holds) { violations_ += holds ? 0 : 1; }

  /// Sizes here are whole pages, or small multiples of 256, and so are counted as they are.
  static std::size_t draw_size(std::mt19937_64& random) {
    if (random() % 2 == 0) return 256 * (1 + random() % 64);
    return detail::page_size() * (1 + random() % (random() % 8 == 0 ? 4096 : 256));
  }

  /// The figure that a buffer adds to. Mappings count on the host, whose figures Metal shares.
  std::atomic<std::size_t>& total_of(const Buffer& buffer) {
    if (!buffer.is_read_only()) return active_;
    return device_.info().has_unified_memory ? mapped_ : mapped_elsewhere_;
  }

  static std::size_t counted(const Buffer& buffer) {
    return buffer.is_read_only() ? detail::round_up(buffer.size(), detail::page_size())
                                 : buffer.size();
  }

  /// Marks at both ends show if two live buffers overlap.
  static std::array<std::uint64_t*, 2> ends_of(const Buffer& buffer) {
    auto* words = static_cast<std::uint64_t*>(buffer.contents());
    if (words == nullptr || buffer.is_read_only()) return {};
    return {words, words + buffer.size() / sizeof(*words) - 1};
  }

  void acquire(std::mt19937_64& random, std::vector<Held>& held) {
    const int limits_seen = limits_begun_;
    const bool limit_was_steady = limits_seen == limits_set_;
    try {
      held.push_back(
          {random() % 10 == 0 ? device_.map_file(file_) : device_.alloc_private(draw_size(random)),
           random()});
    } catch (const OutOfMemory&) {
      ++refusals_;
      return;
    }
    const Buffer& buffer = held.back().buffer;
    total_of(buffer) += counted(buffer);
    for (std::uint64_t* end : ends_of(buffer)) {
      if (end != nullptr) *end = held.back().mark;
    }
    const MemoryStats stats = device_.memory();
    if (limit_was_steady && limits_seen == limits_begun_ &&
        &total_of(buffer) != &mapped_elsewhere_) {
      expect(stats.active_with_mapped + stats.cache <= stats.memory_limit);
    }
  }

  void release(std::vector<Held>& held, std::size_t index) {
    std::swap(held[index], held.back());
    for (const std::uint64_t* end : ends_of(held.back().buffer)) {
      expect(end == nullptr || *end == held.back().mark);
    }
    total_of(held.back().buffer) -= counted(held.back().buffer);
    held.pop_back();
  }

  void change_a_limit(std::mt19937_64& random) {
    if (random() % 8 == 0) return device_.clear_cache();
    if (random() % 2 == 0) {
      device_.set_cache_limit(random() % 4 * 32 * mebibyte);
      return;
    }
    ++limits_begun_;
    device_.set_memory_limit(held_by(idle_) + (32 + random() % 200) * mebibyte);
    ++limits_set_;
  }

  /// While no other thread is in the allocator.
  void compare_with_model(std::mt19937_64& random) {
    const MemoryStats stats = device_.memory();
    expect(stats.active == idle_.active + active_);
    expect(stats.mapped == idle_.mapped + mapped_);
    expect(stats.peak >= stats.active && stats.peak_with_mapped >= stats.active_with_mapped);
    expect(stats.cache <= stats.cache_limit);
    expect(stats.cache == 0 || stats.active_with_mapped + stats.cache <= stats.memory_limit);

    const std::size_t size = draw_size(random);
    const bool refused =
        !message_of<OutOfMemory>([&] { return device_.alloc_private(size); }).empty();
    constexpr std::size_t largest_granule = 2 * mebibyte;
    if (refused) device_.clear_cache();
    expect(refused ? held_by(device_.memory()) + size + largest_granule > stats.memory_limit
                   : stats.active_with_mapped + size <= stats.memory_limit);
  }

  void work(int seed, int steps) {
    std::mt19937_64 random(seed);
    std::vector<Held> held;
    for (int step = 0; step < steps || !held.empty(); ++step) {
      if (step % 100 == 0) {
        const std::unique_lock alone(phase_);
        compare_with_model(random);
      }
      const std::shared_lock together(phase_);
      const std::uint64_t choice = random() % 100;
      if (choice < 4) {
        change_a_limit(random);
      } else if (step < steps && random() % 32 >= held.size()) {
        acquire(random, held);
      } else if (!held.empty()) {
        release(held, random() % held.size());
      }
    }
  }

  const Device& device_;
  const std::filesystem::path file_;
  const MemoryStats idle_;
  std::shared_mutex phase_;
  std::atomic<std::size_t> active_{0};
  std::atomic<std::size_t> mapped_{0};
  std::atomic<std::size_t> mapped_elsewhere_{0};
  std::atomic<int> limits_begun_{0};
  std::atomic<int> limits_set_{0};
  std::atomic<int> refusals_{0};
  std::atomic<int> violations_{0};
};

}  // namespace

TEST_CASE("100,000 random steps from 8 threads agree with a simple model") {
  const TemporaryFolder folder;
  const std::filesystem::path file = folder.write("file", std::string(file_bytes, 'x'));
  on_each_device([&](const Device& device) { Exercise(device, file).run(100'000); });
}

}  // namespace ferrule::testing
