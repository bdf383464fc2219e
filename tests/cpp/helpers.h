// What the tests of the runtime and the planner share.
#pragma once

#include <doctest/doctest.h>
#include <unistd.h>

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>
#include <vector>

#include "base/sizes.h"
#include "ferrule/ferrule.h"

namespace ferrule::testing {

using detail::kibibyte;
using detail::mebibyte;

/// Calls `body` with each device in turn as the default one, idle, with no cache and a fresh peak.
/// Limits and faults that it sets are undone.
template <typename Body>
void on_each_device(Body body) {
  for (const Device& device : Device::all()) {
    INFO("on ", to_string(device.id()));
    struct Restore {
      const Device& device;
      MemoryStats before = device.memory();
      ~Restore() {
        faults::clear();
        device.set_memory_limit(before.memory_limit);
        device.set_cache_limit(before.cache_limit);
        device.set_wired_limit(0);
      }
    } const restore{device};
    const StreamScope scope(default_stream(device.id()));
    for (const Device& each : Device::all()) {
      each.drain();
      each.clear_cache();
      each.reset_peak_memory();
    }
    body(device);
  }
}

inline bool is_metal(const Device& device) { return device.info().backend == Backend::Metal; }

inline std::size_t held_by(const MemoryStats& stats) {
  return stats.active_with_mapped + stats.cache + stats.fragmented;
}

/// Sets the limit to what the device holds now plus `room`, and returns it.
inline std::size_t leave_room(const Device& device, std::size_t room) {
  device.clear_cache();
  const std::size_t limit = held_by(device.memory()) + room;
  device.set_memory_limit(limit);
  return limit;
}

/// The message of the `Expected` that `action` throws; empty if it throws nothing.
template <typename Expected, typename Action>
std::string message_of(Action action) {
  try {
    (void)action();
  } catch (const Expected& error) {
    return error.what();
  }
  return {};
}

inline bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::string name = std::filesystem::temp_directory_path() / "ferrule-test-XXXXXX";
    REQUIRE(mkdtemp(name.data()) != nullptr);
    path_ = name;
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  std::filesystem::path write(const std::filesystem::path& name, std::string_view contents) const {
    std::filesystem::create_directories((path_ / name).parent_path());
    std::ofstream(path_ / name, std::ios::binary) << contents;
    return path_ / name;
  }

 private:
  std::filesystem::path path_;
};

template <typename T>
std::string_view bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

template <typename T>
Buffer private_buffer(const Device& device, const std::vector<T>& values) {
  Buffer buffer = device.alloc_private(values.size() * sizeof(T));
  buffer.upload(values.data(), buffer.size());
  return buffer;
}

template <typename T>
std::vector<T> contents_of(const Buffer& buffer) {
  std::vector<T> values(buffer.size() / sizeof(T));
  buffer.download(values.data(), buffer.size());
  return values;
}

inline constexpr Size3 usual_group{256};
inline Size3 grid_for(std::uint64_t count) {
  return {static_cast<std::uint32_t>(detail::ceil_div(count, usual_group.x))};
}

inline void record_fill(const Device& device, CommandBuffer& commands, const Buffer& buffer,
                        std::uint32_t value) {
  const std::uint64_t count = buffer.size() / sizeof(value);
  commands.dispatch(device.pipeline("fill_uint32"), grid_for(count), usual_group,
                    {Arg::write(buffer), Arg::value(value), Arg::value(count)}, {buffer.size(), 0});
}

inline Submitted fill(const Device& device, const Buffer& buffer, std::uint32_t value) {
  CommandBuffer commands = device.command_buffer();
  record_fill(device, commands, buffer, value);
  return commands.commit();
}

/// Holds back all work that is committed to a device after it, until it is opened or destroyed.
class Gate {
 public:
  explicit Gate(const Device& device) {
    CommandBuffer commands = device.command_buffer();
    commands.wait(timeline_, 1);
    commands.commit();
  }
  Gate(const Gate&) = delete;
  Gate& operator=(const Gate&) = delete;
  ~Gate() { open(); }

  void open() const { timeline_.signal(1); }
  [[nodiscard]] bool is_open() const { return timeline_.value() == 1; }

 private:
  Timeline timeline_;
};

}  // namespace ferrule::testing
