// Making arrays from data, and the facts about one that need no evaluation.
#include "ferrule/array.h"

#include <fmt/format.h>

#include <cstring>

#include "ferrule/error.h"
#include "graph/node.h"
#include "graph/nodes.h"
#include "graph/size_reads.h"
#include "runtime/device_state.h"

namespace ferrule {

using detail::Node;
using detail::Storage;

namespace {

/// The elements that a layout from outside reaches, or none if counting them overflows.
std::optional<detail::Extent> checked_extent(const Shape& shape, const Strides& strides) {
  detail::Extent extent{0, 0};
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    std::int64_t span = 0;
    std::int64_t& end = strides[axis] < 0 ? extent.first : extent.last;
    if (__builtin_mul_overflow(shape[axis] - 1, strides[axis], &span) ||
        __builtin_add_overflow(end, span, &end)) {
      return std::nullopt;
    }
  }
  return extent;
}

}  // namespace

namespace detail {
namespace {

constinit std::atomic<int> size_watches{0};
constinit thread_local TraceNumber latest_size_read = 0;

[[gnu::noinline]] const Node* note_size_read(const Node* node) {
  if (!node->shape.empty()) latest_size_read = std::max(latest_size_read, node->trace);
  return node;
}

const Node* with_sizes_read(const Node* node) {
  return size_watches.load(std::memory_order_relaxed) == 0 ? node : note_size_read(node);
}

}  // namespace

SizeWatch::SizeWatch() { ++size_watches; }
SizeWatch::~SizeWatch() { --size_watches; }
bool SizeWatch::has_seen(TraceNumber trace) { return latest_size_read >= trace; }

}  // namespace detail

Array::Array(Scalar value) : Array(detail::make_constant(value, {}, default_device())) {}

Array::Array(const Array& other) noexcept : node_(other.node_) {
  if (node_ != nullptr) node_->references.fetch_add(1, std::memory_order_relaxed);
}

void Array::release() noexcept {
  if (node_->drop_reference()) Node::destroy(node_);
}

Array Array::from_host(const void* data, const Shape& shape, Dtype dtype) {
  return from_writer(shape, dtype, [&](void* elements) {
    std::memcpy(elements, data, static_cast<std::size_t>(element_count(shape)) * size_of(dtype));
  });
}

Array Array::from_writer(const Shape& shape, Dtype dtype, const std::function<void(void*)>& fill) {
  Array result = detail::new_node(detail::Kind::Input, dtype, shape, default_device());
  Node& node = *result.node_;
  if (node.size == 1) {
    // A single element travels in a kernel's arguments, and needs no buffer and no upload.
    std::uint64_t bits = 0;
    fill(&bits);
    return detail::make_constant(Scalar::load(&bits, dtype), shape, node.device);
  }
  if (node.size == 0) {
    node.set_evaluated(std::make_shared<Storage>());
    return result;
  }
  Buffer buffer = Device::cpu().state().allocator.allocate(
      {.size_bytes = node.size_bytes(), .label = label_of(node)});
  fill(buffer.contents());
  node.set_evaluated(detail::make_storage(Storage::Copy{std::move(buffer), 0, {}},
                                          node.size_bytes(), Storage::Placement::Unplaced));
  return result;
}

Array Array::from_buffer(Buffer buffer, const Shape& shape, Dtype dtype, std::size_t offset_bytes,
                         const Strides& strides, Submitted ready) {
  const auto refuse = [&](std::string_view cause) {
    return InvalidArgument(fmt::format("from_buffer: {} {} at offset {} {}.", name_of(dtype),
                                       to_string(shape), offset_bytes, cause));
  };
  if (!buffer) throw refuse("has no buffer");
  if (!strides.empty() && strides.size() != shape.size())
    throw refuse("needs a stride for each axis");
  Array result = detail::new_node(detail::Kind::Input, dtype, shape, buffer.device());
  Node& node = *result.node_;
  if (node.size == 0) {
    node.set_evaluated(std::make_shared<Storage>());
    return result;
  }
  const std::size_t item = size_of(dtype);
  if (detail::address_of(buffer, offset_bytes) % item != 0) {
    throw refuse("is not aligned to its dtype");
  }
  const Strides steps = strides.empty() ? node.layout.strides : strides;
  const std::optional<detail::Extent> extent = checked_extent(shape, steps);
  if (!extent || offset_bytes > buffer.size() ||
      extent->first < -static_cast<std::int64_t>(offset_bytes / item) ||
      extent->last >= static_cast<std::int64_t>((buffer.size() - offset_bytes) / item)) {
    throw refuse(fmt::format("reaches outside its buffer of {} bytes", buffer.size()));
  }
  node.set_layout({steps, -extent->first});
  const std::size_t start = offset_bytes - static_cast<std::size_t>(-extent->first) * item;
  node.has_aligned_storage = detail::address_of(buffer, start) % detail::storage_alignment == 0;
  node.set_evaluated(
      detail::make_storage(Storage::Copy{std::move(buffer), start, std::move(ready)},
                           static_cast<std::size_t>(extent->last - extent->first + 1) * item));
  return result;
}

Dtype Array::dtype() const noexcept { return node_->dtype; }
const Shape& Array::shape() const noexcept { return detail::with_sizes_read(node_)->shape; }
std::int64_t Array::size() const noexcept { return detail::with_sizes_read(node_)->size; }
const Strides& Array::strides() const noexcept { return node_->layout.strides; }
bool Array::is_contiguous() const noexcept { return node_->contiguous; }
DeviceId Array::device() const noexcept { return node_->device; }
bool Array::is_evaluated() const noexcept { return node_->is_evaluated(); }

std::int64_t Array::shape(int axis) const {
  if (axis < -ndim() || axis >= ndim()) {
    throw AxisError(fmt::format("an array of shape {} has no axis {}.", to_string(shape()), axis));
  }
  return node_->shape[axis < 0 ? axis + ndim() : axis];
}

void Array::require_dtype(Dtype wanted) const {
  if (dtype() == wanted) return;
  throw InvalidArgument(fmt::format("to_vector: the array holds {}, not {}. Use astype first.",
                                    name_of(dtype()), name_of(wanted)));
}

}  // namespace ferrule
