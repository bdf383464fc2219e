// Starting and stopping captures. A Chrome trace is written as events happen, so that a long one
// takes no memory.
#include "runtime/profile/capture.h"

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
#include "runtime/device_state.h"
#include "runtime/process/exit.h"
#include "runtime/profile/report.h"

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

class CaptureFile {
 public:
  explicit CaptureFile(const std::filesystem::path& path)
      : path_(std::filesystem::absolute(path)), file_(std::fopen(path.c_str(), "wx"), &close) {
    if (!file_) fail("start", errno);
  }

  void write(std::string_view text) { std::fwrite(text.data(), 1, text.size(), file_.get()); }
  void finish() {
    if (std::fflush(file_.get()) != 0 || std::ferror(file_.get()) != 0) {
      const int cause = errno;
      std::remove(path_.c_str());
      fail("write", cause);
    }
  }

 private:
  static void close(std::FILE* file) { std::fclose(file); }

  [[noreturn]] void fail(std::string_view verb, int cause) const {
    throw IoError(fmt::format("cannot {} the capture {}: {}.", verb, path_.string(),
                              std::generic_category().message(cause)));
  }

  std::filesystem::path path_;
  std::unique_ptr<std::FILE, void (*)(std::FILE*)> file_;
};

class Trace {
 public:
  explicit Trace(CaptureFile& file) : file_(file) {
    file_.write(R"({"displayTimeUnit":"ns","traceEvents":[)");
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

  void instant(const Track& track, std::string_view name, std::string_view text) {
    name_track(track);
    write(fmt::format(
        R"({{"ph":"i","pid":{},"tid":{},"name":"{}","ts":{:.3f},"args":{{"text":{}}}}})",
        track.process, track.thread, name, microseconds(host_seconds()), json_string(text)));
  }

  void finish() { file_.write("\n]}\n"); }

 private:
  [[nodiscard]] double microseconds(double seconds) const {
    return std::round((seconds - origin_) * 1e9) / 1e3;
  }

  void write(const std::string& event) {
    file_.write(std::exchange(is_empty_, false) ? "\n" : ",\n");
    file_.write(event);
  }

  void name_track(const Track& track) {
    if (!named_threads_.insert(track.thread).second) return;
    constexpr auto event = R"({{"ph":"M","pid":{},"tid":{},"name":"{}","args":{{"name":"{}"}}}})";
    write(fmt::format(event, track.process, track.thread, "process_name", track.process_name));
    write(fmt::format(event, track.process, track.thread, "thread_name", track.thread_name));
  }

  CaptureFile& file_;
  double origin_ = host_seconds();
  bool is_empty_ = true;
  std::set<int> named_threads_;
};

/// It has one of the two.
struct Capture {
  explicit Capture(const std::filesystem::path& path) : file(path) {}

  CaptureFile file;
  std::optional<Trace> trace;
  std::optional<Report> report;
};

/// No other lock is taken under this one.
std::mutex capture_mutex;
Capture* capture = nullptr;
constinit thread_local HeldRefusals* held_refusals = nullptr;

template <typename Writer>
void with_trace(Writer write) {
  const std::lock_guard lock(capture_mutex);
  if (capture != nullptr && capture->trace) write(*capture->trace);
}

template <typename Writer>
void with_report(Writer write) {
  const std::lock_guard lock(capture_mutex);
  if (capture != nullptr && capture->report) write(*capture->report);
}

/// For the memories whose peak has lasted until now.
void complete_report() {
  std::vector<DeviceId> devices;
  with_report([&](const Report& report) { devices = report.memories_at_peak(); });
  for (const DeviceId device : devices) {
    std::vector<BufferInfo> buffers = Device::get(device).state().allocator.snapshot();
    with_report([&](Report& report) { report.set_holders(device, std::move(buffers)); });
  }
}

}  // namespace

double host_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

std::uint32_t capture_origin(Origin origin) {
  std::uint32_t number = no_origin;
  with_report([&](Report& report) { number = report.number_of(std::move(origin)); });
  return number;
}

void capture_event(DeviceId memory, Event event, std::string_view text, std::size_t size_bytes) {
  if (!is_capturing()) return;
  if (event == Event::Refusal && held_refusals != nullptr) {
    held_refusals->memory_ = memory;
    return;
  }
  with_report([&](Report& report) { report.add_event(memory, event, text, size_bytes); });
  with_trace(
      [&](Trace& out) { out.instant(device_track(memory, 1, "queue"), name_of(event), text); });
}

HeldRefusals::HeldRefusals() : outer_(std::exchange(held_refusals, this)) {}
HeldRefusals::~HeldRefusals() { held_refusals = outer_; }

void HeldRefusals::capture(std::string_view text) {
  held_refusals = outer_;
  capture_event(memory_.value_or(default_device()), Event::Refusal, text);
}

void capture_kernel(DeviceId device, const Driver& driver, const Launch& launch,
                    std::uint32_t origin, double start, double seconds) {
  bool is_report = false;
  with_report([&](const Report& /*report*/) { is_report = true; });
  if (is_report) {
    const Ceilings ceilings = driver.ceilings();  // The first call measures them.
    with_report(
        [&](Report& report) { report.add_kernel(device, ceilings, launch, origin, seconds); });
  }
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

void capture_memory(DeviceId device, const MemoryReading& reading) noexcept {
  with_report([&](Report& report) { report.add_reading(device, reading); });
  with_trace([&](Trace& out) {
    out.counters(device_track(device, 1, "queue"), "memory",
                 fmt::format(R"("active":{},"mapped":{},"cache":{})", reading.active,
                             reading.mapped, reading.free));
  });
}

void capture_holders(DeviceId device, const Allocation* live) noexcept {
  with_report([&](Report& report) { report.before_freeing(device, live); });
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
  if (extension != ".json" && extension != ".html") {
    throw InvalidArgument(
        fmt::format("cannot capture to {}: the name must end in .json, for a Chrome trace, in "
                    ".html, for a report, or in .gputrace, for Metal's.",
                    path.string()));
  }
  detail::finish_work_at_exit();
  const std::lock_guard lock(detail::capture_mutex);
  if (detail::capture != nullptr) {
    throw Error("a capture is already running. Call stop_capture first.");
  }
  detail::capture = new detail::Capture(path);
  if (extension == ".json") {
    detail::capture->trace.emplace(detail::capture->file);
  } else {
    detail::capture->report.emplace(path.stem().string());
  }
  detail::report_is_on = extension == ".html";
  detail::capture_is_on = true;
}

void stop_capture() {
  metal::stop_capture();
  if (!detail::is_capturing()) return;
  detail::Queue::settle_all();
  detail::complete_report();
  const std::lock_guard lock(detail::capture_mutex);
  detail::capture_is_on = detail::report_is_on = false;
  const std::unique_ptr<detail::Capture> last(std::exchange(detail::capture, nullptr));
  if (!last) return;
  last->trace ? last->trace->finish() : last->file.write(last->report->page());
  last->file.finish();
}

}  // namespace ferrule
