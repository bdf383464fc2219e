// Command buffers, timelines and faults, on each device.
#include <atomic>
#include <chrono>
#include <thread>

#include "helpers.h"

namespace ferrule::testing {

using namespace std::chrono_literals;
using Words = std::vector<std::uint32_t>;

TEST_CASE("dispatches see the writes before them, within and across command buffers") {
  on_each_device([](const Device& device) {
    const std::uint64_t count = 100'003;
    const Buffer ones = private_buffer(device, std::vector<float>(count, 1));
    const Buffer total = device.alloc_shared(count * sizeof(float));
    Submitted last;
    for (int round = 0; round < 5; ++round) {
      CommandBuffer commands = device.command_buffer();
      for (int i = 0; i < 4; ++i) {
        commands.dispatch(
            device.pipeline("add_float32"), grid_for(count), usual_group,
            {Arg::read(total), Arg::read(ones), Arg::write(total), Arg::value(count)});
      }
      last = commands.commit();
    }
    last.wait();
    CHECK(last.done());
    CHECK(device.in_flight() == 0);
    const auto* values = static_cast<const float*>(total.contents());
    CHECK(std::vector<float>(values, values + count) == std::vector<float>(count, 20));
  });
}

TEST_CASE("shared buffers start as zeros, even from the cache") {
  on_each_device([](const Device& device) {
    for (int round = 0; round < 2; ++round) {
      const Buffer buffer = device.alloc_shared(4000);
      CHECK(contents_of<std::uint32_t>(buffer) == Words(1000, 0));
      fill(device, buffer, 7).wait();
      CHECK(static_cast<const std::uint32_t*>(buffer.contents())[999] == 7);
    }
    CHECK(device.alloc_shared(0).size() == 0);
  });
}

TEST_CASE("uploads, copies and downloads honour offsets and bounds") {
  on_each_device([](const Device& device) {
    const Buffer buffer = private_buffer(device, Words{1, 2, 3, 4, 5, 6});
    CHECK((buffer.contents() != nullptr) == (device.id() == cpu));
    const Words patch{8, 9};
    buffer.upload(patch.data(), 8, 4);
    CommandBuffer commands = device.command_buffer();
    commands.copy(buffer, 0, buffer, 16, 8);
    CHECK_THROWS_AS(commands.copy(buffer, 0, buffer, 4, 8), InvalidArgument);
    commands.commit();
    Words tail(3);
    buffer.download(tail.data(), 12, 12);
    CHECK(tail == Words{4, 1, 8});
    CHECK_THROWS_AS(buffer.upload(patch.data(), 8, 20), InvalidArgument);
    CHECK_THROWS_AS(buffer.download(tail.data(), 8, SIZE_MAX), InvalidArgument);
  });
}

TEST_CASE("a bad dispatch is refused with its cause, and nothing runs") {
  on_each_device([](const Device& device) {
    const Buffer buffer = private_buffer(device, Words(8, 1));
    const Buffer none;
    const Pipeline pipeline = device.pipeline("fill_uint32");
    const std::uint32_t value = 2;
    const std::uint64_t count = 8;
    const std::vector<Arg> good{Arg::write(buffer), Arg::value(value), Arg::value(count)};
    const auto with = [&](std::size_t index, Arg arg) {
      std::vector<Arg> args = good;
      args[index] = arg;
      return args;
    };
    CommandBuffer commands = device.command_buffer();
    const auto cause = [&](Size3 grid, Size3 group, const std::vector<Arg>& args) {
      return message_of<InvalidArgument>([&] { commands.dispatch(pipeline, grid, group, args); });
    };
    const std::vector<char> too_long(max_inline_bytes + 1);
    const std::uint32_t most = pipeline.max_threads_per_threadgroup();
    CHECK(contains(cause({}, {8}, std::vector<Arg>(32, Arg::read(buffer))), "too many arguments"));
    CHECK(contains(cause({}, {most + 1}, good), "threadgroup"));
    CHECK(contains(cause({}, {most, 2}, good), "threadgroup"));
    CHECK(contains(cause({}, {0}, good), "threadgroup"));
    CHECK(contains(cause({1, 70'000}, {8}, good), "grid"));
    CHECK(contains(cause({}, {8}, with(0, Arg::write(buffer, 33))), "past the end"));
    CHECK(contains(cause({0}, {8}, with(0, Arg::write(buffer, 33))), "past the end"));
    CHECK(contains(cause({}, {8}, with(0, Arg::write(none))), "no buffer"));
    CHECK(
        contains(cause({}, {8}, with(1, Arg::bytes(too_long.data(), too_long.size()))), "inline"));
    CHECK(contains(cause({}, {8}, with(2, Arg::value(value))), "argument 2"));
    CHECK(contains(cause({}, {8}, {good[0]}), "takes 3"));
    CHECK(cause({0}, {8}, good).empty());
    commands.commit().wait();
    CHECK(contents_of<std::uint32_t>(buffer) == Words(8, 1));
    CHECK(contains(cause({}, {8}, good), "already committed"));
  });
}

TEST_CASE("a device refuses another's pipelines and private buffers") {
  for (const Device& device : Device::all()) {
    if (device.id() == cpu) continue;
    CommandBuffer commands = Device::cpu().command_buffer();
    CHECK_THROWS_AS(record_fill(device, commands, device.alloc_shared(4), 1), InvalidArgument);
    CHECK_THROWS_AS(fill(Device::cpu(), device.alloc_private(4), 1), InvalidArgument);
    CHECK_THROWS_AS(fill(device, Device::cpu().alloc_private(4), 1), InvalidArgument);
    CHECK_NOTHROW(fill(Device::cpu(), device.alloc_shared(4), 1).wait());
  }
}

TEST_CASE("a command buffer that is dropped runs nothing and holds nothing") {
  on_each_device([](const Device& device) {
    const Buffer buffer = private_buffer(device, Words{1});
    const std::size_t active = device.memory().active;
    {
      CommandBuffer commands = device.command_buffer();
      record_fill(device, commands, buffer, 2);
      record_fill(device, commands, device.alloc_private(mebibyte), 2);
      CHECK(device.memory().active == active + mebibyte);
    }
    CHECK(device.memory().active == active);
    CHECK(contents_of<std::uint32_t>(buffer) == Words{1});
  });
}

TEST_CASE("work waits for a timeline, holds its buffers meanwhile, and signals") {
  on_each_device([](const Device& device) {
    const Timeline timeline;
    const Buffer result = device.alloc_shared(4);
    std::atomic<bool> released = false;
    CommandBuffer commands = device.command_buffer();
    commands.wait(timeline, 3);
    void* address = is_metal(device) ? result.contents() : result.native_handle();
    record_fill(device, commands, device.wrap(address, 4, [&] { released = true; }), 5);
    commands.signal(timeline, 7);
    const Submitted work = commands.commit();

    timeline.signal(2);
    CHECK_FALSE(timeline.wait_for(7, 20ms));
    CHECK_FALSE(work.done());
    CHECK_FALSE(released);
    timeline.signal(3);
    timeline.wait(7);
    CHECK(*static_cast<const std::uint32_t*>(result.contents()) == 5);
    CHECK(released);
    CHECK(device.in_flight() == 0);
    timeline.signal(1);
    CHECK(timeline.value() == 7);
  });
}

TEST_CASE("timelines order work between any two queues") {
  on_each_device([](const Device& device) {
    const Device& host = Device::cpu();
    const Timeline timeline;
    const Buffer buffer = device.alloc_shared(4);
    Submitted last;
    for (std::uint32_t turn = 0; turn < 20; ++turn) {
      const Device& runner = turn % 2 == 0 ? device : host;
      CommandBuffer commands = runner.command_buffer();
      commands.wait(timeline, turn);
      record_fill(runner, commands, buffer, turn);
      commands.signal(timeline, turn + 1);
      last = commands.commit();
    }
    last.wait();
    CHECK(timeline.value() == 20);
    CHECK(*static_cast<const std::uint32_t*>(buffer.contents()) == 19);
  });
}

TEST_CASE("wait_for_capacity and drain block until enough work has ended") {
  on_each_device([](const Device& device) {
    const Timeline timeline;
    for (std::uint64_t value = 1; value <= 4; ++value) {
      CommandBuffer commands = device.command_buffer();
      commands.wait(timeline, value);
      commands.commit();
    }
    device.wait_for_capacity(5);
    CHECK(device.in_flight() == 4);
    const auto signal_soon = [&](std::uint64_t value) {
      return std::jthread([=] {
        std::this_thread::sleep_for(20ms);
        timeline.signal(value);
      });
    };
    const std::jthread first = signal_soon(2);
    device.wait_for_capacity(3);
    CHECK(device.in_flight() == 2);
    const std::jthread second = signal_soon(4);
    device.wait_for_capacity(0);
    CHECK(timeline.value() == 4);

    CommandBuffer commands = device.command_buffer();
    commands.wait(timeline, 5);
    const Submitted work = commands.commit();
    const std::jthread third = signal_soon(5);
    device.drain();
    CHECK(work.done());
  });
}

TEST_CASE("failed work wakes every waiter with the error, and later work runs") {
  on_each_device([](const Device& device) {
    const Buffer buffer = private_buffer(device, Words{1});
    const Timeline timeline;
    std::atomic<int> errors = 0;
    std::vector<std::jthread> waiters;
    for (int i = 0; i < 3; ++i) {
      waiters.emplace_back(
          [&] { errors += message_of<BackendError>([&] { timeline.wait(2); }).empty() ? 0 : 1; });
    }
    faults::inject(faults::Site::CommandBuffer, 1);
    std::vector<Submitted> chain;
    for (std::uint64_t value = 0; value < 2; ++value) {
      CommandBuffer commands = device.command_buffer();
      commands.wait(timeline, value);
      record_fill(device, commands, buffer, 2);
      commands.signal(timeline, value + 1);
      chain.push_back(commands.commit());
    }
    CommandBuffer dependent = device.command_buffer();
    dependent.wait(chain.front());
    chain.push_back(dependent.commit());

    waiters.clear();
    CHECK(errors == 3);
    CHECK_NOTHROW(device.drain());
    for (const Submitted& work : chain) CHECK_THROWS_AS(work.wait(), BackendError);
    CHECK(faults::injected(faults::Site::CommandBuffer) == 1);
    CHECK(contents_of<std::uint32_t>(buffer) == Words{1});
    fill(device, buffer, 3).wait();
    CHECK(contents_of<std::uint32_t>(buffer) == Words{3});
    timeline.signal(3);
    CHECK_NOTHROW(timeline.wait(3));
  });
}

TEST_CASE("a completion handler runs once, with the error, before the waiters wake") {
  on_each_device([](const Device& device) {
    for (const bool fails : {false, true}) {
      std::vector<bool> errors;
      CommandBuffer commands = device.command_buffer();
      CHECK_THROWS_AS(commands.on_completion({}), InvalidArgument);
      record_fill(device, commands, device.alloc_private(4), 1);
      commands.on_completion(
          [&](const std::exception_ptr& error) { errors.push_back(error != nullptr); });
      if (fails) faults::inject(faults::Site::CommandBuffer, 1);
      CHECK(message_of<BackendError>([&] { commands.commit().wait(); }).empty() != fails);
      CHECK(errors == std::vector{fails});
    }
  });
}

TEST_CASE("many threads commit to one queue and wait") {
  on_each_device([](const Device& device) {
    std::atomic<int> wrong = 0;
    std::vector<std::jthread> threads;
    for (std::uint32_t thread = 0; thread < 6; ++thread) {
      threads.emplace_back([&, thread] {
        for (std::uint32_t value = thread; value < 1200; value += 6) {
          const Buffer buffer = device.alloc_private(400);
          const Submitted work = fill(device, buffer, value);
          if (value % 4 == 0) work.wait();
          if (value % 5 == 0) device.wait_for_capacity(2);
          wrong += contents_of<std::uint32_t>(buffer) == Words(100, value) ? 0 : 1;
        }
      });
    }
    threads.clear();
    CHECK(wrong == 0);
  });
}

}  // namespace ferrule::testing
