// The transforms as C++ programs call them. Their rules are tested from Python, op by op.
#include <cmath>
#include <filesystem>

#include "helpers.h"

namespace ferrule::testing {
namespace {

Arrays cubed(const Arrays& x) { return {sum(x[0] * x[0] * x[0])}; }

}  // namespace

TEST_CASE("transforms nest") {
  const Array x = arange(1.0, 4.0);
  const Function slope = compile(grad(checkpoint(cubed)));
  CHECK(array_equal(slope({x})[0], 3 * x * x).item<bool>());
  CHECK(array_equal(vmap(slope)({x})[0], 3 * x * x).item<bool>());
  CHECK(array_equal(jvp(slope, {x}, {ones_like(x)}).second[0], 6 * x).item<bool>());
  CHECK(array_equal(hessian(cubed)({x})[0], diag(6 * x)).item<bool>());
  CHECK(array_equal(vjp(cubed, {x}, {Array(2.0F)}).second[0], 6 * x * x).item<bool>());
  CHECK_THROWS_AS(grad([](const Arrays& y) { return y; })({x}), InvalidArgument);
}

TEST_CASE("scan carries a value along, by a rule of one's own") {
  const Function add =
      custom_function([](const Arrays& x) { return Arrays{x[0] + x[1]}; },
                      {.vjp = [](const Arrays&, const Arrays& cotangents, const Arrays&) {
                        return Arrays{2 * cotangents[0], cotangents[0]};
                      }});
  const auto [total, slopes] = value_and_grad(
      [&](const Arrays& x) { return scan(add, {Array(0.0F)}, x).carry; })({arange(3.0)});
  CHECK(total[0].item<float>() == 3);
  CHECK(array_equal(slopes[0], power(2.0F, 2 - arange(3.0))).item<bool>());
}

TEST_CASE("a while loop with a branch counts Collatz's steps") {
  const auto turn = [](const Arrays& state) {
    const Arrays next = cond(
        state[0] % 2 == 0, [](const Arrays& n) { return Arrays{n[0] >> 1}; },
        [](const Arrays& n) { return Arrays{3 * n[0] + 1}; }, {state[0]});
    return Arrays{next[0], state[1] + 1};
  };
  const auto goes_on = [](const Arrays& state) { return state[0] != 1; };
  CHECK(while_loop(goes_on, turn, {Array(6), Array(0)})[1].item<int>() == 8);
  const auto widens = [](const Arrays& state) { return Arrays{state[0] * 0.5F}; };
  CHECK_THROWS_AS(while_loop(goes_on, widens, {Array(6)}), InvalidArgument);
}

// Python wrote the file, in version 1 of the format. It stays as it is: every release must open it.
//   weight = mx.arange(6.0).reshape(2, 3)
//   mx.export_function(path, lambda x, shift: mx.tanh(x @ weight) + shift,
//                      mx.ones(2), shift=mx.ones(3), metadata="from Python")
TEST_CASE("a function that Python exported runs") {
  const ExportedFunction function = ExportedFunction::load(
      std::filesystem::path(FERRULE_TEST_FOLDER) / "transforms/version_1.function");
  CHECK(function.metadata == "from Python");
  const Array result = function({full({2}, 0.125F)}, {{"shift", arange(3.0)}}).at(0);
  for (int i = 0; i < 3; ++i)
    CHECK(take(result, i, 0).item<float>() == doctest::Approx(std::tanh(0.125 * (2 * i + 3)) + i));
  CHECK_THROWS_AS(function({ones({5})}), InvalidArgument);
}

}  // namespace ferrule::testing
