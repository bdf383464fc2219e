// The public kernel library.
#include <doctest/doctest.h>

#include "ferrule/error.h"
#include "kernels/harness.h"

namespace ferrule::detail::testing {
namespace {

void dispatch(const Pipeline& pipeline, std::uint32_t groups, std::initializer_list<Arg> args) {
  run_kernels([&](const KernelSet& /*kernels*/, Encoder& encoder) {
    encoder.commands().dispatch(pipeline, {groups}, {2}, args);
  });
}

TEST_CASE("library kernels stop at the end of the grid or at the count") {
  const Device& device = tested_device();
  const Tensor words(Dtype::UInt32, {5});
  const auto fill = [&](std::uint32_t groups, std::uint32_t value, std::uint64_t count) {
    dispatch(device.pipeline("fill_uint32"), groups,
             {words.location().write(), Arg::value(value), Arg::value(count)});
  };
  fill(9, 7, 5);
  fill(1, 8, 5);
  CHECK(words.values() == std::vector<double>{8, 8, 7, 7, 7});
  if (!on_gpu()) {
    CHECK_THROWS_WITH_AS(fill(500, 9, 1000), doctest::Contains("too few"), InvalidArgument);
  }
  CHECK(words.guards_are_whole());
}

TEST_CASE("the library adds, and scales as its constants say") {
  const Device& device = tested_device();
  const Tensor x(Dtype::Float32, {3});
  const Tensor out(Dtype::Float32, {3});
  for (int i = 0; i < 3; ++i) x.set(i, i + 1);
  const std::uint64_t count = 3;
  dispatch(device.pipeline("add_float32"), 2,
           {x.location().read(), x.location().read(), out.location().write(), Arg::value(count)});
  CHECK(out.values() == std::vector<double>{2, 4, 6});

  const auto scale = [&](const Constants& constants) {
    dispatch(device.pipeline("scale_float32", constants), 2,
             {x.location().read(), out.location().write(), Arg::value(0.5F), Arg::value(count)});
    return out.values();
  };
  CHECK(scale({}) == std::vector<double>{0.5, 1, 1.5});
  CHECK(scale({{0, true}, {1, 3}}) == std::vector<double>{1, 5, 15});
  CHECK(scale({{1, 0}}) == std::vector<double>{0.5, 0.5, 0.5});
  for (const Constant& wrong :
       {Constant{0, 1}, Constant{1, true}, Constant{1, 17}, Constant{2, 0}}) {
    CHECK_THROWS_AS(scale({wrong}), InvalidArgument);
  }
  CHECK(out.guards_are_whole());
  CHECK_THROWS_AS((void)device.pipeline("add_float32", {{0, true}}), InvalidArgument);
}

}  // namespace
}  // namespace ferrule::detail::testing
