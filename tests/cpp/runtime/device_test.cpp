// Handles, facts and pipelines, on each device.
#include <atomic>
#include <thread>

#include "helpers.h"

namespace ferrule::testing {
namespace {

constexpr auto metal_square = R"(
kernel void test_square(device float* values, uint i [[thread_position_in_grid]]) {
  values[i] *= values[i];
})";
constexpr auto cuda_square = R"(
extern "C" __global__ void test_square(float* values) {
  values[threadIdx.x] *= values[threadIdx.x];
})";

std::vector<float> scaled(const Device& device, const Constants& constants) {
  const Buffer x = private_buffer(device, std::vector<float>{1, 2, 3});
  const Buffer out = private_buffer(device, std::vector<float>{100, 100, 100});
  CommandBuffer commands = device.command_buffer();
  commands.dispatch(
      device.pipeline("scale_float32", constants), {}, usual_group,
      {Arg::read(x), Arg::write(out), Arg::value(2.0F), Arg::value(std::uint64_t{3})});
  commands.commit();
  return contents_of<float>(out);
}

}  // namespace

TEST_CASE("every device states its facts") {
  const std::vector<Device> devices = Device::all();
  CHECK(devices.front() == Device::cpu());
  CHECK(devices.size() == 1 + device_count(DeviceType::Gpu));
  for (const Device& device : devices) {
    const DeviceInfo& info = device.info();
    const bool is_gpu = device.id() != cpu;
    CHECK(Device::get(parse_device(to_string(device.id()))) == device);
    CHECK_FALSE(info.name.empty());
    CHECK_FALSE(info.architecture.empty());
    CHECK(info.recommended_working_set <= info.memory_size);
    CHECK(info.max_buffer_length >= info.recommended_working_set / (is_metal(device) ? 8 : 1));
    CHECK(info.max_threads_per_threadgroup == 1024);
    CHECK(device.free_memory() <= info.memory_size);
    if (!is_metal(device)) CHECK(info.generation.has_value() == is_gpu);
    CHECK((device.native_handle() != nullptr) == is_gpu);
    CHECK((device.native_queue() != nullptr) == is_gpu);
    CHECK(device.alloc_private(1).native_handle() != nullptr);
    if (info.backend == Backend::Cuda)
      CHECK(info.architecture == "sm_" + std::to_string(info.generation.value_or(0)));
  }
  CHECK(cuda::unavailable_reason().empty() == cuda::is_available());
  CHECK_THROWS_AS(parse_device("tpu"), InvalidArgument);
  CHECK_THROWS_AS(parse_device("cuda:63"), BackendError);
  CHECK_THROWS_AS(Device::get({DeviceType::Cpu, 1}), BackendError);
}

TEST_CASE("there is a handle on the GPU just if there is a GPU") {
  CHECK(Device::system_default().has_value() == is_available(gpu));
  CHECK(Device::shared().has_value() == is_available(gpu));
}

TEST_CASE("a new handle on the GPU has its own memory, queue and pipelines" *
          doctest::skip(!is_available(gpu))) {
  std::optional<Device> own = Device::system_default();
  const std::optional<Device> shared = Device::shared();
  CHECK(shared == Device::shared());
  CHECK(own != shared);
  CHECK_FALSE(own->pipeline("fill_uint32").same_as(shared->pipeline("fill_uint32")));
  const std::size_t active = shared->memory().active;
  const Buffer buffer = own->alloc_private(mebibyte);
  CHECK(own->memory().active == mebibyte);
  CHECK(shared->memory().active == active);
  own->set_memory_limit(64 * mebibyte);
  CHECK(own->memory().cache_limit == 64 * mebibyte);

  const Gate gate(*shared);
  const Submitted work = fill(*own, buffer, 9);
  own.reset();  // The buffer and the work keep it alive.
  work.wait();
  CHECK(contents_of<std::uint32_t>(buffer).back() == 9);
}

