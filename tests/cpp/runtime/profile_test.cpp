// The profile and the capture of work given to the bare runtime, on each device.
#include <nlohmann/json.hpp>
#include <set>

#include "helpers.h"
#include "runtime/compile/kernel.h"

namespace ferrule::testing {

TEST_CASE("the profile times each dispatch while it is on, the costliest first") {
  on_each_device([](const Device& device) {
    const Buffer large = device.alloc_private((is_metal(device) ? 8 : 256) * mebibyte);
    const Buffer small = device.alloc_private(16);
    fill(device, small, 0);
    profile::reset();
    CHECK_FALSE(profile::enable(true));
    CommandBuffer commands = device.command_buffer();
    commands.copy(small, 0, small, 8, 8);
    for (int i = 0; i < 3; ++i) record_fill(device, commands, large, 1);
    commands.commit();
    CHECK(profile::enable(false));
    fill(device, small, 0);

    const std::vector<profile::Entry> report = profile::report();
    REQUIRE(report.size() == 2);
    CHECK(report[0].kernel == "fill_uint32");
    CHECK(report[0].dispatches == 3);
    CHECK(report[0].bytes == 3 * large.size());
    CHECK((report[0].share_of_ceiling > 0) == !is_metal(device));
    CHECK(report[0].seconds >= report[1].seconds);
    CHECK(contains(profile::table(), "GB/s"));
    profile::reset();
    CHECK(profile::report().empty());
  });
}

TEST_CASE("a capture has kernels, queues, compiles and memory, and names stay text") {
  on_each_device([](const Device& device) {
    const TemporaryFolder folder;
    const std::filesystem::path path = folder.path() / "trace.json";
    const std::string awkward = "a \"name\"\\\n}]";
    start_capture(path);
    CHECK_THROWS_AS(start_capture(folder.path() / "second.json"), Error);
    (void)device.pipeline("scale_float32", {{1, 13}});
    CommandBuffer commands = device.command_buffer();
    record_fill(device, commands, device.alloc_private(mebibyte), 1);
    commands.dispatch(detail::function_pipeline(awkward, {device.id()}, [](auto&&...) {}), {}, {},
                      {});
    commands.commit();
    stop_capture();
    CHECK_NOTHROW(stop_capture());

    const nlohmann::json trace = nlohmann::json::parse(std::ifstream(path));
    std::set<std::string> seen;
    for (const nlohmann::json& event : trace["traceEvents"]) {
      seen.insert(event.value("cat", "") + ":" + event["name"].get<std::string>());
    }
    for (const std::string& wanted :
         std::vector<std::string>{"kernel:fill_uint32", "kernel:" + awkward, "queue:command buffer",
                                  "compile:scale_float32", ":memory"}) {
      CHECK_MESSAGE(seen.contains(wanted), wanted);
    }
    CHECK_THROWS_AS(start_capture(path), IoError);
    CHECK_THROWS_AS(start_capture(folder.path() / "trace.txt"), InvalidArgument);
    CHECK_THROWS_AS(start_capture(folder.path() / "trace.gputrace"), BackendError);
    CHECK_FALSE(std::filesystem::exists(folder.path() / "second.json"));
  });
}

}  // namespace ferrule::testing
