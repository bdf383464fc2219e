#include "kernels/control/routine.h"

#include <algorithm>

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

Effort effort_of(const Launch& launch, const Driver& driver) {
  const KernelTraits& traits = launch.kernel->traits();
  if (traits.is_control) return static_cast<const ControlKernel&>(*launch.kernel).effort();
  return {1, static_cast<double>(launch.work.bytes), static_cast<double>(launch.work.flops), false,
          traits.only_enqueues || launch.kernel == driver.copy_pipeline().kernel().get()};
}

}  // namespace

Effort& Effort::operator+=(const Effort& other) {
  return *this = {launch_count + other.launch_count, bytes + other.bytes, flops + other.flops,
                  is_long || other.is_long, can_capture && other.can_capture};
}

Effort Effort::times(double count) const {
  return {launch_count * count, bytes * count, flops * count, is_long, can_capture};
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

std::optional<Excerpt::Origin> RoutineEncoder::origin_of(const BoundArg& arg) const {
  const auto address = reinterpret_cast<Address>(arg.address);
  if (address < first_stand_in) return std::nullopt;
  const std::size_t number = (address - first_stand_in) >> number_shift;
  const Address start = first_stand_in + (number << number_shift);
  if (number == kernel_scratch)
    return Excerpt::Origin{0, start - reserved_bytes_, {0, UINTPTR_MAX}};
  return Excerpt::Origin{number, start + first_offsets_[number], {start, start + stand_in_bytes}};
}

std::shared_ptr<const Routine> RoutineEncoder::finish() {
  if (!demands.is_repeatable) throw NotRelocatable{};
  const Recording& recorded = recording();
  Routine routine{Excerpt(recorded, {}, [&](const BoundArg& arg) { return origin_of(arg); }),
                  {},
                  reserved_bytes_ + round_up(kernel_scratch_bytes_, full_alignment),
                  {}};
  for (const auto* held : {&recorded.held_until_commit, &recorded.held_until_done}) {
    std::ranges::copy_if(*held, std::back_inserter(routine.own_buffers), [](const Buffer& buffer) {
      return buffer.allocation()->kind != Allocation::Kind::Simulated;
    });
  }
  for (const Launch& launch : recorded.launches)
    routine.effort += effort_of(launch, *device().state().driver);
  return std::make_shared<const Routine>(std::move(routine));
}

}  // namespace ferrule::detail
