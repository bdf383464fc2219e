// What is particular to the Metal driver, as the stand-in sees it.
#include <sys/wait.h>

#include <thread>

#include "ferrule/metal_import.h"
#include "helpers.h"
#include "runtime/metal/gpu.h"
#include "runtime/queue/queue.h"
#include "stand_in/controls.h"

namespace ferrule::testing {
namespace {

using namespace std::chrono_literals;
namespace objc = detail::metal;
using Words = std::vector<std::uint32_t>;

/// How far the stand-in's count of `what` moves while `action` runs.
template <typename Action>
long change_in(const char* what, Action action) {
  const long before = stand_in_count(what);
  action();
  return stand_in_count(what) - before;
}

/// An application's MTLSharedEvent.
class Event {
 public:
  explicit Event(const Device& device) {
    const objc::Pool pool;
    object_ = objc::Object::adopt(
        objc::selectors::new_shared_event(static_cast<objc::Id>(device.native_handle())));
  }

  [[nodiscard]] void* get() const { return object_.get(); }
  void signal(std::uint64_t value) const {
    const objc::Pool pool;
    objc::selectors::set_signaled_value(object_, value);
  }
  [[nodiscard]] bool reaches(std::uint64_t value, std::uint64_t milliseconds) const {
    const objc::Pool pool;
    return objc::selectors::wait_until_signaled(object_, value, milliseconds);
  }

 private:
  objc::Object object_;
};

/// Keeps the GPU from what is committed after it. Unlike a Gate, it lets that work reach Metal.
class Stall {
 public:
  explicit Stall(const Device& device) : event_(device) {
    CommandBuffer commands = device.command_buffer();
    metal::wait_for_event(commands, event_.get(), 1);
    commands.commit();
  }
  Stall(const Stall&) = delete;
  Stall& operator=(const Stall&) = delete;
  ~Stall() { event_.signal(1); }

