// Checking and recording dispatches.
#include "ferrule/command_buffer.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "base/sizes.h"
#include "ferrule/error.h"
#include "runtime/device_state.h"
#include "runtime/queue/recording.h"

namespace ferrule {
namespace {

using detail::Allocation;
using detail::BoundArg;
using detail::Kernel;
using detail::Queue;
using detail::Recording;

// CUDA's limits.
constexpr Size3 largest_grid{0x7fffffff, 65535, 65535};
constexpr std::uint32_t deepest_group = 64;

template <typename... Values>
[[noreturn]] void refuse(std::string_view what, fmt::format_string<Values...> cause,
                         Values&&... values) {
  throw InvalidArgument(
      fmt::format("{}: {}.", what, fmt::format(cause, std::forward<Values>(values)...)));
}

void check_geometry(const Kernel& kernel, Size3 grid, Size3 group) {
  const std::uint32_t most = kernel.traits().max_threads_per_threadgroup;
  const bool sides_fit = group.x <= most && group.y <= most && group.z <= deepest_group;
  const std::uint64_t threads = std::uint64_t{group.x} * group.y * group.z;
  if (!sides_fit || threads == 0 || threads > most) {
    refuse(kernel.name(), "a threadgroup of {} x {} x {} threads; it may have 1 to {}, {} along z",
           group.x, group.y, group.z, most, deepest_group);
  }
  if (grid.x > largest_grid.x || grid.y > largest_grid.y || grid.z > largest_grid.z) {
    refuse(kernel.name(), "a grid of {} x {} x {} threadgroups; the largest is {} x {} x {}",
           grid.x, grid.y, grid.z, largest_grid.x, largest_grid.y, largest_grid.z);
  }
}

/// `index` numbers the argument, for the message.
void check_buffer(std::string_view what, std::size_t index, const Arg& arg,
                  std::size_t size_bytes) {
  if (arg.buffer == nullptr || !*arg.buffer) refuse(what, "argument {} has no buffer", index);
  const std::size_t length = arg.buffer->size();
  if (arg.offset > length || size_bytes > length - arg.offset) {
    refuse(what, "argument {} reaches from offset {} past the end of its buffer of {} bytes", index,
           arg.offset, length);
  }
  if (arg.kind == Arg::Kind::Write && arg.buffer->is_read_only()) {
    refuse(what, "argument {} writes to a mapped file, which is read-only", index);
  }
}

/// The CPU reaches any buffer that has a host address; a GPU's kernels, only that GPU's.
bool can_address(DeviceId device, const Allocation& allocation) {
  return allocation.device->id == device ||
         (device.type == DeviceType::Cpu && allocation.host != nullptr);
}

void check_count(const Kernel& kernel, std::size_t given, std::size_t taken) {
  if (given != taken)
    refuse(kernel.name(), "{} arguments were given, and it takes {}", given, taken);
}

/// A buffer with nothing left after its offset stands for an argument that the kernel does not use.
void check_slots(const Kernel& kernel, std::span<const Arg> args) {
  const std::optional<std::vector<detail::ArgumentSlot>>& slots = kernel.traits().slots;
  if (!slots) return;
  check_count(kernel, args.size(), slots->size());
  for (std::size_t i = 0; i < args.size(); ++i) {
    const Arg& arg = args[i];
    const auto [least_bytes, alignment] = (*slots)[i];
    const bool is_inline = arg.kind == Arg::Kind::Inline;
    const std::size_t given = is_inline ? arg.inline_bytes.size() : arg.buffer->size() - arg.offset;
    if (!is_inline && given == 0) continue;
    if (given < least_bytes) {
      refuse(kernel.name(), "argument {} has {} bytes, and its parameter has {}", i, given,
             least_bytes);
    }
    if (!is_inline && detail::address_of(*arg.buffer, arg.offset) % alignment != 0) {
      refuse(kernel.name(), "argument {} is not aligned to {} bytes", i, alignment);
    }
  }
}

void check_parameters(const Kernel& kernel, std::span<const Arg> args) {
  const std::optional<std::vector<std::size_t>>& sizes = kernel.traits().parameter_sizes;
  if (!sizes) return;
  check_count(kernel, args.size(), sizes->size());
  for (std::size_t i = 0; i < args.size(); ++i) {
    const std::size_t given =
        args[i].kind == Arg::Kind::Inline ? args[i].inline_bytes.size() : sizeof(void*);
    if (given != (*sizes)[i]) {
      refuse(kernel.name(), "argument {} has {} bytes, and its parameter has {}", i, given,
             (*sizes)[i]);
    }
  }
}

void check_arguments(const Kernel& kernel, DeviceId device, std::span<const Arg> args) {
  if (args.size() > max_arguments && !kernel.traits().is_control) {
    refuse(kernel.name(), "too many arguments: {}, and the most is {}", args.size(), max_arguments);
  }
  std::size_t inline_bytes = 0;
  for (std::size_t i = 0; i < args.size(); ++i) {
    const Arg& arg = args[i];
    inline_bytes += arg.inline_bytes.size();
    if (arg.kind == Arg::Kind::Inline) continue;
    check_buffer(kernel.name(), i, arg, 0);
    if (!can_address(device, *arg.buffer->allocation())) {
      refuse(kernel.name(), "argument {} is a buffer of {}, which {} cannot address", i,
             to_string(arg.buffer->device()), to_string(device));
    }
  }
  if (inline_bytes > max_inline_bytes) {
    refuse(kernel.name(), "{} bytes of inline arguments, and the most is {}", inline_bytes,
           max_inline_bytes);
  }
  check_parameters(kernel, args);
  check_slots(kernel, args);
}

/// It is written in place: copying a struct that was just written field by field stalls the core.
void bind(Recording& recording, const Queue& queue, const Arg& arg) {
  BoundArg& bound = recording.args.emplace_back();
  bound.kind = arg.kind;
  if (arg.kind == Arg::Kind::Inline) {
    const std::size_t size = arg.inline_bytes.size();
    const std::size_t first = recording.inline_chunks.size();
    recording.inline_chunks.resize(first + detail::ceil_div(size, sizeof(Recording::InlineChunk)));
    if (size != 0) std::memcpy(&recording.inline_chunks[first], arg.inline_bytes.data(), size);
    bound.address = reinterpret_cast<void*>(first);
    bound.size_bytes = size;
    return;
  }
  detail::bind_buffer(recording, queue, arg, bound);
}

void record(Recording& recording, const Queue& queue, const Pipeline& pipeline, Size3 grid,
            Size3 group, std::span<const Arg> args, Work work) {
  for (const Arg& arg : args) bind(recording, queue, arg);
  const auto recent =
      std::span(recording.kernels).last(std::min<std::size_t>(recording.kernels.size(), 4));
  if (std::find(recent.begin(), recent.end(), pipeline.kernel()) == recent.end())
    recording.kernels.push_back(pipeline.kernel());
  detail::Launch& launch = recording.launches.emplace_back();
  launch.kernel = pipeline.kernel().get();
  launch.grid = grid;
  launch.group = group;
  launch.args = std::span(recording.args).last(args.size());
  launch.work = work;
}

}  // namespace

void detail::seal(Recording& recording) {
  for (BoundArg& arg : recording.args) {
    // Bytes that stay in an `Excerpt` have their address already, as their empty reach says.
    if (arg.kind != Arg::Kind::Inline || arg.reach.begin != 0) continue;
    arg.address = recording.inline_chunks.data() + reinterpret_cast<std::size_t>(arg.address);
  }
  const BoundArg* next = recording.args.data();
  for (detail::Launch& launch : recording.launches) {
    launch.args = {next, launch.args.size()};
    next += launch.args.size();
  }
}

void detail::bind_buffer(Recording& recording, const Queue& queue, const Arg& arg,
                         BoundArg& bound) {
  const Allocation& allocation = *arg.buffer->allocation();
  const bool ordered =
      allocation.ordering == Ordering::QueueOrdered && allocation.device->queue.get() == &queue;
  std::vector<Buffer>& held = ordered ? recording.held_until_commit : recording.held_until_done;
  if (held.empty() || held.back() != *arg.buffer) held.push_back(*arg.buffer);
  const bool by_host = allocation.device->id != queue.device() && allocation.host != nullptr;
  const Address start = by_host ? reinterpret_cast<Address>(allocation.host) : allocation.address;
  const std::size_t first = std::min(arg.reach_offset, allocation.size);
  const std::size_t end = first + std::min(arg.reach_bytes, allocation.size - first);
  bound.address = reinterpret_cast<void*>(start + arg.offset);
  bound.size_bytes = allocation.size - arg.offset;
  bound.native = allocation.native;
  bound.reach = {start + first, start + end};
  bound.handle = arg.buffer;
}

CommandBuffer::CommandBuffer(std::shared_ptr<Queue> queue)
    : queue_(std::move(queue)), recording_(queue_->new_recording()) {}
CommandBuffer::CommandBuffer(CommandBuffer&&) noexcept = default;
CommandBuffer& CommandBuffer::operator=(CommandBuffer&&) noexcept = default;
CommandBuffer::~CommandBuffer() = default;

Recording& CommandBuffer::open_recording() {
  if (!recording_) throw InvalidArgument("this command buffer is already committed.");
  return *recording_;
}

void CommandBuffer::dispatch(const Pipeline& pipeline, Size3 grid, Size3 group,
                             std::span<const Arg> args, Work work) {
  Recording& recording = open_recording();
  const Kernel& kernel = *pipeline.kernel();
  if (kernel.traits().device != queue_->device()) {
    refuse(kernel.name(), "it was built for {}, and the command buffer is for {}",
           to_string(kernel.traits().device), to_string(queue_->device()));
  }
  check_geometry(kernel, grid, group);
  check_arguments(kernel, queue_->device(), args);
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  record(recording, *queue_, pipeline, grid, group, args, work);
}

void CommandBuffer::copy(const Buffer& source, std::size_t source_offset, const Buffer& destination,
                         std::size_t destination_offset, std::size_t size_bytes) {
  Recording& recording = open_recording();
  const Arg args[] = {
      Arg::write(destination, destination_offset).within(destination_offset, size_bytes),
      Arg::read(source, source_offset).within(source_offset, size_bytes), Arg::value(size_bytes)};
  for (std::size_t i = 0; i < 2; ++i) {
    check_buffer("copy", i, args[i], size_bytes);
    const Allocation& allocation = *args[i].buffer->allocation();
    if (allocation.device->id != queue_->device() && allocation.host == nullptr) {
      refuse("copy", "{} cannot reach a private buffer of {}", to_string(queue_->device()),
             to_string(allocation.device->id));
    }
  }
  if (source == destination && source_offset < destination_offset + size_bytes &&
      destination_offset < source_offset + size_bytes) {
    refuse("copy", "the source and the destination overlap");
  }
  if (size_bytes == 0) return;
  record(recording, *queue_, queue_->driver().copy_pipeline(), {}, {}, args, {2 * size_bytes, 0});
}

void CommandBuffer::wait(const Timeline& timeline, std::uint64_t value) {
  open_recording().timeline_waits.push_back({timeline, value});
}

void CommandBuffer::wait(const Submitted& earlier) {
  std::vector<std::shared_ptr<detail::Submission>>& waits = open_recording().work_waits;
  const std::shared_ptr<detail::Submission>& work = earlier.submission();
  if (!work || work->has_succeeded() || (!waits.empty() && waits.back() == work)) return;
  waits.push_back(work);
}

void CommandBuffer::signal(const Timeline& timeline, std::uint64_t value) {
  open_recording().signals.push_back({timeline, value});
}

void CommandBuffer::on_completion(std::function<void(const std::exception_ptr&)> handler) {
  if (!handler) throw InvalidArgument("on_completion: the handler is empty.");
  open_recording().handlers.push_back(std::move(handler));
}

Submitted CommandBuffer::commit(Commit mode) {
  seal(open_recording());
  return Submitted(queue_->commit(std::move(recording_), mode));
}

}  // namespace ferrule