TEST_CASE("constants specialise a library kernel") {
  on_each_device([](const Device& device) {
    CHECK(scaled(device, {}) == std::vector<float>{2, 4, 6});
    CHECK(scaled(device, {{1, 3}}) == std::vector<float>{2, 16, 54});
    CHECK(scaled(device, {{1, 2}, {0, true}}) == std::vector<float>{102, 108, 118});

    const Pipeline pipeline = device.pipeline("scale_float32", {{0, true}, {1, 2}});
    CHECK(pipeline.name() == "scale_float32");
    CHECK(pipeline.execution_width() == (device.id() == cpu ? 1 : 32));
    CHECK(pipeline.same_as(device.pipeline("scale_float32", {{1, 2}, {0, true}})));
    CHECK_FALSE(pipeline.same_as(device.pipeline("scale_float32")));
    CHECK_THROWS_AS((void)device.pipeline("scale_float32", {{7, 1}}), InvalidArgument);
    CHECK_THROWS_AS((void)device.pipeline("scale_float32", {{1, 1}, {1, 2}}), InvalidArgument);
    CHECK(contains(message_of<MissingKernel>([&] { return device.pipeline("absent"); }), "absent"));
  });
}

TEST_CASE("a pipeline is built once however many threads ask, and again after a failure") {
  on_each_device([](const Device& device) {
    const Constants constants{{1, 11}};
    faults::inject(faults::Site::Compile, 1);
    const auto build = [&] { return device.pipeline("scale_float32", constants); };
    CHECK(contains(message_of<PipelineError>(build), "scale_float32"));

    const std::uint64_t before = counters().kernels_built;
    std::vector<std::optional<Pipeline>> pipelines(8);
    {
      std::vector<std::jthread> threads;
      for (auto& pipeline : pipelines) threads.emplace_back([&] { pipeline = build(); });
    }
    CHECK(counters().kernels_built == before + 1);
    for (const auto& pipeline : pipelines) CHECK(pipeline->same_as(*pipelines.front()));
  });
}

TEST_CASE("a GPU compiles source once, and reports the compiler's message") {
  on_each_device([](const Device& device) {
    const char* square_source = is_metal(device) ? metal_square : cuda_square;
    int calls = 0;
    const auto build = [&] {
      return device.pipeline_from_source("test_square", [&] { return ++calls, square_source; });
    };
    if (device.id() == cpu) {
      CHECK(contains(message_of<PipelineError>(build), "GPU"));
      return;
    }
    CHECK(build().same_as(build()));
    CHECK(calls == 1);
    const Buffer values = private_buffer(device, std::vector<float>{3, 1e-20F});
    CommandBuffer commands = device.command_buffer();
    commands.dispatch(build(), {}, {2}, {Arg::write(values)});
    commands.commit();
    CHECK(contents_of<float>(values)[0] == 9);
    if (!is_metal(device)) CHECK(contents_of<float>(values)[1] == 1e-20F * 1e-20F);  // A subnormal.

    const std::string message = message_of<PipelineError>([&] {
      return device.pipeline_from_source("broken", [] { return "\n\nint x = undeclared_name;"; });
    });
    CHECK(contains(message, "broken"));
    CHECK(contains(message, "undeclared_name"));
    CHECK(contains(message, is_metal(device) ? "source:3:" : "(3)"));
    CHECK_THROWS_AS((void)device.pipeline_from_source("misnamed", [&] { return square_source; }),
                    PipelineError);
  });
}

// It ruins the GPU for its process, so CTest runs it in one of its own.
TEST_CASE("after a fault that CUDA cannot recover from, the CPU goes on" * doctest::skip()) {
  REQUIRE_MESSAGE(cuda::is_available(), "there is no CUDA device");
  const std::optional<Device> device = Device::shared();
  const Array before = arange(1000) + 1;
  eval(before);
  const Timeline timeline;
  CommandBuffer commands = device->command_buffer();
  const auto source = [] { return R"(extern "C" __global__ void test_trap() { asm("trap;"); })"; };
  commands.dispatch(device->pipeline_from_source("test_trap", source), {}, {}, {});
  commands.signal(timeline, 1);
  const Submitted work = commands.commit();
  const std::jthread other([&] { CHECK_THROWS_AS(timeline.wait(1), BackendError); });
  CHECK_THROWS_AS(work.wait(), BackendError);
  CHECK_NOTHROW(device->drain());
  CHECK(contains(message_of<BackendError>([&] { eval(before * 2); }), "lost"));
  CHECK_THROWS_AS((void)device->alloc_private(detail::gibibyte), BackendError);
  CHECK_THROWS_AS((void)before.to_vector<int>(), BackendError);
  set_default_device(cpu);
  CHECK(sum(arange(5) * 2).item<int>() == 20);
}

}  // namespace ferrule::testing
