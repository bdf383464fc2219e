// A forward pass survives a failure at every allocation and every compile.
#include "helpers.h"

namespace ferrule::testing {
namespace {

constexpr std::int64_t width = 64;
constexpr std::int64_t heads = 4;
constexpr std::int64_t length = 12;
constexpr int layers = 3;

Array seeded(const Shape& shape, int seed) {
  std::vector<float> values(element_count(shape));
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = static_cast<float>((i * 7919 + seed * 104729) % 201) / 1000 - 0.1F;
  }
  return Array::from_host(values.data(), shape, Dtype::Float32);
}

/// A decoder whose weights and caches nothing else holds, so that steps overwrite them.
Array forward(int seed) {
  const auto split = [](const Array& x) {
    return transpose(reshape(x, {1, length, heads, width / heads}), {0, 2, 1, 3});
  };
  const auto project = [&](const Array& x) { return matmul(x, seeded({width, width}, ++seed)); };
  const auto cached = [&](const Array& x) {
    const Index window[] = {Slice{}, Slice{}, Slice{0, length}};
    return get_items(set_items(seeded({1, heads, 32, width / heads}, ++seed), window, x), window);
  };
  Array x = reshape(take(seeded({50, width}, seed), arange(length) * 3, 0), {1, length, width});
  for (int layer = 0; layer < layers; ++layer) {
    const Array h = fast::rms_norm(x, seeded({width}, ++seed), 1e-5);
    const Array q = fast::rope(split(project(h)), width / heads, false, 1e4F, 1, 0);
    const Array k = cached(split(project(h)));
    const Array v = cached(split(project(h)));
    const Array mixed = fast::scaled_dot_product_attention(q, k, v, 0.25F, fast::CausalMask{});
    x = x + project(reshape(transpose(mixed, {0, 2, 1, 3}), {1, length, width}));
    x = x + tanh(project(exp(x))) * exp(x);  // With a repeated subexpression.
  }
  return softmax(x, -1);
}

std::size_t active_everywhere() {
  std::size_t total = 0;
  for (const Device& device : Device::all()) {
    device.drain();
    total += device.memory().active_with_mapped;
  }
  return total;
}

}  // namespace

TEST_CASE("failing each allocation of a forward pass in turn leaks nothing, and a retry is right") {
  on_each_device([](const Device& /*device*/) {
    const std::vector<float> expected = forward(0).to_vector<float>();
    const std::size_t idle = active_everywhere();
    // One failure makes a stage shorter, and failures that go on make the eval throw.
    for (const std::uint64_t count : {1, 3, 1000}) {
      std::uint64_t nth = 1;
      for (; nth == 1 || faults::injected(faults::Site::Allocation) != 0; ++nth) {
        INFO("from allocation ", nth, ", ", count, " times");
        {
          const Array result = forward(0);
          faults::inject(faults::Site::Allocation, nth, count);
          const bool threw = !message_of<OutOfMemory>([&] { eval(result); }).empty();
          faults::clear();
          if (count == 1000) CHECK(threw == (faults::injected(faults::Site::Allocation) != 0));
          const std::vector<float> values = result.to_vector<float>();
          const auto is_close = [](float a, float b) { return std::abs(a - b) < 1e-6F; };
          CHECK(std::equal(values.begin(), values.end(), expected.begin(), is_close));
        }
        CHECK(active_everywhere() == idle);
      }
      CHECK(nth > 4);
    }
  });
}

TEST_CASE("a kernel that does not compile leaves its stage's inputs untouched") {
  on_each_device([](const Device& device) {
    Array x = arange(1000) + 0;
    eval(x);
    const ArraySpec spec{{1}, Dtype::Int32};
    const auto record = [&](auto&&...) { (void)device.pipeline("scale_float32", {{1, 15}}); };
    x = x + 1;  // In place, in the same stage.
    const std::vector<Array> outputs = custom_op("compiles", {&x, 1}, {&spec, 1}, record);
    faults::inject(faults::Site::Compile, 1, 1000);
    CHECK_THROWS_AS(eval(outputs[0]), PipelineError);
    faults::clear();
    CHECK(sum(x).item<int>() == 500'500);
  });
}

}  // namespace ferrule::testing
