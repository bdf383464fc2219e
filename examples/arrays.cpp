// Lazy arrays, fusion, and a memory limit that can be recovered from.
#include <ferrule/ferrule.h>

#include <cmath>
#include <cstdlib>
#include <exception>
#include <iostream>

namespace fr = ferrule;

namespace {

/// Written by hand, and still one kernel.
fr::Array softmax_rows(const fr::Array& x) {
  const fr::Array exponentials = fr::exp(x - fr::max(x, -1, /*keepdims=*/true));
  return exponentials / fr::sum(exponentials, -1, /*keepdims=*/true);
}

bool run() {
  constexpr int rows = 2048;
  const fr::Array x = fr::sin(fr::reshape(fr::arange(rows * 1024), {rows, 1024}));
  fr::eval(x);

  // Nothing runs here: this only describes the result.
  const fr::Array probabilities = softmax_rows(x);

  bool was_refused = false;
  try {
    const auto limit = fr::memory::limit(fr::memory::active_memory() + probabilities.nbytes() / 2);
    fr::eval(probabilities);
  } catch (const fr::OutOfMemory& error) {
    std::cout << error.what() << "\n\n";
    was_refused = true;
  }

  // The limit has been restored and every array is still valid, so the same eval now succeeds.
  const auto dispatches = fr::counters().dispatches;
  fr::eval(probabilities);
  std::cout << "Kernels for the softmax: " << fr::counters().dispatches - dispatches << '\n';

  const auto row_sum = fr::sum(probabilities).item<float>() / rows;
  std::cout << "A row sums to " << row_sum << '\n'
            << "Peak memory on " << fr::to_string(fr::default_device()) << ": "
            << fr::memory::format_size(fr::memory::peak_memory()) << '\n';
  return was_refused && std::abs(row_sum - 1) < 1e-4F;
}

}  // namespace

int main() {
  try {
    return run() ? EXIT_SUCCESS : EXIT_FAILURE;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
