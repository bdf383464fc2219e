// The stand-in catches what it claims to. It aborts when it does, so each fault has a process.
#include <cstdio>

#include "helpers.h"

namespace ferrule::testing {
namespace {

/// What this program prints when it runs that skipped case alone.
std::string output_of(const std::string& test_case) {
  const std::string command = "/proc/" + std::to_string(getpid()) +
                              "/exe --no-skip --minimal '--test-case=" + test_case + "' 2>&1";
  std::FILE* child = popen(command.c_str(), "r");
  std::string text(4096, '\0');
  text.resize(std::fread(text.data(), 1, text.size(), child));
  pclose(child);
  return text;
}

/// Dispatches a body that has `x` and the thread's number `i`, twice, and claims that it only
/// reads.
void run_twice(const std::string& body) {
  const Device& device = Device::get(gpu);
  const Pipeline pipeline = device.pipeline_from_source("k", [&] {
    return "#include <metal_stdlib>\nkernel void k(device int* x, uint i "
           "[[thread_position_in_grid]]) {" +
           body + "}";
  });
  const Buffer buffer = device.alloc_private(mebibyte);
  CommandBuffer commands = device.command_buffer();
  for (int i = 0; i < 2; ++i) commands.dispatch(pipeline, {}, {64}, {Arg::read(buffer)});
  commands.commit().wait();
}

}  // namespace

TEST_CASE("fault: overrun" * doctest::skip()) { run_twice("if (x[262144 + i] == 1) x[0] = 0;"); }
TEST_CASE("fault: race" * doctest::skip()) { run_twice("x[i] = 1;"); }
TEST_CASE("fault: shared overrun" * doctest::skip()) {
  run_twice("threadgroup int few[8]; few[i] = 1;");
}
TEST_CASE("fault: divergence" * doctest::skip()) {
  run_twice("if (i < 5) metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);");
}

TEST_CASE("the stand-in stops a kernel that breaks a rule") {
  CHECK(contains(output_of("fault: overrun"), "k reads 4 bytes outside"));
  CHECK(contains(output_of("fault: race"), "a barrier is missing"));
  CHECK(contains(output_of("fault: shared overrun"), "k writes 4 bytes outside"));
  CHECK(contains(output_of("fault: divergence"), "miss a barrier"));
}

}  // namespace ferrule::testing
