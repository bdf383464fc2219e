// The matcher, the rules, and common subexpressions.
#include "plan/rewrite/rewrite.h"

#include <algorithm>

#include "plan/graphs.h"
#include "plan/plan_cache.h"

namespace ferrule::detail {
namespace {

using namespace pattern;

std::string rewritten(const Arrays& targets, Fusion fusion = Fusion::On) {
  Tape tape(targets, fusion);
  rewrite(tape);
  return Graphs::ops_of(tape);
}

bool matches(const Pattern& pattern, const Array& root) {
  const Tape tape({&root, 1}, Fusion::On);
  Bindings bindings;
  return pattern.matches(tape, tape.size() - 1, bindings);
}

TEST_CASE_FIXTURE(Graphs, "a pattern matches ops, the first inputs, repeated names and views") {
  const Array x = input({4, 4});
  const Array y = input({4, 4});
  CHECK(matches(op(MapOp::Add, {op(MapOp::Exp)}), exp(x) + y));
  CHECK_FALSE(matches(op(MapOp::Add, {op(MapOp::Exp)}), y + exp(x)));
  CHECK_FALSE(matches(op(MapOp::Exp, {any(), any()}), exp(x)));
  CHECK(matches(op(Kind::Matmul, {any('x'), any('x')}), matmul(x, x)));
  CHECK_FALSE(matches(op(Kind::Matmul, {any('x'), any('x')}), matmul(x, y)));
  CHECK_FALSE(matches(op(Kind::Matmul, {any('x'), any('x')}), matmul(x, transpose(x))));
  CHECK(matches(op(Kind::Matmul, {any('x'), view_of(any('x'))}), matmul(x, transpose(x))));
}

TEST_CASE_FIXTURE(Graphs, "matches serve every tape with their key, and a rule may decline") {
  const Rule rules[] = {{"cancel two negations of long arrays", Rule::When::Fusing,
                         op(MapOp::Negative, {op(MapOp::Negative, {any('x')})}),
                         [](const Match& match) {
                           return match.root().size > 8 ? std::optional(match['x']) : std::nullopt;
                         }}};
  std::vector<RuleMatch> found;
  for (const std::int64_t size : {8, 9}) {
    const Arrays targets{exp(-(-input({size})))};
    Tape tape(targets, Fusion::On);
    if (found.empty()) found = find_matches(tape, rules);
    CHECK(apply_matches(tape, found) == (size > 8));
    CHECK(ops_of(tape) == (size > 8 ? "exp" : "negative negative exp"));
  }
}

TEST_CASE_FIXTURE(Graphs, "a composite is decomposed where it has no kernel, or fusion is off") {
  const auto rope = [](Dtype dtype) {
    return Arrays{fast::rope(input({1, 2, 3, 8}, dtype), 8, false, 1e4F, 1, 0)};
  };
  CHECK(rewritten(rope(Dtype::Float32)) == "rope");
  CHECK(rewritten(rope(Dtype::Float64)).find("cos") != std::string::npos);
  CHECK(rewritten(rope(Dtype::Float32), Fusion::Off).find("rope") == std::string::npos);
}

TEST_CASE_FIXTURE(Graphs, "a gather picks before it widens, if it picks fewer elements") {
  const auto picks = [](std::int64_t count) {
    const Array table = astype(input({8, 4}, Dtype::Float16), Dtype::Float32);
    return Arrays{take(table, input({count}, Dtype::Int32), 0)};
  };
  CHECK(rewritten(picks(2)) == "gather astype");
  CHECK(rewritten(picks(9)) == "astype gather");
  CHECK(rewritten(picks(2), Fusion::Off) == "astype gather");
}

TEST_CASE_FIXTURE(Graphs,
                  "a matmul reads 16-bit operands as they are, also where it must copy them") {
  const Array x = get_items(input({8, 8}, Dtype::BFloat16), std::vector<Index>(2, Slice{0, 8, 2}));
  const Arrays targets{matmul(astype(x, Dtype::Float32), astype(x, Dtype::Float32))};
  Tape tape(targets, Fusion::On);
  CHECK(apply_matches(tape, find_matches(tape)));
  CHECK_FALSE(apply_matches(tape, find_matches(tape)));
  for (EntryId id = 0; id < tape.size(); ++id) {
    if (tape[id].kind == Kind::Map) CHECK(tape.node(id).dtype == Dtype::BFloat16);
  }
}

TEST_CASE_FIXTURE(Graphs, "a rule that never ends is given up") {
  const Rule rules[] = {{"again", Rule::When::Fusing, op(MapOp::Exp, {any('x')}),
                         [](const Match& match) { return std::optional(exp(match['x'])); }}};
  const Arrays targets{exp(input({4}))};
  Tape tape(targets, Fusion::On);
  int round = 0;
  while (round < 1000 && apply_matches(tape, find_matches(tape, rules), round)) ++round;
  CHECK(round < 1000);
  CHECK(ops_of(tape) == "exp");
}

TEST_CASE_FIXTURE(Graphs, "parts that lie side by side in their order are not joined again") {
  const Arrays parts = split(exp(input({4, 6})), 2, 1);
  CHECK(rewritten({concatenate(parts, 1)}) == "exp");
  CHECK(rewritten({concatenate(parts, 0)}) == "exp concatenate");
  CHECK(rewritten({concatenate({parts[1], parts[0]}, 1)}) == "exp concatenate");
}

TEST_CASE_FIXTURE(Graphs, "a sort carries no indices, unless they are wanted too") {
  const Array x = input({3, 50});
  CHECK(rewritten({sort(x)}) == "sort");
  CHECK(rewritten({sort(input({50}))}) == "sort");
  CHECK(rewritten({sort(input({3, 50}, Dtype::Int16))}) == "argsort gather");
  const Array order = argsort(x);
  CHECK(rewritten({take_along_axis(x, order, 1)}) == "argsort gather");
}

TEST_CASE_FIXTURE(Graphs, "ops with effects keep their order through a rewrite") {
  const ArraySpec spec{{1, 2, 3, 8}, Dtype::Float64};
  const auto effect = [&](const char* name) {
    return custom_op(name, {}, {&spec, 1}, [](auto&&...) {}).front();
  };
  const Array q = effect("q");
  const Array k = effect("k");
  const Arrays targets{fast::scaled_dot_product_attention(q, k, effect("v"), 1)};
  Tape tape(targets, Fusion::On);
  rewrite(tape);
  std::string order;
  for (EntryId id = 0; id < tape.size(); ++id) {
    CHECK(tape[id].kind != Kind::Composite);
    if (tape[id].kind == Kind::Custom) order += tape.node(id).as<CustomAttributes>().name;
  }
  CHECK(order == "qkv");
}

TEST_CASE_FIXTURE(Graphs,
                  "common subexpressions merge through scalars and reshapes, under guards") {
  const Array x = input({4, 6});
  const Array w = input({3, 3});
  const auto graph = [&](float a, float b) {
    return Arrays{matmul(reshape(x * a, {8, 3}), w) + matmul(reshape(flatten(x * b), {8, 3}), w)};
  };
  std::shared_ptr<const Plan> merged;
  {
    const Arrays targets = graph(2, 2);
    const Tape tape(targets, Fusion::On);
    merged = make_plan(tape);
    CHECK(steps_of(tape, *merged) == "multiply matmul");
    CHECK(make_plan(tape, Speculation::Off)->steps.size() == 3);
  }
  for (const float b : {5.0F, 6.0F}) {
    const Arrays targets = graph(5, b);
    const Tape tape(targets, Fusion::On);
    const auto holds = [&](const Guard& guard) { return guard.evaluate(tape) == guard.expected; };
    CHECK(std::ranges::all_of(merged->guards, holds) == (b == 5));
  }
}

TEST_CASE_FIXTURE(Graphs, "equal scalars that merge nothing leave no guard") {
  const Arrays targets{input({4}) * 2 + input({4}) * 2};
  const Tape tape(targets, Fusion::On);
  CHECK(make_plan(tape)->guards.empty());
}

TEST_CASE_FIXTURE(Graphs, "a barrier keeps equal ops apart") {
  const Array x = input({4, 4});
  CHECK(steps_of([&] { return matmul(x, x) + matmul(x, x); }) == "matmul");
  CHECK(steps_of([&] { return matmul(x, x) + matmul(x, make_mark(x, Mark::Barrier)); }) ==
        "matmul matmul");
}

}  // namespace
}  // namespace ferrule::detail
