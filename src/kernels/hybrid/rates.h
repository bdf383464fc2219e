// How fast this machine's CPU, and its link to a GPU, get through the weights of a kind of matmul.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "base/quantized_matmul_shape.h"

namespace ferrule::detail {

/// A moving mean. Threads may race on it, which only makes it a worse guess.
class Rate {
 public:
  [[nodiscard]] double seconds_per_byte() const { return seconds_.load(std::memory_order_relaxed); }
  /// For a side whose timing costs something: at first always, and then now and again.
  bool wants_sample();
  void add(std::size_t size_bytes, double seconds);
  /// For a side that was given no work. It is thought a little faster, so that it is tried again.
  void pass_over();

 private:
  std::atomic<double> seconds_{1 / 30e9};
  std::atomic<std::uint64_t> offers_{0};
};

struct Rates {
  Rate cpu;
  Rate link;
};

/// Matmuls that are alike, and of about the same size, share theirs.
Rates& rates_for(const QuantizedMatmulShape& shape);

}  // namespace ferrule::detail
