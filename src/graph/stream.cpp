#include "ferrule/stream.h"

#include <atomic>
#include <vector>

#include "runtime/device_state.h"

namespace ferrule {
namespace {

std::atomic<int> streams_made{0};
/// At most one for each device.
thread_local std::vector<Stream> default_streams;

Stream& default_stream_of(DeviceId device) {
  for (Stream& stream : default_streams) {
    if (stream.device == device) return stream;
  }
  return default_streams.emplace_back(new_stream(device));
}

}  // namespace

Stream new_stream(DeviceId device) {
  detail::require_available(device);
  return {device, streams_made++};
}

void clear_streams() { default_streams.clear(); }

Stream default_stream(DeviceId device) { return default_stream_of(device); }
void set_default_stream(Stream stream) { default_stream_of(stream.device) = stream; }

StreamOrDevice::StreamOrDevice(DeviceId device) : device_(device) {
  detail::require_available(device);
}

StreamScope::StreamScope(Stream stream)
    : previous_device_(default_device()), previous_stream_(default_stream(stream.device)) {
  set_default_device(stream.device);
  set_default_stream(stream);
}

StreamScope::~StreamScope() {
  set_default_stream(previous_stream_);
  set_default_device(previous_device_);
}

}  // namespace ferrule
