// The name of a device, which costs nothing to hold and opens nothing.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace ferrule {

enum class DeviceType : std::uint8_t { Cpu, Gpu };

struct alignas(4) DeviceId {
  DeviceType type = DeviceType::Cpu;
  std::int16_t index = 0;

  friend constexpr bool operator==(DeviceId, DeviceId) = default;
};

inline constexpr DeviceId cpu{DeviceType::Cpu, 0};
inline constexpr DeviceId gpu{DeviceType::Gpu, 0};

/// "cpu" or "gpu:0".
std::string to_string(DeviceId device);

/// Reads "cpu", "gpu", "cuda", "cuda:1" or "metal". Throws if there is no such device here.
DeviceId parse_device(std::string_view text);

int device_count(DeviceType type);
bool is_available(DeviceId device);

/// Where ops run unless told otherwise, for the whole process. At first it is FERRULE_DEVICE, or
/// else the best device present.
DeviceId default_device();
void set_default_device(DeviceId device);

}  // namespace ferrule
