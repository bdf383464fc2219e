// No function of the user's gives them. See Note [Attention's logsumexp].
#include <cmath>

#include "helpers.h"
#include "ops/composites.h"

namespace ferrule::testing {

TEST_CASE("an attention's logsumexp is the logarithm of each sum of weights") {
  constexpr int length = 70;
  const auto spread = [](const Array& values, const Shape& shape) {
    return contiguous(
        broadcast_to(reshape(astype(values, Dtype::BFloat16), shape), {1, 2, length, 8}));
  };
  on_each_device([&](const Device&) {
    const Array q = spread(Array{0.25F, 0.5F}, {2, 1, 1});
    const Array k = spread(arange(length) / 16, {length, 1});
    for (const bool causal : {false, true}) {
      const detail::AttentionParameters attention{{.scale = 0.5F, .causal = causal}};
      const Array result = detail::composite_of(Arrays{q, k, k}, attention);
      const std::vector<float> found =
          detail::composite_of(Arrays{q, k, k, result},
                               detail::AttentionLogsumexpParameters{attention})
              .to_vector<float>();
      REQUIRE(found.size() == 2 * length);
      for (int row = 0; row < 2 * length; ++row) {
        // The scores rise by this from key to key, so the weights are a geometric series.
        const double step = row < length ? 1.0 / 16 : 1.0 / 8;
        const int keys = causal ? row % length + 1 : length;
        CHECK(found[row] ==
              doctest::Approx(std::log(std::expm1(step * keys) / std::expm1(step))).epsilon(1e-4));
      }
    }
  });
}

}  // namespace ferrule::testing
