// The members of Array that need its values.
#include "plan/execute/host_access.h"

#include <fmt/format.h>

#include <cstring>

#include "ferrule/error.h"
#include "graph/nodes.h"
#include "graph/trace.h"
#include "plan/access.h"
#include "plan/eval.h"
#include "plan/index_checks.h"
#include "plan/interruption.h"
#include "runtime/device_state.h"

namespace ferrule {
namespace detail {
namespace {

Buffer host_buffer_for(const Node& node, std::size_t size_bytes) {
  return Device::cpu().state().allocator.allocate(
      {.size_bytes = size_bytes, .label = label_of(node)});
}

/// The host's copy if there is one. Otherwise the part that the node reaches is read into a buffer
/// that only the view holds.
HostView view_on_host(const Node& node, Storage& storage) {
  if (node.size == 0) return {nullptr, node.layout.strides, nullptr};
  const std::size_t item = size_of(node.dtype);
  std::optional<Storage::Copy> copy = storage.host_copy();
  std::int64_t first = 0;
  if (copy) {
    copy->ready.wait();
  } else {
    const Extent extent = extent_of(node.shape, node.layout);
    first = extent.first;
    copy = {host_buffer_for(node, (extent.last - first + 1) * item), 0, {}};
    storage.read(copy->buffer.contents(), first * item, copy->buffer.size());
  }
  char* start = static_cast<char*>(copy->buffer.contents()) + copy->offset;
  return {start + (node.layout.offset - first) * item, node.layout.strides,
          std::make_shared<Buffer>(std::move(copy->buffer))};
}

template <std::size_t Item>
void copy_strided(const char* from, Shape shape, Strides strides, char* to) {
  Strides* const operands[] = {&strides};
  merge_axes(shape, operands, shape.size());
  const std::size_t last = shape.size() - 1;
  constexpr auto item = static_cast<std::int64_t>(Item);
  Shape position(last, 0);
  for (std::int64_t rows = element_count(shape) / shape[last]; rows > 0; --rows) {
    for (std::int64_t i = 0; i < shape[last]; ++i, to += item) {
      std::memcpy(to, from + i * strides[last] * item, Item);
    }
    for (std::size_t axis = last; axis-- > 0;) {
      from += strides[axis] * item;
      if (++position[axis] < shape[axis]) break;
      from -= std::exchange(position[axis], 0) * strides[axis] * item;
    }
  }
}

/// Whether a write to the array's storage on `device` changes nothing else.
bool owns_storage(const Node& node, DeviceId device) {
  return node.references.load(std::memory_order_acquire) == 1 && node.storage.use_count() == 1 &&
         node.is_dense() && node.storage->size_bytes() == node.size_bytes() &&
         node.storage->may_export(device);
}

/// Its device's queue may still be reading it.
void wait_for_readers(const Buffer& buffer) {
  const Allocation& allocation = *buffer.allocation();
  Queue& queue = *allocation.device->queue;
  const Tick last =
      allocation.references >= Allocation::one_use ? queue.committed() : allocation.last_use.load();
  handling_interruptions([&] { wait_interruptibly(queue, last); });
}

void evaluate(const Array& a) {
  compute({&a, 1}, Commit::WillWait);
  wait_for_value(*a.node()->storage);
}

Array copy_on(const Array& a, DeviceId device) {
  if (device != cpu) {
    Array copy = make_map(MapOp::Cast, a.dtype(), a.shape(), {&a, 1}, device);
    compute({&copy, 1}, Commit::WillWait);
    return copy;
  }
  Buffer buffer = host_buffer_for(*a.node(), a.nbytes());
  a.copy_to(buffer.contents());
  return new_input(make_storage(Storage::Copy{std::move(buffer), 0, {}}, a.nbytes(),
                                Storage::Placement::Unplaced),
                   a.dtype(), a.shape(), a.device());
}

/// Points an evaluated handle at idle storage of its own on `device`, and pins that. See
/// Note [Writable views].
std::shared_ptr<void> export_storage(Array& a, DeviceId device) {
  if (!a.node()->storage->is_pinned_by(a.node(), device)) {
    const Array source = owns_storage(*a.node(), device) ? a : copy_on(a, device);
    const Node& node = *source.node();
    const Storage::Copy copy = device == cpu
                                   ? *node.storage->host_copy()
                                   : node.storage->on(Device::get(device), label_of(node));
    wait_for_value(*node.storage);
    wait_for_readers(copy.buffer);
    // A new node, because the old one may be known as a constant.
    a = new_input(node.storage, node.dtype, node.shape, node.device);
    a.node()->is_exported = true;
    a.node()->has_aligned_storage = node.has_aligned_storage;
  }
  return Storage::pin(a.node()->storage, a.node(), device);
}

}  // namespace

void wait_for_value(Storage& storage) {
  for (const Submitted& work : storage.writers())
    handling_interruptions([&] { wait_interruptibly(work); });
  verify_indices(storage);
}

void copy_elements(const Node& node, Storage& storage, void* destination) {
  const std::size_t item = size_of(node.dtype);
  if (node.contiguous)
    return storage.read(destination, node.layout.offset * item, node.size_bytes());
  const HostView view = view_on_host(node, storage);
  const auto copy = item == 1   ? copy_strided<1>
                    : item == 2 ? copy_strided<2>
                    : item == 4 ? copy_strided<4>
                                : copy_strided<8>;
  copy(static_cast<const char*>(view.data), node.shape, view.strides,
       static_cast<char*>(destination));
}

}  // namespace detail

using detail::Storage;

Scalar Array::item() const {
  if (size() != 1) {
    throw InvalidArgument(fmt::format("item: an array of shape {} has {} elements, not one.",
                                      to_string(shape()), size()));
  }
  std::uint64_t bits = 0;
  copy_to(&bits);
  return Scalar::load(&bits, dtype());
}

void Array::copy_to(void* destination) const {
  if (size() == 1 && node_->kind == detail::Kind::Constant) {
    std::memcpy(destination, &node_->as<detail::ConstantAttributes>().bits, itemsize());
    return;
  }
  detail::evaluate(*this);
  detail::copy_elements(*node_, *node_->storage, destination);
}

HostView Array::host_view() const {
  detail::evaluate(*this);
  return detail::view_on_host(*node_, *node_->storage);
}

HostView Array::writable_host_view() {
  detail::evaluate(*this);
  if (size() == 0) return host_view();
  // A traced array must keep its place in the graph, so a copy is exported.
  std::optional<Array> clone;
  Array& exported = detail::is_traced(*node_) ? clone.emplace(*this) : *this;
  std::shared_ptr<void> pin = detail::export_storage(exported, cpu);
  HostView view = exported.host_view();
  view.owner = std::move(pin);
  return view;
}

DeviceView Array::writable_device_view(StreamOrDevice where) {
  detail::evaluate(*this);
  if (size() == 0) return device_view(where);
  std::optional<Array> clone;
  Array& exported = detail::is_traced(*node_) ? clone.emplace(*this) : *this;
  std::shared_ptr<void> pin = detail::export_storage(exported, where.device());
  DeviceView view = exported.device_view(where);
  view.owner = std::move(pin);
  return view;
}

DeviceView Array::device_view(StreamOrDevice where) const {
  detail::compute({this, 1}, Commit::Asynchronous);
  if (may_have_bad_indices(*node_->storage)) wait_for_value(*node_->storage);
  Storage::Copy copy = node_->storage->on(Device::get(where.device()), label_of(*node_));
  return {std::move(copy.buffer), copy.offset + node_->layout.offset * itemsize(), strides(),
          std::move(copy.ready)};
}

}  // namespace ferrule
