// Metal's own capture, which Xcode opens.
#include <fmt/format.h>

#include <mutex>
#include <system_error>

#include "ferrule/metal.h"
#include "runtime/metal/gpu.h"
#include "runtime/process/exit.h"
#include "runtime/queue/queue.h"

namespace ferrule::metal {

using namespace detail::metal;

namespace {

std::mutex capture_mutex;
bool is_capturing = false;

Id capture_manager() {
  return selectors::shared_capture_manager(require_class("MTLCaptureManager"));
}

void check_path(const std::filesystem::path& path) {
  if (path.extension() != ".gputrace") {
    throw InvalidArgument(
        fmt::format("cannot capture to {}: the name must end in .gputrace.", path.string()));
  }
  std::error_code ignored;
  if (std::filesystem::exists(path, ignored)) {
    throw IoError(fmt::format("cannot start the capture {}: it exists already.", path.string()));
  }
}

}  // namespace

void start_capture(const std::filesystem::path& path) {
  if (!is_available()) {
    throw BackendError(
        "a Metal capture needs a Metal device, and there is none. A .json capture works "
        "everywhere.");
  }
  require_usable();
  const Pool pool;
  const std::lock_guard lock(capture_mutex);
  if (is_capturing) throw Error("a capture is already running. Call stop_capture first.");
  if (!path.empty()) check_path(path);
  const Integer destination = path.empty() ? capture_to_tools : capture_to_document;
  if (!selectors::supports_destination(capture_manager(), destination)) {
    throw BackendError(
        path.empty()
            ? "a capture with no path needs the program to run under Xcode. Give a .gputrace path, "
              "and start the program with MTL_CAPTURE_ENABLED=1."
            : "Metal's capture is off. Start the program with MTL_CAPTURE_ENABLED=1.");
  }
  const Object descriptor = new_object("MTLCaptureDescriptor");
  selectors::set_capture_object(descriptor, the_gpu().device);
  selectors::set_destination(descriptor, destination);
  if (!path.empty())
    selectors::set_output_url(descriptor, to_file_url(std::filesystem::absolute(path)));
  Id error = nullptr;
  if (!selectors::start_capture(capture_manager(), descriptor.get(), &error)) {
    throw BackendError(fmt::format("Metal's capture did not start: {}", describe_error(error)));
  }
  is_capturing = true;
  detail::finish_work_at_exit();
}

void stop_capture() {
  if (is_forked_child()) return;
  const std::lock_guard lock(capture_mutex);
  if (!std::exchange(is_capturing, false)) return;
  detail::Queue::settle_all();
  const Pool pool;
  selectors::stop_capture(capture_manager());
}

}  // namespace ferrule::metal
