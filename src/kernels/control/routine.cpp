#include "kernels/control/routine.h"

#include <algorithm>
#include <cstring>

#include "base/sizes.h"
#include "kernels/control/control.h"
#include "runtime/device_state.h"

namespace ferrule::detail {
namespace {

constexpr std::size_t full_alignment = 256;

// A stand-in's address is beyond all real ones, and has its number. Strides may be negative, so an
// operand starts in its middle.
constexpr Address first_stand_in = Address{1} << 62;
constexpr int number_shift = 44;
constexpr std::size_t stand_in_bytes = std::size_t{1} << 43;
constexpr std::size_t middle = stand_in_bytes / 2;
/// It stands for what follows the reserved part of the scratch space.
constexpr std::size_t kernel_scratch = (std::size_t{1} << 18) - 1;

Address address_in(const BoundArg& arg) { return reinterpret_cast<Address>(arg.address); }

Effort effort_of(const Launch& launch, const Driver& driver) {
  const KernelTraits& traits = launch.kernel->traits();
  if (traits.is_control) return static_cast<const ControlKernel&>(*launch.kernel).effort();
  return {1, static_cast<double>(launch.work.bytes), static_cast<double>(launch.work.flops), false,
          traits.only_enqueues || launch.kernel == driver.copy_pipeline().kernel().get()};
}

}  // namespace

std::span<const Launch> LaunchList::sealed() {
  const BoundArg* next = args_.data();
  for (Launch& launch : launches_) {
    launch.args = {next, launch.args.size()};
    next += launch.args.size();
  }
  return launches_;
}

Effort& Effort::operator+=(const Effort& other) {
  return *this = {launch_count + other.launch_count, bytes + other.bytes, flops + other.flops,
                  is_long || other.is_long, can_capture && other.can_capture};
}

Effort Effort::times(double count) const {
  return {launch_count * count, bytes * count, flops * count, is_long, can_capture};
}

void Routine::append_to(LaunchList& list, std::span<const BoundArg> operands) const {
  const std::size_t first = list.args_.size();
  list.launches_.insert(list.launches_.end(), model_.launches_.begin(), model_.launches_.end());
  list.args_.insert(list.args_.end(), model_.args_.begin(), model_.args_.end());
  for (const Relocation& relocation : relocations_) {
    BoundArg& arg = list.args_[first + relocation.arg];
    const BoundArg& operand = operands[relocation.operand];
    // One that a kernel does not use lies at the end of some buffer.
    const std::size_t offset = arg.size_bytes == 0 ? operand.size_bytes : relocation.offset_bytes;
    const Address address = address_in(operand) + offset;
    arg.address = reinterpret_cast<void*>(address);
    arg.size_bytes = operand.size_bytes - offset;
    arg.native = operand.native;
    arg.reach =
        relocation.reach_end == relocation.reach_begin
            ? operand.reach
            : AddressRange{address + relocation.reach_begin, address + relocation.reach_end};
  }
  for (const auto& [relocation, position] : embedded_) {
    BoundArg& arg = list.args_[first + relocation.arg];
    if (arg.address == model_.args_[relocation.arg].address) {
      const auto* chunks = static_cast<const Recording::InlineChunk*>(arg.address);
      arg.address =
          list.own_bytes_.emplace_back(chunks, chunks + ceil_div(arg.size_bytes, sizeof(*chunks)))
              .data();
    }
    const Address address = address_in(operands[relocation.operand]) + relocation.offset_bytes;
    std::memcpy(static_cast<std::byte*>(arg.address) + position, &address, sizeof(address));
  }
}

std::size_t phase_of(const Location& location, std::int64_t stride_bytes) {
  const Address address = address_of(*location.buffer, location.offset);
  const Address bits = address | stride_bytes;
  if (bits % vector_bytes == 0) return bits % full_alignment == 0 ? full_alignment : vector_bytes;
  return stride_bytes % vector_bytes == 0 ? address % vector_bytes : bits & (~bits + 1);
}

RoutineEncoder::RoutineEncoder(const Encoder* outer)
    : Encoder(outer->device()), backlog_(outer->backlog()) {
  add_operand(full_alignment);
}

Buffer RoutineEncoder::stand_in(std::size_t number, std::size_t size_bytes) const {
  auto allocation = std::make_unique<Allocation>();
  allocation->kind = Allocation::Kind::Simulated;
  allocation->device = device().state().share();
  allocation->address = first_stand_in + (number << number_shift);
  allocation->size = size_bytes;
  return Buffer(allocation.release());
}

Location RoutineEncoder::add_operand(std::size_t phase) {
  operands_.push_back(stand_in(operands_.size(), stand_in_bytes));
  return {&operands_.back(), first_offsets_.emplace_back(middle + phase % full_alignment)};
}

Location RoutineEncoder::reserve(std::size_t size_bytes) {
  const std::size_t offset = middle + reserved_bytes_;
  reserved_bytes_ += round_up(size_bytes, full_alignment);
  return {&operands_.front(), offset, offset, size_bytes};
}

Buffer RoutineEncoder::allocate(const Request& request) {
  kernel_scratch_bytes_ = std::max(kernel_scratch_bytes_, request.size_bytes);
  return stand_in(kernel_scratch, request.size_bytes);
}

void RoutineEncoder::copy(const Location& from, const Location& to, std::size_t size_bytes) {
  if (size_bytes != 0)
    commands().copy(*from.buffer, from.offset, *to.buffer, to.offset, size_bytes);
}

Routine::Relocation RoutineEncoder::relocation_of(const BoundArg& arg, std::size_t index) const {
  const Address address = address_in(arg);
  const std::size_t number = (address - first_stand_in) >> number_shift;
  const Address start = first_stand_in + (number << number_shift);
  const bool is_whole = arg.reach.end - arg.reach.begin >= middle;
  const std::size_t offset = number == kernel_scratch ? address - start + reserved_bytes_
                                                      : address - start - first_offsets_[number];
  return {static_cast<std::uint32_t>(index),
          static_cast<std::uint32_t>(number == kernel_scratch ? 0 : number),
          static_cast<std::int64_t>(offset),
          is_whole ? 0 : static_cast<std::int64_t>(arg.reach.begin - address),
          is_whole ? 0 : static_cast<std::int64_t>(arg.reach.end - address)};
}

std::shared_ptr<const Routine> RoutineEncoder::finish() {
  if (!demands.is_repeatable) throw NotRelocatable{};
  auto routine = std::make_shared<Routine>();
  Recording& recorded = routine->recording_ = std::move(recording());
  LaunchList& model = routine->model_;
  model.launches_ = std::move(recorded.launches);
  model.args_ = std::move(recorded.args);
  for (std::size_t i = 0; i < model.args_.size(); ++i) {
    BoundArg& arg = model.args_[i];
    arg.handle = nullptr;
    if (arg.kind == Arg::Kind::Inline) {
      const std::size_t start = address_in(arg) * sizeof(Recording::InlineChunk);
      for (const auto& [position, buffer] : recorded.embedded) {
        if (position - start < arg.size_bytes && address_in(buffer) >= first_stand_in)
          routine->embedded_.push_back({relocation_of(buffer, i), position - start});
      }
      arg.address = recorded.inline_chunks.data() + address_in(arg);
    } else if (address_in(arg) >= first_stand_in) {
      routine->relocations_.push_back(relocation_of(arg, i));
    }
  }
  std::erase_if(recorded.held_until_done, [](const Buffer& buffer) {
    return buffer.allocation()->kind == Allocation::Kind::Simulated;
  });
  for (const Launch& launch : model.sealed())
    routine->effort_ += effort_of(launch, *device().state().driver);
  routine->scratch_bytes_ = reserved_bytes_ + round_up(kernel_scratch_bytes_, full_alignment);
  return routine;
}

}  // namespace ferrule::detail
