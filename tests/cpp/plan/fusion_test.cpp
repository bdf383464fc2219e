// Which nodes share a kernel, and what a step may overwrite.
#include <algorithm>

#include "plan/graphs.h"
#include "plan/rewrite/expansion.h"

namespace ferrule::detail {
namespace {

TEST_CASE_FIXTURE(Graphs, "Maps fuse through views, and into and out of reductions") {
  const Array x = input({64, 64});
  CHECK(steps_of([&] { return tanh(transpose(exp(x)) + 1); }) == "tanh");
  CHECK(steps_of([&] { return sqrt(sum(x * x, 1)); }) == "sqrt");
  const Arrays rows{softmax(x, -1)};
  Tape tape(rows, Fusion::On);
  expand(tape);
  CHECK(make_plan(tape)->steps.size() == 1);
}

TEST_CASE_FIXTURE(Graphs, "fusion stops before a matmul, under a broadcast, and when it is off") {
  const Array x = input({64, 64});
  // Accelerate's products take no epilogue.
  CHECK(steps_of([&] { return tanh(matmul(exp(x), x)); }).starts_with("exp matmul"));
  CHECK(steps_of([&] { return x + exp(input({64})); }) == "exp add");
  CHECK(steps_of([&] { return tanh(exp(x)); }, Fusion::Off) == "exp tanh");
}

TEST_CASE_FIXTURE(Graphs, "a held value is a side output of the kernel that it fuses into") {
  const Array held = exp(input({64}));
  const Arrays targets{tanh(held)};
  const Tape tape(targets, Fusion::On);
  const std::shared_ptr<const Plan> plan = make_plan(tape);
  REQUIRE(plan->steps.size() == 1);
  CHECK(plan->steps[0].writes.size() == 2);
}

TEST_CASE_FIXTURE(Graphs, "a formula of constants takes no step, though it is held") {
  const Array ramp = arange(64) * 2;
  CHECK(steps_of([&] { return input({64}, Dtype::Int32) + ramp; }) == "add");
}

TEST_CASE_FIXTURE(Graphs, "small steps of one kernel fuse horizontally, and large ones do not") {
  for (const std::int64_t size : {64, 1 << 20}) {
    const Arrays targets{exp(input({size})), exp(input({size}))};
    const Tape tape(targets, Fusion::On);
    const std::shared_ptr<const Plan> plan = make_plan(tape);
    REQUIRE(plan->steps.size() == 2);
    CHECK((plan->steps[1].link == Step::Link::Horizontal) == (size == 64));
  }
}

TEST_CASE_FIXTURE(Graphs, "an input is donated only where each point reads its own element") {
  const auto donations = [](const Arrays& targets) {
    const Tape tape(targets, Fusion::On);
    return make_plan(tape)->steps.back().donations.size();
  };
  const Array x = input({8, 8});
  CHECK(donations({exp(x)}) == 1);
  CHECK(donations({x + transpose(x)}) == 0);
  CHECK(donations({astype(x, Dtype::Float16)}) == 0);
}

TEST_CASE_FIXTURE(Graphs, "a value lives until its last reader, and a held one for good") {
  const Array x = input({8, 8});
  const Array held = matmul(x, x);
  const Arrays targets{matmul(matmul(matmul(held, x), x), held)};
  const Tape tape(targets, Fusion::On);
  const std::shared_ptr<const Plan> plan = make_plan(tape);
  const auto value_of_step = [&](StepId id) { return plan->values[plan->steps[id].root]; };
  CHECK(value_of_step(0).is_kept);
  CHECK_FALSE(value_of_step(1).is_kept);
  CHECK(value_of_step(1).last_use == 2);
  CHECK(std::ranges::count(plan->steps[2].releases, plan->steps[1].root) == 1);
}

}  // namespace
}  // namespace ferrule::detail
