// One short check of each feature of the runtime.
#include <fmt/format.h>

#include <algorithm>
#include <chrono>

#include <fstream>
#include <numeric>

#include "base/environment.h"
#include "base/sizes.h"
#include "ferrule/faults.h"
#include "ferrule/metal.h"
#include "ferrule/profile.h"
#include "ferrule/selftest.h"
#include "runtime/metal/selectors.h"

namespace ferrule::selftest {
namespace {

using detail::mebibyte;
using Floats = std::vector<float>;

struct Skipped {
  std::string reason;
};

void expect(bool holds, const char* otherwise) {
  if (!holds) throw Error(otherwise);
}

/// Whether it throws an `Expected` whose message has `part`.
template <typename Expected, typename Action>
bool refuses(Action action, std::string_view part) {
  try {
    (void)action();
  } catch (const Expected& error) {
    return std::string_view(error.what()).find(part) != std::string_view::npos;
  }
  return false;
}

/// 1, 2, 3 and so on, times `factor`.
Floats counting(std::size_t count, float factor = 1) {
  Floats values(count);
  for (std::size_t i = 0; i < count; ++i) values[i] = factor * static_cast<float>(i + 1);
  return values;
}

Floats contents_of(const Buffer& buffer) {
  Floats values(buffer.size() / sizeof(float));
  buffer.download(values.data(), buffer.size());
  return values;
}

class Checks {
 public:
  Checks(const Device& device, const std::filesystem::path& scratch)
      : device_(device), scratch_(scratch) {}

  void shared_buffers() const {
    const Buffer buffer = device_.alloc_shared(count * sizeof(float));
    auto* values = static_cast<float*>(buffer.contents());
    expect(std::count(values, values + count, 0.0F) == count, "a new one is not zero");
    std::iota(values, values + count, 1.0F);
    add(buffer, buffer, buffer).wait();
    expect(Floats(values, values + count) == counting(count, 2),
           "the host and the device see different bytes");
  }

  void private_buffers() const {
    std::vector<std::uint8_t> bytes(5 * mebibyte + 3);
    for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] = i % 251;
    const Buffer first = device_.alloc_private(bytes.size());
    const Buffer second = device_.alloc_private(bytes.size());
    first.upload(bytes.data(), bytes.size());
    CommandBuffer commands = device_.command_buffer();
    commands.copy(first, 1, second, 2, 1001);
    commands.commit();

    std::vector<std::uint8_t> back(bytes.size());
    first.download(back.data(), back.size());
    expect(back == bytes, "a download differs from the upload");
    second.download(back.data(), 1001, 2);
    expect(std::equal(&bytes[1], &bytes[1002], back.begin()),
           "a copy between odd offsets is wrong");
  }

  void mapped_file() const {
    const Floats values = counting(count);
    std::ofstream(scratch_ / "values", std::ios::binary)
        .write(reinterpret_cast<const char*>(values.data()), count * sizeof(float));
    const Buffer mapped = device_.map_file(scratch_ / "values");
    const Buffer out = device_.alloc_private(mapped.size());
    add(mapped, mapped, out);
    expect(contents_of(out) == counting(count, 2), "a kernel reads it wrongly");
  }

  void wrapped_memory() const {
    if (!device_.info().has_unified_memory) throw Skipped{"the device has memory of its own"};
    Floats values = counting(count);
    const Buffer buffer = device_.wrap(values.data(), count * sizeof(float));
    add(buffer, buffer, buffer).wait();
    expect(values == counting(count, 2), "a kernel's writes did not reach it");
  }

  /// Two chains, interleaved, so that some dispatches need a barrier and some do not.
  void ordering() const {
    const Buffer step = upload(counting(count));
    const Buffer totals[] = {upload(Floats(count)), upload(Floats(count))};
    for (int round = 0; round < 3; ++round) {
      CommandBuffer commands = device_.command_buffer();
      for (int i = 0; i < 60; ++i) record_add(commands, totals[i % 2], step, totals[i % 2]);
      commands.commit();
    }
    for (const Buffer& total : totals)
      expect(contents_of(total) == counting(count, 90),
             "a dispatch missed an earlier one's writes");
  }

