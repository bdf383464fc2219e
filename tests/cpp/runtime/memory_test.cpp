// Statistics, limits and wiring, on each device.
#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <thread>

#include "helpers.h"

namespace ferrule::testing {
namespace {

/// A figure of /proc/self/status, which are in KiB.
std::size_t process_status(std::string_view key) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(key)) return std::stoull(line.substr(key.size())) * kibibyte;
  }
  return 0;
}

/// Sanitizers keep shadow memory of their own, and turn mlock off.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__) || !defined(__linux__)
constexpr bool system_figures_are_true = false;
#else
constexpr bool system_figures_are_true = true;
#endif

}  // namespace

TEST_CASE("statistics follow a buffer through use, the cache and the system") {
  on_each_device([](const Device& device) {
    const MemoryStats idle = device.memory();
    CHECK(idle.cache == 0);
    CHECK(idle.peak == idle.active);
    CHECK(idle.residency_sets == 0);
    Buffer buffer = device.alloc_private(16 * mebibyte);
    CHECK(memory::active_memory() == idle.active_with_mapped + 16 * mebibyte);

    buffer = {};
    const MemoryStats freed = device.memory();
    CHECK(freed.active == idle.active);
    CHECK(freed.peak == idle.active + 16 * mebibyte);
    CHECK(freed.cache >= 16 * mebibyte);
    CHECK(freed.system_allocations == idle.system_allocations + 1);

    // A cached block is split for smaller requests, and merges again. Metal's stay whole.
    if (!is_metal(device)) (void)device.alloc_private(4 * mebibyte);
    (void)device.alloc_private(16 * mebibyte);
    CHECK(device.memory().system_allocations == freed.system_allocations);
    buffer = device.alloc_private(mebibyte);
    memory::reset_peak_memory();
    memory::clear_cache();
    CHECK(memory::peak_memory() == idle.active_with_mapped + mebibyte);
    CHECK(memory::cache_memory() == 0);
  });
  CHECK(memory::physical_memory() >= Device::cpu().info().memory_size);
}

TEST_CASE("a freed buffer counts as cache although it shares a page with a live one") {
  on_each_device([](const Device& device) {
    const Buffer neighbour = device.alloc_private(1024);
    Buffer buffer = device.alloc_private(4096);
    CHECK(memory::cache_memory() == 0);
    buffer = {};
    CHECK(memory::cache_memory() == 4096);
    const std::size_t held = held_by(device.memory());
    memory::clear_cache();
    CHECK(memory::cache_memory() == 0);
    CHECK(held_by(device.memory()) == held);
  });
}

TEST_CASE("the default limit follows the working set") {
  for (const Device& device : Device::all()) {
    // The CPU and Metal have one memory, and so one limit.
    const DeviceInfo info = metal::device_info().value_or(device.info());
    const auto working_set = static_cast<double>(info.recommended_working_set);
    const double expected =
        metal::is_available() ? std::min(working_set, 0.95 * info.memory_size) : 0.95 * working_set;
    CHECK(device.memory().memory_limit == doctest::Approx(expected));
  }
}

TEST_CASE("a request past the limit is refused, with the figures, and fits once there is room") {
  on_each_device([](const Device& device) {
    const std::size_t limit = leave_room(device, 32 * mebibyte);
    Buffer first = device.alloc_private(20 * mebibyte);
    const MemoryStats before = device.memory();
    try {
      (void)device.alloc_private(16 * mebibyte);
      FAIL("it was not refused");
    } catch (const Error& error) {
      CHECK(error.is_oom());
      for (const std::string& part :
           {std::string("16.00 MiB"), memory::format_size(limit),
            std::string("20.00 MiB (a private buffer)"), std::string("Raise the limit")}) {
        CHECK_MESSAGE(contains(error.what(), part), error.what());
      }
    }
    CHECK(device.memory().active == before.active);
    CHECK(device.memory().peak == before.peak);
    first = {};
    CHECK(device.alloc_private(28 * mebibyte).size() == 28 * mebibyte);
    CHECK(held_by(device.memory()) <= limit);
  });
}

TEST_CASE("free pages between live buffers make room") {
  on_each_device([](const Device& device) {
    const std::size_t limit = leave_room(device, 100 * mebibyte);
    std::vector<Buffer> buffers(6);
    for (Buffer& buffer : buffers) buffer = device.alloc_private(16 * mebibyte);
    for (std::size_t i = 0; i < buffers.size(); i += 2) buffers[i] = {};
    CHECK(device.alloc_private(40 * mebibyte).size() == 40 * mebibyte);
    CHECK(held_by(device.memory()) <= limit);
  });
}