 private:
  Event event_;
};

Device new_handle() { return Device::system_default().value(); }

void record_add(const Device& device, CommandBuffer& commands, const Arg& from, const Arg& to) {
  commands.dispatch(device.pipeline("add_float32"), {}, {4},
                    {from, from, to, Arg::value(std::uint64_t{4})});
}

}  // namespace

TEST_CASE("every selector is declared with the types that Metal gives it") {
  int checked = 0;
  for (const auto* selector = objc::Selector::newest(); selector != nullptr;
       selector = selector->older, ++checked) {
    const char* types = stand_in_types(selector->name);
    CHECK_MESSAGE(std::string(types == nullptr ? "unknown" : types) == selector->types,
                  std::string(selector->name));
  }
  CHECK(checked > 60);
}

TEST_CASE("another library's private buffer is copied") {
  const Buffer theirs = private_buffer(new_handle(), std::vector<float>{1, 2, 3, 4});
  const Buffer copy = metal::import_buffer(theirs.native_handle(), theirs.native_offset() + 4, 8);
  const auto* values = static_cast<const float*>(copy.contents());
  CHECK(std::vector(values, values + 2) == std::vector<float>{2, 3});
  CHECK_THROWS_AS(metal::import_buffer(theirs.native_handle(), 1, SIZE_MAX), InvalidArgument);
}

TEST_CASE("an architecture's name gives its generation and class") {
  const auto parsed = [](const char* name) {
    const auto [generation, size_class] = objc::parse_architecture(name);
    return std::pair(generation.value_or(-1), size_class.value_or('?'));
  };
  CHECK(parsed("applegpu_g16s") == std::pair(16, 's'));
  CHECK(parsed("applegpu_g13") == std::pair(13, '?'));
  for (const char* other :
       {"", "air64_v27", "applegpu_g", "applegpu_gs", "applegpu_g1x2s", "applegpu_g99999999999d"}) {
    CHECK_MESSAGE(parsed(other) == std::pair(-1, '?'), std::string(other));
  }
}

TEST_CASE("a barrier goes in for each kind of hazard, and for nothing else") {
  const Device device = new_handle();
  const std::vector<float> ones(8, 1);
  const Buffer a = private_buffer(device, ones);
  const Buffer b = private_buffer(device, ones);
  const Buffer c = private_buffer(device, ones);
  const auto barriers = [&](const Arg& first_from, const Arg& first_to, const Arg& from,
                            const Arg& to) {
    return change_in("barriers", [&] {
      CommandBuffer commands = device.command_buffer();
      record_add(device, commands, first_from, first_to);
      record_add(device, commands, from, to);
      commands.commit().wait();
    });
  };
  CHECK(barriers(Arg::read(a), Arg::write(b), Arg::read(a), Arg::write(c)) == 0);
  CHECK(barriers(Arg::read(a), Arg::write(b), Arg::read(b), Arg::write(c)) == 1);
  CHECK(barriers(Arg::read(a), Arg::write(b), Arg::read(c), Arg::write(b)) == 1);
  CHECK(barriers(Arg::read(a), Arg::write(b), Arg::read(c), Arg::write(a)) == 1);
  CHECK(barriers(Arg::read(a), Arg::write(b).within(0, 16), Arg::read(a),
                 Arg::write(b, 16).within(16, 16)) == 0);
}

TEST_CASE("long work is cut into command buffers that keep their order and their objects") {
  const Device device = new_handle();
  const Buffer x = private_buffer(device, std::vector<float>(4, 0x1p-100F));
  {
    const Stall stall(device);
    CHECK(change_in("command buffers", [&] {
            CommandBuffer commands = device.command_buffer();
            for (int i = 0; i < 120; ++i) record_add(device, commands, Arg::read(x), Arg::write(x));
            commands.commit();
          }) == 3);
    // Neither its memory nor the view of it may go while the GPU has yet to run.
    device.set_cache_limit(0);
    fill(device, device.alloc_private(4 * mebibyte), 1);
    const auto host = std::make_shared<Words>(1024);
    fill(device, device.wrap(host->data(), 4096, [host] {}), 1);
  }
  CHECK(contents_of<float>(x) == std::vector<float>(4, 0x1p20F));
}

TEST_CASE("a file and the host's arrays reach the GPU with no copy") {
  const TemporaryFolder folder;
  const std::filesystem::path path = folder.path() / "weights.safetensors";
  const StreamScope scope(default_stream(gpu));
  save_safetensors(path, {{"w", arange(mebibyte, Dtype::Float32, cpu)}});
  const Device& device = Device::get(gpu);
  const MemoryStats idle = device.memory();
  const Array weights = load_safetensors(path, {}, {.mapped = true}).arrays.at("w");
  CHECK(change_in("viewed bytes", [&] { CHECK(max(weights).item<float>() == mebibyte - 1); }) >=
        4 * mebibyte);
  CHECK(device.memory().mapped >= idle.mapped + 4 * mebibyte);

  const Array made = ones({1024, 1024}, Dtype::Float32, cpu);
  const Array doubled = made * 2;
  CHECK(sum(doubled, {}, false, cpu).item<float>() == 2 * mebibyte);
  CHECK(device.memory().active < idle.active + 9 * mebibyte);
  CHECK(device.memory().active == Device::cpu().memory().active);
}

TEST_CASE("residency sets hold what fits the wired limit") {
  const TemporaryFolder folder;
  const Device device = new_handle();
  const auto wired = [&] {
    CHECK(device.memory().wired == stand_in_count("wired bytes"));
    return device.memory().wired / mebibyte;
  };
  const Buffer mapped = device.map_file(folder.write("file", std::string(mebibyte, 'x')));
  device.set_wired_limit(301 * mebibyte);
  Buffer first = device.alloc_private(150 * mebibyte);
  const Buffer second = device.alloc_private(150 * mebibyte);
  const Buffer too_much = device.alloc_private(2 * mebibyte);
  CHECK(wired() == 301);
  CHECK(device.memory().wired_mapped == mebibyte);
  CHECK(device.memory().residency_sets == 2);
  device.set_wired_limit(400 * mebibyte);
  CHECK(wired() == 303);
  fill(device, too_much, 1).wait();
  first = {};
  device.clear_cache();
  CHECK(wired() == 153);
  device.set_wired_limit(100 * mebibyte);
  CHECK(wired() <= 3);
  device.set_wired_limit(0);
  CHECK(wired() == 0);
}

TEST_CASE("a buffer stays unwired and usable if Metal has no residency set for it") {
  const Device device = new_handle();
  stand_in_fail("residency set", -1);
  device.set_wired_limit(64 * mebibyte);
  const Buffer buffer = device.alloc_private(mebibyte);
  stand_in_fail("residency set", 0);
  CHECK(device.memory().wired == 0);
  fill(device, buffer, 4).wait();
  CHECK(contents_of<std::uint32_t>(buffer).back() == 4);
}

TEST_CASE("a nil from Metal is an error that names it, and the next try works") {
  const Device device = new_handle();
  const TemporaryFolder folder;
  const auto cause = [](const char* kind, auto action) {
    stand_in_fail(kind, -1);
    std::string message = message_of<Error>(action);
    stand_in_fail(kind, 0);
    CHECK_NOTHROW((void)action());
    return message;
  };
  CHECK(contains(cause("buffer", [&] { return device.alloc_private(mebibyte); }),
                 "the system has no more"));
  CHECK(contains(cause("buffer", [&] { return device.map_file(folder.write("file", "x")); }),
                 "refused"));
  CHECK(contains(cause("library", [&] { return device.pipeline("fill_uint32"); }),
                 "service was interrupted"));
  CHECK(contains(cause("pipeline", [&] { return device.pipeline("add_float32"); }),
                 "internal error"));
  CHECK(contains(cause("encoder", [&] { fill(device, device.alloc_private(4), 1).wait(); }),
                 "an encoder"));
  CHECK(contains(cause("queue", new_handle), "a command queue"));
}

TEST_CASE("source that Metal would refuse is refused, with the reason") {
  const Device device = new_handle();
  const auto cause = [&](const std::string& source) {
    return message_of<PipelineError>(
        [&] { return device.pipeline_from_source("k", [&] { return source; }); });
  };
  CHECK(contains(cause("kernel void k(device double* x) { *x = 1; }"), "double"));
  CHECK(contains(cause("kernel void k(threadgroup int* x [[threadgroup(0)]]) {}"), "no buffer"));
  CHECK(contains(cause("namespace n { kernel void k() {} }"), "no entry point"));
  CHECK_THROWS_AS((void)device.pipeline_from_source("k", [] { return "// \xff"; }),
                  InvalidArgument);
  const Pipeline pipeline =
      device.pipeline_from_source("k", [] { return "kernel void k(device long* x) {}"; });
  const Buffer buffer = device.alloc_private(16);
  const auto refusal = [&](std::size_t offset, std::uint32_t threads) {
    return message_of<InvalidArgument>([&] {
      device.command_buffer().dispatch(pipeline, {}, {threads}, {Arg::write(buffer, offset)});
    });
  };
  CHECK(contains(refusal(4, 1), "aligned"));
  CHECK(contains(refusal(12, 1), "4 bytes"));
  CHECK(contains(refusal(0, 1024), "832"));
}

TEST_CASE("a command buffer that fails wakes its waiters, and later work gets a new queue") {
  const Device device = new_handle();
  const Buffer buffer = private_buffer(device, Words{1});
  const Event event(device);
  const Timeline timeline;
  Submitted failed;
  Submitted behind;
  {
    const Stall stall(device);
    CommandBuffer commands = device.command_buffer();
    record_fill(device, commands, buffer, 2);
    metal::signal_event(commands, event.get(), 1);
    commands.signal(timeline, 1);
    stand_in_fail("execution", 1);
    failed = commands.commit();
    behind = fill(device, buffer, 3);
  }
  CHECK(event.reaches(1, 30'000));
  CHECK_THROWS_AS(timeline.wait(1), BackendError);
  const std::string message = message_of<BackendError>([&] { failed.wait(); });
  CHECK_MESSAGE(contains(message, "Address Fault"), message);
  CHECK_THROWS_AS(behind.wait(), BackendError);
  CHECK(change_in("queues", [&] { fill(device, buffer, 4).wait(); }) == 1);
  CHECK(contents_of<std::uint32_t>(buffer) == Words{4});
}

TEST_CASE("an array whose work failed on the GPU is an error, and new ones are right") {
  const Array x = arange(100, Dtype::Int32, gpu);
  eval(x);
  const Array lost = x * 2;
  stand_in_fail("execution", 1);
  CHECK_THROWS_AS(eval(lost), BackendError);
  CHECK(sum(x * 2).item<int>() == 9900);
}

TEST_CASE("an application's events hold work back and learn of its end") {
  const Device device = new_handle();
  const Buffer buffer = device.alloc_shared(4);
  const Event event(device);
  CommandBuffer commands = device.command_buffer();
  CHECK_THROWS_AS(metal::wait_for_event(commands, nullptr, 1), InvalidArgument);
  metal::wait_for_event(commands, event.get(), 1);
  record_fill(device, commands, buffer, 7);
  metal::signal_event(commands, event.get(), 2);
  commands.commit();
  CHECK_FALSE(event.reaches(2, 20));
  event.signal(1);
  CHECK(event.reaches(2, 30'000));
  CHECK(*static_cast<const std::uint32_t*>(buffer.contents()) == 7);
}

TEST_CASE("a handle that is dropped gives back every object that it made") {
  const TemporaryFolder folder;
  const auto use_a_handle = [&] {
    const Device device = new_handle();
    device.set_wired_limit(64 * mebibyte);
    const Buffer mapped = device.map_file(folder.write("file", "abcd"));
    const Buffer buffer = private_buffer(device, Words(1000));
    (void)device.pipeline_from_source("k", [] { return "kernel void k() {}"; });
    CHECK_THROWS((void)device.pipeline_from_source("bad", [] { return "bad"; }));
    stand_in_fail("execution", 1);
    CHECK_THROWS(fill(device, buffer, 1).wait());
    fill(device, device.alloc_shared(mebibyte), 1);
    CommandBuffer dropped = device.command_buffer();
    record_fill(device, dropped, buffer, 2);
    CHECK(contents_of<std::uint32_t>(buffer) == Words(1000));
    device.drain();
  };
  // A queue's threads keep it for a moment after its last work.
  const auto census_at_rest = [] {
    while (detail::Queue::all().size() > Device::all().size()) std::this_thread::sleep_for(10ms);
    std::this_thread::sleep_for(500ms);
    return std::string(stand_in_census());
  };
  const std::string before = census_at_rest();
  use_a_handle();
  CHECK(census_at_rest() == before);
}

TEST_CASE("a forked child is told that it cannot use Metal, and leaves it alone") {
  const Array x = arange(100, Dtype::Int32, gpu) + 1;
  eval(x);
  const pid_t child = fork();
  if (child == 0) {
    const bool is_told = contains(message_of<BackendError>([&] { eval(x * x); }), "forked");
    _exit(is_told ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  CHECK(status == 0);
}

}  // namespace ferrule::testing
