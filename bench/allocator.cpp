// Times an allocation and a free that hit the cache, beside malloc's, and measures how much memory
// buffers hold that grow by concatenation.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "ferrule/ferrule.h"

namespace {

template <typename Action>
double median_nanoseconds(Action action) {
  constexpr int repeats = 100'000;
  std::vector<double> times;
  for (int run = 0; run < 11; ++run) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < repeats; ++i) action();
    const std::chrono::duration<double, std::nano> time = std::chrono::steady_clock::now() - start;
    times.push_back(time.count() / repeats);
  }
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

void time_cache_hits(const ferrule::Device& device) {
  // Live buffers with holes between them, as in a program that has run for a while.
  std::vector<ferrule::Buffer> others;
  for (std::size_t i = 1; i <= 400; ++i) others.push_back(device.alloc_private(i * i * 16));
  for (std::size_t i = 0; i < others.size(); i += 2) others[i] = {};
  for (const std::size_t size : {256U, 100'000U, 64U << 20}) {
    const double ours = median_nanoseconds([&] { (void)device.alloc_private(size); });
    const double theirs = median_nanoseconds([&] {
      void* volatile memory = std::malloc(size);
      std::free(memory);
    });
    std::printf("  allocate and free %10s: %5.0f ns (malloc: %.0f ns)\n",
                ferrule::memory::format_size(size).c_str(), ours, theirs);
  }
}

void measure_growth(const ferrule::Device& device) {
  device.clear_cache();
  device.reset_peak_memory();
  const ferrule::Array piece = ferrule::ones({1, 128 * 1024});
  std::vector<ferrule::Array> buffers(8, piece);
  std::size_t most_held = 0;
  for (int step = 0; step < 300; ++step) {
    for (ferrule::Array& buffer : buffers) {
      buffer = ferrule::concatenate(std::vector{buffer, piece});
      ferrule::eval(buffer);
      const ferrule::MemoryStats stats = device.memory();
      most_held = std::max(most_held, stats.active + stats.cache + stats.fragmented);
    }
  }
  const std::size_t peak = device.memory().peak;
  std::printf("  8 buffers that grow for 300 steps: %s held at most, %.3f times the peak in use\n",
              ferrule::memory::format_size(most_held).c_str(),
              static_cast<double>(most_held) / static_cast<double>(peak));
}

}  // namespace

int main() try {
  for (const ferrule::Device& device : ferrule::Device::all()) {
    ferrule::set_default_device(device.id());
    std::printf("%s\n", device.info().name.c_str());
    time_cache_hits(device);
    measure_growth(device);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
