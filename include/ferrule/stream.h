// Streams say where an op runs.
#pragma once

#include <optional>

#include "ferrule/device_id.h"

namespace ferrule {

/// All streams of a device share its one queue, so any stream works from any thread, and work on
/// one device runs in the order in which it was evaluated.
struct Stream {
  DeviceId device;
  int index = 0;

  friend constexpr bool operator==(Stream, Stream) = default;
};

/// The calling thread's default stream on `device`.
Stream default_stream(DeviceId device = default_device());
void set_default_stream(Stream stream);
Stream new_stream(DeviceId device);
/// Forgets the calling thread's default streams.
void clear_streams();

/// The last argument of every op.
class StreamOrDevice {
 public:
  StreamOrDevice() = default;
  StreamOrDevice(Stream stream) : device_(stream.device) {}  // NOLINT(google-explicit-constructor)
  StreamOrDevice(DeviceId device);  // NOLINT(google-explicit-constructor): throws if it is absent.

  [[nodiscard]] DeviceId device() const { return device_ ? *device_ : default_device(); }

 private:
  std::optional<DeviceId> device_;
};

/// Makes a stream and its device the defaults, until it is destroyed.
class [[nodiscard]] StreamScope {
 public:
  explicit StreamScope(Stream stream);
  StreamScope(const StreamScope&) = delete;
  StreamScope& operator=(const StreamScope&) = delete;
  ~StreamScope();

 private:
  DeviceId previous_device_;
  Stream previous_stream_;
};

/// Waits for all work on the device, and throws the first failure that no caller has seen yet.
void synchronize(StreamOrDevice where = {});

}  // namespace ferrule
