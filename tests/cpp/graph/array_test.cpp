// Where arrays meet the runtime: buffers, pointers, custom ops and queues.
#include <atomic>
#include <chrono>
#include <thread>

#include "helpers.h"

namespace ferrule::testing {
namespace {

using Floats = std::vector<float>;

/// (2 x, 3 x), as one node.
std::vector<Array> double_and_triple(const Array& x, int& recordings) {
  const ArraySpec specs[] = {{x.shape(), Dtype::Float32}, {x.shape(), Dtype::Float32}};
  const auto count = static_cast<std::uint64_t>(x.size());
  const auto record = [&recordings, count](const Device& device, CommandBuffer& commands,
                                           std::span<const Arg> in, std::span<const Arg> out) {
    ++recordings;
    for (std::size_t i = 0; i < 2; ++i) {
      commands.dispatch(device.pipeline("scale_float32"), grid_for(count), usual_group,
                        {in[0], out[i], Arg::value(2.0F + i), Arg::value(count)});
    }
  };
  return custom_op("double_and_triple", {&x, 1}, specs, record);
}

}  // namespace

TEST_CASE("an array wraps a buffer with no copy, and waits for its writer") {
  on_each_device([](const Device& device) {
    const Buffer buffer = private_buffer(device, Floats{0, 1, 2, 3, 4, 5});
    const Array reversed = Array::from_buffer(buffer, {2, 2}, Dtype::Float32, 20, {-3, -1});
    CHECK((reversed + 0).to_vector<float>() == Floats{5, 4, 2, 1});
    const DeviceView view = reversed.device_view();
    CHECK(view.buffer == buffer);
    CHECK(view.offset_bytes == 20);
    CHECK(view.strides == Strides{-3, -1});

    CHECK_THROWS_AS(Array::from_buffer(buffer, {7}, Dtype::Float32), InvalidArgument);
    CHECK_THROWS_AS(Array::from_buffer(buffer, {2}, Dtype::Float32, 0, {-1}), InvalidArgument);
    CHECK_THROWS_AS(Array::from_buffer(buffer, {3}, Dtype::Float32, 0, {INT64_MAX}),
                    InvalidArgument);
    CHECK_THROWS_AS(Array::from_buffer(buffer, {1}, Dtype::Float32, 2), InvalidArgument);

    const Gate gate(device);
    const Array later =
        Array::from_buffer(buffer, {6}, Dtype::UInt32, 0, {}, fill(device, buffer, 7));
    const Array total = sum(later, {}, false, cpu);
    const std::jthread opener([&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      gate.open();
    });
    CHECK(total.item<int>() == 42);
  });
}

TEST_CASE("a caller's memory is never overwritten, and is let go with the last array") {
  on_each_device([](const Device& /*device*/) {
    Floats values{1, 2, 3};
    bool released = false;
    const Array doubled =
        Array::from_buffer(Device::cpu().wrap(values.data(), 12, [&] { released = true; }), {3},
                           Dtype::Float32) *
        2;
    CHECK_FALSE(released);
    CHECK(doubled.to_vector<float>() == Floats{2, 4, 6});
    CHECK(values == Floats{1, 2, 3});
    CHECK(released);
  });
}

TEST_CASE("an array's buffer feeds the caller's own dispatch") {
  on_each_device([](const Device& device) {
    const DeviceView view = (arange(4, Dtype::Float32) + 1).device_view();
    const Buffer out = device.alloc_shared(16);
    const Timeline timeline;
    CommandBuffer commands = device.command_buffer();
    commands.wait(view.ready);
    const Arg in = Arg::read(view.buffer, view.offset_bytes);
    commands.dispatch(device.pipeline("add_float32"), {}, usual_group,
                      {in, in, Arg::write(out), Arg::value(std::uint64_t{4})});
    commands.signal(timeline, 1);
    commands.commit();
    timeline.wait(1);
    CHECK(static_cast<const float*>(out.contents())[3] == 8);
  });
}

TEST_CASE("a node with several outputs runs once, whichever are asked for") {
  on_each_device([](const Device& device) {
    const std::size_t idle = device.memory().active;
    int recordings = 0;
    const Array x = transpose(reshape(arange(4, Dtype::Float32), {2, 2}));
    std::vector<Array> outputs = double_and_triple(x, recordings);
    CHECK((outputs[1] + 1).to_vector<float>() == Floats{1, 7, 4, 10});
    CHECK((outputs[0] + outputs[1]).to_vector<float>() == Floats{0, 10, 5, 15});
    CHECK(outputs[0].to_vector<float>() == Floats{0, 4, 2, 6});
    CHECK(recordings == 1);

    outputs = double_and_triple(x, recordings);
    const Array difference = outputs[1] - outputs[0];
    const Array twice = double_and_triple(x, recordings)[0] + double_and_triple(x, recordings)[0];
    outputs.clear();
    CHECK((difference + twice).to_vector<float>() == Floats{0, 10, 5, 15});
    CHECK(recordings == 4);
    CHECK(device.memory().active <= idle + 4 * 256);
  });
}

TEST_CASE("an op that evaluates while it records is refused, and leaves its input whole") {
  const Array x = arange(4) + 1;
  const ArraySpec spec{{4}, Dtype::Int32};
  const std::vector<Array> outputs =
      custom_op("impatient", {&x, 1}, {&spec, 1}, [&](auto&&...) { eval(x * 2); });
  CHECK_THROWS_AS(eval(outputs[0]), InvalidArgument);
  CHECK(x.to_vector<int>() == std::vector<int>{1, 2, 3, 4});
}

TEST_CASE("async_eval returns before the work is done, but a full queue holds it back") {
  on_each_device([](const Device& device) {
    Array x = zeros({1000}, Dtype::Int32);
    eval(x);
    eval(x = x + 1);  // So that the kernel is built.
    const Gate gate(device);
    std::atomic<int> submitted = 0;
    std::jthread producer([&] {
      for (; submitted < 100; ++submitted) async_eval(x = x + 1);
    });
    while (device.in_flight() < 32) std::this_thread::yield();
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    CHECK(submitted < 32);
    gate.open();
    producer.join();
    CHECK(x.to_vector<int>() == std::vector<int>(1000, 101));
  });
}

TEST_CASE("a device's failure reaches whoever reads the result, or else synchronize") {
  on_each_device([](const Device& /*device*/) {
    const Array x = arange(100) + 1;
    eval(x);
    (void)message_of<Error>([] { synchronize(); });
    faults::inject(faults::Site::CommandBuffer, 1);
    const Array failed = x * 2;
    async_eval(failed);
    CHECK_THROWS_AS(synchronize(), BackendError);
    CHECK_NOTHROW(synchronize());
    CHECK_THROWS_AS(eval(failed), BackendError);
    CHECK_THROWS_AS((void)sum(failed).item<int>(), BackendError);
    CHECK(sum(x * 2).item<int>() == 10100);
    CHECK_NOTHROW(synchronize());
  });
}

TEST_CASE("threads evaluate graphs that share lazy nodes") {
  on_each_device([](const Device& /*device*/) {
    for (int round = 0; round < 30; ++round) {
      const Array square = reshape(arange(64 * 64, Dtype::Float32) % 3, {64, 64});
      std::vector<Array> results;
      {
        const Array shared = matmul(square, ones({64, 64})) + round;
        for (int thread = 0; thread < 4; ++thread) results.push_back(sum(shared * thread + shared));
      }
      std::vector<float> values(results.size());
      {
        std::vector<std::jthread> threads;
        for (std::size_t i = 0; i < results.size(); ++i) {
          threads.emplace_back([&, i] {
            if (i % 2 == 0) async_eval(results[i], results[3 - i]);
            values[i] = results[i].item<float>();
          });
        }
      }
      for (int thread = 0; thread < 4; ++thread) {
        CHECK(values[thread] == static_cast<float>((thread + 1) * (64 * 4095 + 4096 * round)));
      }
    }
  });
}

}  // namespace ferrule::testing
