// Writes the Chrome trace format as events happen, so that a long capture takes no memory.
#include "runtime/capture.h"

#include <fmt/format.h>

#include <cerrno>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <memory>
#include <mutex>
#include <nlohmann/json.hpp>
#include <set>
#include <system_error>

#include "base/text.h"
#include "ferrule/error.h"
#include "ferrule/metal.h"
#include "ferrule/profile.h"
#include "runtime/exit.h"
#include "runtime/queue.h"

namespace ferrule {
namespace detail {
namespace {

/// A row of the trace. Each device is shown as a process, and so is the host.
struct Track {
  int process;
  int thread;
  std::string process_name;
  std::string thread_name;
};

Track device_track(DeviceId device, int thread, std::string name) {
  const int process = device.type == DeviceType::Cpu ? 2 : 3 + device.index;
  return {process, process * 1000 + thread, to_string(device), std::move(name)};
}

Track thread_track() {
  static std::atomic<int> threads{0};
  thread_local const int number = ++threads;
  return {1, 1'000'000 + number, "host", fmt::format("thread {}", number)};
}

std::string json_string(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

class Trace {
 public:
  explicit Trace(const std::filesystem::path& path)
      : path_(path), file_(std::fopen(path.c_str(), "wx"), &close) {
    if (!file_) fail("start");
    std::fputs(R"({"displayTimeUnit":"ns","traceEvents":[)", file_.get());
  }

  void slice(const Track& track, std::string_view category, std::string_view name, double start,
             double seconds, std::string_view arguments) {
    if (start < origin_) return;
    name_track(track);
    // Both ends are rounded, not the length, so that slices that touch do not overlap.
    const double begin = microseconds(start);
    write(fmt::format(
        R"({{"ph":"X","pid":{},"tid":{},"cat":"{}","name":{},"ts":{:.3f},"dur":{:.3f},"args":{{{}}}}})",
        track.process, track.thread, category, json_string(name), begin,
        microseconds(start + seconds) - begin, arguments));
  }

  void counters(const Track& track, std::string_view name, std::string_view values) {
    name_track(track);
    write(fmt::format(R"({{"ph":"C","pid":{},"tid":{},"name":"{}","ts":{:.3f},"args":{{{}}}}})",
                      track.process, track.thread, name, microseconds(host_seconds()), values));
  }

  void finish() {
    std::fputs("\n]}\n", file_.get());
    if (std::fflush(file_.get()) != 0 || std::ferror(file_.get()) != 0) fail("write");
  }

 private:
  static void close(std::FILE* file) { std::fclose(file); }

  [[noreturn]] void fail(std::string_view verb) const {
    throw IoError(fmt::format("cannot {} the capture {}: {}.", verb, path_.string(),
                              std::generic_category().message(errno)));
  }

  [[nodiscard]] double microseconds(double seconds) const {
    return std::round((seconds - origin_) * 1e9) / 1e3;
  }

  void write(const std::string& event) {
    std::fputs(std::exchange(is_empty_, false) ? "\n" : ",\n", file_.get());
    std::fputs(event.c_str(), file_.get());
  }

  void name_track(const Track& track) {
    if (!named_threads_.insert(track.thread).second) return;
    constexpr auto event = R"({{"ph":"M","pid":{},"tid":{},"name":"{}","args":{{"name":"{}"}}}})";
    write(fmt::format(event, track.process, track.thread, "process_name", track.process_name));
    write(fmt::format(event, track.process, track.thread, "thread_name", track.thread_name));
  }

  std::filesystem::path path_;
  std::unique_ptr<std::FILE, void (*)(std::FILE*)> file_;
  double origin_ = host_seconds();
  bool is_empty_ = true;
  std::set<int> named_threads_;
};

/// No other lock is taken under this one.
std::mutex trace_mutex;
Trace* trace = nullptr;

template <typename Writer>
void with_trace(Writer write) {
  const std::lock_guard lock(trace_mutex);
  if (trace != nullptr) write(*trace);
}

}  // namespace

double host_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void capture_kernel(DeviceId device, const Launch& launch, double start, double seconds) {
  with_trace([&](Trace& out) {
    out.slice(device_track(device, 2, "kernels"), "kernel", launch.kernel->name(), start, seconds,
              fmt::format(R"("bytes":{},"flops":{})", launch.work.bytes, launch.work.flops));
  });
}

void capture_command_buffer(DeviceId device, double start, double seconds, std::size_t dispatches) {
  with_trace([&](Trace& out) {
    out.slice(device_track(device, 1, "queue"), "queue", "command buffer", start, seconds,
              fmt::format(R"("dispatches":{})", dispatches));
  });
}

void capture_memory(DeviceId device, std::size_t active, std::size_t mapped,
                    std::size_t free) noexcept {
  with_trace([&](Trace& out) {
    out.counters(device_track(device, 1, "queue"), "memory",
                 fmt::format(R"("active":{},"mapped":{},"cache":{})", active, mapped, free));
  });
}

// NOLINTNEXTLINE(bugprone-exception-escape): names that are not UTF-8 are replaced, not refused.
void CapturedSpan::end() const noexcept {
  const double seconds = host_seconds() - start_;
  with_trace([&](Trace& out) { out.slice(thread_track(), category_, name_, start_, seconds, ""); });
}

}  // namespace detail

void start_capture(const std::filesystem::path& path) {
  const std::string extension = detail::lower_case(path.extension().string());
  if (extension == ".gputrace") return metal::start_capture(path);
  if (extension != ".json") {
    throw InvalidArgument(
        fmt::format("cannot capture to {}: the name must end in .json, for a Chrome trace, or in "
                    ".gputrace, for Metal's.",
                    path.string()));
  }
  detail::finish_work_at_exit();
  const std::lock_guard lock(detail::trace_mutex);
  if (detail::trace != nullptr) {
    throw Error("a capture is already running. Call stop_capture first.");
  }
  detail::trace = new detail::Trace(path);
  detail::capture_is_on = true;
}

void stop_capture() {
  metal::stop_capture();
  if (!detail::is_capturing()) return;
  detail::Queue::settle_all();
  const std::lock_guard lock(detail::trace_mutex);
  detail::capture_is_on = false;
  const std::unique_ptr<detail::Trace> last(std::exchange(detail::trace, nullptr));
  if (last) last->finish();
}

}  // namespace ferrule