  void function_constants() const {
    const Buffer x = upload({1, 2, 3});
    const Buffer out = upload({100, 100, 100});
    CommandBuffer commands = device_.command_buffer();
    commands.dispatch(
        device_.pipeline("scale_float32", {{0, true}, {1, 3}}), {}, {4},
        {Arg::read(x), Arg::write(out), Arg::value(2.0F), Arg::value(std::uint64_t{3})});
    commands.commit();
    expect(contents_of(out) == Floats{102, 116, 154}, "the kernel ignores its constants");
  }

  void kernel_from_source() const {
    if (device_.id() == cpu) throw Skipped{"the CPU compiles nothing"};
    const char* source =
        is_metal()
            ? "kernel void selftest_negate(device float* x [[buffer(0)]], uint i "
              "[[thread_position_in_grid]]) { x[i] = -x[i]; }"
            : "extern \"C\" __global__ void selftest_negate(float* x) { x[threadIdx.x] *= -1; }";
    const Buffer x = upload(counting(3));
    CommandBuffer commands = device_.command_buffer();
    commands.dispatch(device_.pipeline_from_source("selftest_negate", [&] { return source; }), {},
                      {3}, {Arg::write(x)});
    commands.commit();
    expect(contents_of(x) == counting(3, -1), "the kernel's result is wrong");
    const auto broken = [&] {
      return device_.pipeline_from_source("selftest_broken", [] { return "no_such_type x;"; });
    };
    expect(refuses<PipelineError>(broken, "no_such_type"), "the compiler's message is lost");
  }

  void timelines() const {
    const Timeline timeline;
    const Buffer x = upload(counting(count));
    CommandBuffer commands = device_.command_buffer();
    commands.wait(timeline, 1);
    record_add(commands, x, x, x);
    commands.signal(timeline, 2);
    commands.commit();
    const bool ran_early = timeline.wait_for(2, std::chrono::milliseconds(20));
    timeline.signal(1);
    timeline.wait(2);
    expect(!ran_early && contents_of(x) == counting(count, 2), "work did not wait for its signal");
  }

