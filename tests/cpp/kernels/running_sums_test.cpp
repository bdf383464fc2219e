#include "kernels/cpu/reduce/running_sums.h"

#include <doctest/doctest.h>

#include <vector>

#include "base/sizes.h"
#include "kernels/cpu/copy/copy.h"
#include "kernels/harness.h"

namespace ferrule::detail::testing {
namespace {

TEST_CASE("running sums write their run and nothing else, non-temporal or not, at any alignment") {
  for_each_target([] {
    Random random(1);
    for (int round = 0; round < 200; ++round) {
      const auto unit = random.pick<std::int64_t>({1, 4, 8});
      std::vector<float> from(unit * random.between(0, 600 / unit));
      std::vector<float> to(from.size() + 64, 7);
      std::vector<float> expected = to;
      const std::int64_t start =
          bytes_to_boundary(to.data(), line_bytes) / 4 + unit * random.between(0, 3);
      // Sums of these are exact in a double, but not in a float.
      constexpr double first = 1 << 26;
      double total = first;
      for (std::size_t i = 0; i < from.size(); ++i) {
        from[i] = static_cast<float>(random.between(-100, 100));
        expected[start + i] = static_cast<float>(total += from[i]);
      }
      CAPTURE(round);
      CHECK(cpu::running_sums({}, from.data(), &to[start], std::ssize(from), first,
                              round % 4 != 0) == total);
      cpu::fence_non_temporal();
      CHECK(to == expected);
    }
  });
}

}  // namespace
}  // namespace ferrule::detail::testing