TEST_CASE("a relaxed limit gives up the cache and is then passed") {
  on_each_device([](const Device& device) {
    const std::size_t limit = leave_room(device, 16 * mebibyte);
    CHECK(device.set_memory_limit(limit, true) == limit);
    (void)device.alloc_private(8 * mebibyte);
    Buffer large = device.alloc_private(32 * mebibyte);
    CHECK(device.memory().cache == 0);
    large = {};
    CHECK(held_by(device.memory()) <= limit);
  });
}

TEST_CASE("a limit below the use frees the cache and refuses what is new") {
  on_each_device([](const Device& device) {
    const Buffer kept = private_buffer(device, std::vector<int>(mebibyte, 7));
    (void)device.alloc_private(16 * mebibyte);
    const std::size_t before = device.memory().memory_limit;
    {
      const memory::LimitScope scope = memory::limit(mebibyte);
      CHECK(device.memory().cache == 0);
      CHECK_THROWS_AS((void)device.alloc_private(1), OutOfMemory);
      CHECK(contents_of<int>(kept).back() == 7);
    }
    CHECK(device.memory().memory_limit == before);
  });
}

TEST_CASE("the cache limit trims at once, and 0 turns caching off") {
  on_each_device([](const Device& device) {
    (void)device.alloc_private(32 * mebibyte);
    memory::set_cache_limit(8 * mebibyte);
    CHECK(memory::cache_memory() == (is_metal(device) ? 0 : 8 * mebibyte));
    CHECK(memory::set_cache_limit(0) == 8 * mebibyte);
    const std::size_t held = held_by(device.memory());
    (void)device.alloc_private(32 * mebibyte);
    CHECK(held_by(device.memory()) == held);
  });
}

TEST_CASE("a request waits for work in flight that holds the memory") {
  on_each_device([](const Device& device) {
    leave_room(device, 48 * mebibyte);
    const std::size_t idle = device.memory().active;
    const Gate gate(device);
    fill(device, device.alloc_private(32 * mebibyte), 1);
    CHECK(device.memory().active == idle + 32 * mebibyte);
    const std::jthread opener([&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      gate.open();
    });
    const Buffer second = device.alloc_private(32 * mebibyte);
    CHECK(gate.is_open());
    CHECK(device.memory().peak == idle + 32 * mebibyte);
  });
}

TEST_CASE("a request does not wait for ever for work that only its own thread could let go on") {
  on_each_device([](const Device& device) {
    leave_room(device, 48 * mebibyte);
    const Gate gate(device);
    fill(device, device.alloc_private(32 * mebibyte), 1);
    const auto request = [&] { return device.alloc_private(32 * mebibyte); };
    CHECK(contains(message_of<OutOfMemory>(request), "timeline"));
  });
}

TEST_CASE("a request above the longest buffer is refused with both sizes") {
  on_each_device([](const Device& device) {
    const std::size_t longest = device.info().max_buffer_length;
    for (const std::size_t size : {longest + 1, SIZE_MAX}) {
      const std::string message =
          message_of<OutOfMemory>([&] { return device.alloc_shared(size); });
      CHECK(contains(message, std::to_string(size)));
      CHECK(contains(message, std::to_string(longest)));
    }
  });
}

TEST_CASE("memory that the system refuses is an error that leaves all as it was" *
          doctest::skip(!system_figures_are_true)) {
  on_each_device([](const Device& device) {
    if (is_metal(device)) return;  // Its longest buffer may well fit.
    const std::size_t active = device.memory().active;
    device.set_memory_limit(SIZE_MAX);
    rlimit data{};
    getrlimit(RLIMIT_DATA, &data);
    const rlimit tight{process_status("VmData:") + 256 * mebibyte, data.rlim_max};
    if (device.id() == cpu) setrlimit(RLIMIT_DATA, &tight);
    // A GPU's own context takes some of its memory.
    const auto request = [&] { return device.alloc_private(device.info().max_buffer_length); };
    const std::string message = message_of<OutOfMemory>(request);
    setrlimit(RLIMIT_DATA, &data);
    CHECK_MESSAGE(contains(message, "the system has no more"), message);
    CHECK(device.memory().active == active);
    CHECK(device.alloc_private(mebibyte).size() == mebibyte);
  });
}

