// The capture manager. Its .gputrace is a folder with a list of the kernels that it saw.
#include <filesystem>
#include <fstream>

#include "commands.h"
#include "foundation.h"

namespace stand_in {
namespace {

constexpr Integer to_document = 2;

/// Metal reads it at launch.
const bool is_enabled = environment("MTL_CAPTURE_ENABLED") == "1";

struct Descriptor : Body {
  static constexpr auto class_name = "MTLCaptureDescriptor";

  Id object = nullptr;
  Integer destination = 1;
  std::filesystem::path path;
};

struct Manager : Body {
  static constexpr auto class_name = "MTLCaptureManager";

  bool start(Id descriptor, Id* error);
  void stop() {
    const std::lock_guard lock(mutex);
    require(running != 0, "a capture was stopped that was not running");
    running = 0;
    kernels.close();
  }

  std::mutex mutex;
  long started = 0;
  std::atomic<long> running = 0;
  std::ofstream kernels;
};

bool supports(Integer destination) { return is_enabled && destination == to_document; }

bool Manager::start(Id descriptor, Id* error) {
  const auto& wanted = as<Descriptor>(descriptor);
  as<Device>(wanted.object);
  const auto refuse = [&](Integer code, const std::string& why) {
    return fail(error, code, why) != nullptr;
  };
  const std::lock_guard lock(mutex);
  if (!supports(wanted.destination)) return refuse(1, "Capture layer is not inserted.");
  if (running != 0) return refuse(2, "Already capturing.");
  std::error_code ignored;
  if (wanted.path.extension() != ".gputrace" ||
      !std::filesystem::create_directory(wanted.path, ignored)) {
    return refuse(3, "The output cannot be created.");
  }
  kernels.open(wanted.path / "kernels");
  running = ++started;
  return true;
}

Manager& manager() {
  static Manager& shared = as<Manager>(make<Manager>());
  return shared;
}

}  // namespace

long current_capture() { return manager().running; }

void note_for_capture(const CommandBuffer& commands) {
  const std::lock_guard lock(manager().mutex);
  if (commands.capture == 0 || commands.capture != manager().running) return;
  for (const auto& step : commands.steps) {
    const auto* pass = std::get_if<std::shared_ptr<Pass>>(&step);
    if (pass == nullptr) continue;
    for (const Dispatch& dispatch : (*pass)->dispatches)
      manager().kernels << as<Pipeline>(dispatch.pipeline).code.name << '\n';
  }
}

void define_capture() {
  Definition<Descriptor>(Life::Brief)
      .with_new()
      .method("setCaptureObject:", [](Descriptor& self, Id object) { self.object = object; })
      .method("setDestination:",
              [](Descriptor& self, Integer destination) { self.destination = destination; })
      .method("setOutputURL:", [](Descriptor& self, Id url) { self.path = as<Url>(url).path; });
  Definition<Manager>(Life::Lasting)
      .class_method("sharedCaptureManager", [] { return manager().id; })
      .method("supportsDestination:",
              [](Manager&, Integer destination) { return supports(destination); })
      .method<&Manager::start>("startCaptureWithDescriptor:error:")
      .method<&Manager::stop>("stopCapture");
}

}  // namespace stand_in
