// What a Pipeline is inside, and what it is given when it runs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "ferrule/command_buffer.h"
#include "ferrule/device_id.h"

namespace ferrule::detail {

class Kernel;

using Address = std::uintptr_t;

/// The object that holds an address, on a device whose kernels are given objects and offsets.
struct NativeBuffer {
  void* handle = nullptr;
  Address start = 0;
};

struct AddressRange {
  Address begin = 0;
  Address end = 0;
};

/// An Arg as the device sees it.
struct BoundArg {
  /// A buffer's device address with its offset added, or the host address of inline bytes, which
  /// are aligned to 16.
  void* address;
  /// What the buffer has from there to its end, or how many inline bytes there are.
  std::size_t size_bytes;
  Arg::Kind kind;
  NativeBuffer native = {};
  AddressRange reach = {};  ///< All that the kernel may touch through it.
  /// `Arg::buffer`, which tells where the argument came from. It may be gone.
  const Buffer* handle = nullptr;
};

/// One recorded dispatch. All that it points to lives until the work is done.
struct Launch {
  const Kernel* kernel;
  Size3 grid;
  Size3 group;
  std::span<const BoundArg> args;
  Work work;

  template <typename T>
  [[nodiscard]] T* pointer(std::size_t index) const {
    return static_cast<T*>(args[index].address);
  }
  /// An argument that was given as `Arg::value`.
  template <typename T>
  [[nodiscard]] const T& value(std::size_t index) const {
    return *pointer<const T>(index);
  }
};

/// What a Metal kernel asks of one argument, which may be a buffer or inline bytes.
struct ArgumentSlot {
  std::size_t least_bytes = 0;
  std::size_t alignment = 1;
};

struct KernelTraits {
  DeviceId device;
  std::uint32_t max_threads_per_threadgroup = 1024;
  std::uint32_t execution_width = 1;
  /// The size of each parameter, where known; `dispatch` then refuses arguments that do not match.
  /// A buffer counts as a pointer.
  std::optional<std::vector<std::size_t>> parameter_sizes = {};
  std::optional<std::vector<ArgumentSlot>> slots = {};
  /// Whether all that a launch does is enqueue kernels that follow from its arguments, so that CUDA
  /// may replay them without it.
  bool only_enqueues = false;
  /// Whether it runs other launches, and so takes any number of arguments. See Note [Routines].
  bool is_control = false;
  /// Whether a launch may block its queue for long, whatever its `Work`. See Note [Cancellation].
  bool is_long = false;
};

class Kernel : public std::enable_shared_from_this<Kernel> {
 public:
  Kernel(std::string name, KernelTraits traits)
      : name_(std::move(name)), traits_(std::move(traits)) {}
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;
  virtual ~Kernel() = default;

  [[nodiscard]] const std::string& name() const noexcept { return name_; }
  [[nodiscard]] const KernelTraits& traits() const noexcept { return traits_; }

  /// On the CPU, does the work. On a GPU, enqueues it on `native_queue`: a CUstream, with the
  /// device current, or a metal::CommandStream. A queue calls it from one thread at a time. An
  /// exception fails the command buffer.
  virtual void launch(const Launch& launch, void* native_queue) const = 0;

 private:
  std::string name_;
  KernelTraits traits_;
};

/// A pipeline that calls a host function: a CPU kernel, or a vendor library that enqueues GPU work.
/// Whatever the function captures lives as long as the work does.
Pipeline function_pipeline(std::string name, KernelTraits traits,
                           std::function<void(const Launch&, void* native_queue)> function);

}  // namespace ferrule::detail
