// The dry run, and fitting a graph under a limit.
#include "plan/fit/fitting.h"

#include "base/sizes.h"
#include "plan/graphs.h"

namespace ferrule::detail {
namespace {

struct Fitted {
  std::size_t added_bytes;  ///< At the peak.
  bool is_rewritten;
  std::string steps;
};

Fitted fitted(const Arrays& targets, std::size_t room) {
  Device::cpu().drain();
  const std::size_t used = memory::active_memory(cpu);
  Premises premises;
  premises.limit = {cpu, used + room};
  Tape tape(targets, Fusion::On);
  const FittedPlan result = fit(tape, premises);
  return {dry_run(tape, *result.plan, premises, {}).memories.front().peak - used,
          result.is_rewritten, Graphs::steps_of(tape, *result.plan)};
}

std::ptrdiff_t count_of(std::string_view word, const std::string& text) {
  std::ptrdiff_t count = 0;
  for (auto at = text.find(word); at != std::string::npos; at = text.find(word, at + 1)) ++count;
  return count;
}

/// Its scores take 64 MiB, as the CPU reduces no columns in an epilogue.
Arrays nearest() {
  const Array points = Graphs::input({4096, 8});
  return {max(matmul(points, transpose(points)), 0)};
}

TEST_CASE_FIXTURE(Graphs, "work that fits is left as it is, and a dry run gives its peak") {
  const Fitted result = fitted(nearest(), 128 * mebibyte);
  CHECK_FALSE(result.is_rewritten);
  CHECK(result.steps == "matmul max");
  CHECK(result.added_bytes == 64 * mebibyte);  // The points are freed before the maxima are made.
}

TEST_CASE_FIXTURE(Graphs, "a large value is chunked, the finer the lower the limit is") {
  std::ptrdiff_t chunks = 1;
  for (const std::size_t room : {32 * mebibyte, 8 * mebibyte}) {
    const Fitted result = fitted(nearest(), room);
    CHECK(result.added_bytes <= room);
    CHECK(count_of("matmul", result.steps) > chunks);
    chunks = count_of("matmul", result.steps);
  }
}

TEST_CASE_FIXTURE(Graphs, "values that wait for a later use are rematerialized") {
  constexpr int depth = 32;
  // A square needs all of its matrix, which leaves no axis to chunk. Each value takes 4 MiB.
  Arrays forward{input({1024, 1024})};
  for (int i = 0; i < depth; ++i) forward.push_back(matmul(forward.back(), forward.back()));
  Arrays targets{forward.back()};
  for (; !forward.empty(); forward.pop_back())
    targets[0] = cummax(targets[0] * forward.back(), {static_cast<int>(forward.size() % 2)});
  const Fitted result = fitted(targets, 80 * mebibyte);
  CHECK(result.added_bytes <= 80 * mebibyte);
  CHECK(count_of("matmul", result.steps) > depth);
  CHECK(count_of("matmul", result.steps) < 2 * depth);
}

TEST_CASE_FIXTURE(Graphs, "nothing is rewritten for a result that is itself too large") {
  const Array points = input({4096, 8});
  CHECK_FALSE(fitted({matmul(points, transpose(points))}, 32 * mebibyte).is_rewritten);
}

}  // namespace
}  // namespace ferrule::detail