  void metal_events() const {
    using namespace detail::metal;
    require_metal();
    const Pool pool;
    const Object event =
        Object::adopt(selectors::new_shared_event(static_cast<Id>(device_.native_handle())));
    const Buffer x = upload(counting(count));
    CommandBuffer commands = device_.command_buffer();
    ferrule::metal::wait_for_event(commands, event.get(), 1);
    record_add(commands, x, x, x);
    ferrule::metal::signal_event(commands, event.get(), 2);
    commands.commit();
    const bool ran_early = selectors::wait_until_signaled(event, 2, 20);
    selectors::set_signaled_value(event, 1);
    expect(selectors::wait_until_signaled(event, 2, 30'000), "the event was never signalled");
    expect(!ran_early && contents_of(x) == counting(count, 2), "work did not wait for its event");
  }

  void failed_work() const {
    const Buffer x = upload(counting(count));
    faults::inject(faults::Site::CommandBuffer, 1);
    expect(refuses<BackendError>([&] { add(x, x, x).wait(); }, ""), "its waiter got no error");
    add(x, x, x).wait();
    expect(contents_of(x) == counting(count, 2), "the work after it is wrong");
  }

  void memory_limit() const {
    device_.clear_cache();
    const MemoryStats idle = device_.memory();
    const memory::LimitScope scope(idle.active_with_mapped + idle.fragmented + 48 * mebibyte, false,
                                   device_.id());
    const auto request = [&] { return device_.alloc_private(32 * mebibyte); };
    Buffer first = request();
    expect(device_.memory().active == idle.active + 32 * mebibyte, "a buffer is not counted");
    expect(refuses<OutOfMemory>(request, "32.00 MiB"), "a request past the limit was granted");
    first = {};
    const std::uint64_t allocations = device_.memory().system_allocations;
    first = request();
    expect(device_.memory().system_allocations == allocations, "the cache was not used");
  }

  void wiring() const {
    if (!device_.can_wire()) throw Skipped{"the system does not offer it"};
    device_.clear_cache();
    const std::size_t previous = device_.set_wired_limit(64 * mebibyte);
    const std::size_t before = device_.memory().wired;
    const Buffer buffer = (is_metal() ? device_ : Device::cpu()).alloc_shared(2 * mebibyte);
    const std::size_t after = device_.memory().wired;
    const Buffer x = upload(counting(count));
    add(x, x, x).wait();
    device_.set_wired_limit(previous);
    expect(after == before + buffer.size(), "a buffer that fits was not wired");
  }

  void kernel_times() const {
    const Buffer x = upload(counting(count));
    profile::reset();
    const bool was_on = profile::enable(true);
    add(x, x, x).wait();
    profile::enable(was_on);
    const std::vector<profile::Entry> report = profile::report();
    profile::reset();
    expect(report.size() == 1 && report[0].seconds > 0 && report[0].seconds < 10,
           "a kernel has no plausible time");
  }

  void json_capture() const { capture(scratch_ / "trace.json"); }

  void metal_capture() const {
    require_metal();
    if (detail::environment_text("MTL_CAPTURE_ENABLED") != "1")
      throw Skipped{"MTL_CAPTURE_ENABLED is not 1"};
    capture(scratch_ / "trace.gputrace");
  }

 private:
  static constexpr std::size_t count = 10'007;

  [[nodiscard]] bool is_metal() const { return device_.info().backend == Backend::Metal; }
  void require_metal() const {
    if (!is_metal()) throw Skipped{"it is for Metal"};
  }

  [[nodiscard]] Buffer upload(const Floats& values) const {
    Buffer buffer = device_.alloc_private(values.size() * sizeof(float));
    buffer.upload(values.data(), buffer.size());
    return buffer;
  }

  void record_add(CommandBuffer& commands, const Buffer& a, const Buffer& b,
                  const Buffer& out) const {
    commands.dispatch(
        device_.pipeline("add_float32"), {count / 256 + 1}, {256},
        {Arg::read(a), Arg::read(b), Arg::write(out), Arg::value(std::uint64_t{count})});
  }

  Submitted add(const Buffer& a, const Buffer& b, const Buffer& out) const {
    CommandBuffer commands = device_.command_buffer();
    record_add(commands, a, b, out);
    return commands.commit();
  }

  void capture(const std::filesystem::path& path) const {
    const Buffer x = upload(counting(count));
    start_capture(path);
    add(x, x, x);
    stop_capture();
    expect(std::filesystem::exists(path) && !std::filesystem::is_empty(path),
           "nothing was written");
  }

  const Device& device_;
  const std::filesystem::path& scratch_;
};

constexpr std::pair<std::string_view, void (Checks::*)() const> checks[] = {
    {"shared buffers", &Checks::shared_buffers},
    {"private buffers", &Checks::private_buffers},
    {"mapped file", &Checks::mapped_file},
    {"wrapped memory", &Checks::wrapped_memory},
    {"ordering", &Checks::ordering},
    {"function constants", &Checks::function_constants},
    {"kernel from source", &Checks::kernel_from_source},
    {"timelines", &Checks::timelines},
    {"Metal events", &Checks::metal_events},
    {"failed work", &Checks::failed_work},
    {"memory limit", &Checks::memory_limit},
    {"wiring", &Checks::wiring},
    {"kernel times", &Checks::kernel_times},
    {"JSON capture", &Checks::json_capture},
    {"Metal capture", &Checks::metal_capture}};

}  // namespace

std::vector<std::string> runtime_checks() {
  std::vector<std::string> names;
  for (const auto& [name, check] : checks) names.emplace_back(name);
  return names;
}

std::optional<std::string> run_check(std::string_view name, const Device& device,
                                     const std::filesystem::path& scratch) {
  for (const auto& [known, check] : checks) {
    if (known != name) continue;
    try {
      (Checks(device, scratch).*check)();
    } catch (const Skipped& skipped) {
      return skipped.reason;
    }
    return std::nullopt;
  }
  throw InvalidArgument(fmt::format("the self-test has no check named '{}'.", name));
}

}  // namespace ferrule::selftest