TEST_CASE("a mapped file counts against the host's limit, and is read-only") {
  const TemporaryFolder folder;
  const std::vector<float> values(mebibyte, 1.5F);
  const std::filesystem::path path = folder.write("values", bytes_of(values));
  on_each_device([&](const Device& device) {
    const Device& host = Device::cpu();
    const MemoryStats idle = host.memory();
    Buffer mapped = device.map_file(path);
    CHECK(mapped.is_read_only());
    CHECK(contents_of<float>(mapped) == values);
    CHECK(host.memory().mapped == idle.mapped + 4 * mebibyte);
    CHECK(host.memory().active == idle.active);
    CHECK(memory::peak_memory(cpu) == idle.active_with_mapped + 4 * mebibyte);
    CHECK(contains(message_of<InvalidArgument>([&] { return fill(device, mapped, 0); }), "mapped"));
    mapped = {};
    CHECK(host.memory().mapped == idle.mapped);

    CHECK(device.map_file(folder.write("empty", "")).size() == 0);
    CHECK(contains(message_of<IoError>([&] { return device.map_file("absent"); }), "absent"));
    CHECK_THROWS_AS((void)device.map_file(folder.path()), IoError);
    const memory::LimitScope scope = memory::limit(held_by(idle) + 3 * mebibyte, false, cpu);
    CHECK_THROWS_AS((void)device.map_file(path), OutOfMemory);
  });
}

TEST_CASE("the wired limit keeps the host's buffers resident, as far as they fit") {
  const TemporaryFolder folder;
  const std::filesystem::path path = folder.write("file", std::string(mebibyte, 'x'));
  on_each_device([&](const Device& device) {
    if (is_metal(device)) return;  // It wires its own buffers, in residency sets.
    const std::size_t locked = process_status("VmLck:");
    const std::size_t unit = device.can_wire() ? mebibyte : 0;
    const auto check_wired = [&](std::size_t units) {
      CHECK(device.memory().wired == units * unit);
      if (device.id() == cpu && system_figures_are_true) {
        CHECK(process_status("VmLck:") == locked + units * unit);
      }
    };
    const Buffer mapped = Device::cpu().map_file(path);
    CHECK(memory::set_wired_limit(3 * mebibyte) == 0);
    Buffer fits = Device::cpu().alloc_shared(2 * mebibyte);
    const Buffer too_much = Device::cpu().alloc_shared(mebibyte);
    check_wired(3);
    CHECK(device.memory().wired_mapped == unit);
    CHECK(memory::set_wired_limit(4 * mebibyte) == 3 * mebibyte);
    check_wired(4);
    fits = {};
    check_wired(2);
    memory::set_wired_limit(mebibyte);
    check_wired(1);
    CHECK_THROWS_AS(memory::set_wired_limit(device.info().recommended_working_set + 1),
                    InvalidArgument);
    CHECK(device.memory().wired_limit == mebibyte);
    memory::set_wired_limit(0);
    check_wired(0);
  });
}

TEST_CASE("the statistics agree with the system's for 2 GiB of buffers" *
          doctest::skip(!system_figures_are_true)) {
  on_each_device([](const Device& device) {
    const auto system_use = [&] {
      return static_cast<double>(device.id() == cpu
                                     ? process_status("VmRSS:")
                                     : device.info().memory_size - device.free_memory());
    };
    const auto told = [&] {
      return static_cast<double>(device.memory().active + device.memory().cache);
    };
    fill(device, device.alloc_private(mebibyte), 1).wait();
    const double system_before = system_use();
    const double told_before = told();
    const auto check_growth = [&] {
      const double grown = system_use() - system_before;
      CHECK(std::abs(told() - told_before - grown) <= 0.02 * std::abs(grown) + 32 * mebibyte);
    };

    std::vector<Buffer> buffers;
    for (std::size_t i = 0, total = 0; total < 2 * detail::gibibyte;
         total += buffers.back().size()) {
      const std::size_t scale = std::size_t{4} << (++i % 4 * 4);  // From kilobytes to 100 MB.
      buffers.push_back(device.alloc_private(scale * (500 + i * 7919 % 5000)));
      if (device.id() == cpu) fill(device, buffers.back(), 1);  // A page counts once it is touched.
    }
    device.drain();
    check_growth();
    for (std::size_t i = 0; i < buffers.size(); i += 3) buffers[i] = {};
    check_growth();
    device.clear_cache();
    check_growth();
    buffers.clear();
    device.clear_cache();
    check_growth();
  });
}

TEST_CASE("without a Metal device its calls answer with zeros" *
          doctest::skip(metal::is_available())) {
  CHECK_FALSE(metal::device_info());
  CHECK(metal::nax() == metal::NaxStatus::NoDevice);
  const std::size_t limit = memory::stats().memory_limit;
  CHECK(metal::set_memory_limit(1) + metal::set_cache_limit(1) + metal::set_wired_limit(1) == 0);
  CHECK(metal::get_active_memory() + metal::get_peak_memory() + metal::get_cache_memory() == 0);
  CHECK(memory::stats().memory_limit == limit);
  CHECK_THROWS_AS(metal::start_capture(), BackendError);
  CHECK_NOTHROW(metal::stop_capture());
}

}  // namespace ferrule::testing
