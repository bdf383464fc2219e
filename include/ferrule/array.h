// The lazy array.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <span>
#include <utility>
#include <variant>
#include <vector>

#include "ferrule/buffer.h"
#include "ferrule/command_buffer.h"
#include "ferrule/dtype.h"
#include "ferrule/scalar.h"
#include "ferrule/shape.h"
#include "ferrule/stream.h"

namespace ferrule {

namespace detail {
struct Node;
}

class Array;
// These three are in ferrule/ops/indexing.h.
struct Slice;
struct NewAxis;
struct Ellipsis;

/// One entry of a subscript. An array holds integers, or is a boolean mask.
using Index =
    std::variant<std::int64_t, Slice, NewAxis, Ellipsis, Array, std::vector<std::int64_t>>;

/// An array's elements in host memory, valid for as long as this object lives.
struct HostView {
  void* data = nullptr;  ///< The element at index (0, ..., 0).
  Strides strides;
  std::shared_ptr<void> owner;
};

/// Where an array's elements are on one device.
struct DeviceView {
  Buffer buffer;
  std::size_t offset_bytes = 0;  ///< Of the element at index (0, ..., 0).
  Strides strides;
  Submitted ready;                   ///< The work that writes them.
  std::shared_ptr<void> owner = {};  ///< Of a view for writing, which is valid while this lives.
};

/// A cheap handle on an immutable value, which is computed when it is first needed. Values may be
/// shared between threads; a single handle needs the same care as a std::shared_ptr.
class Array {
 public:
  /// An array of rank 0.
  explicit Array(Scalar value);
  template <Element T>
  Array(std::initializer_list<T> values)
      : Array(
            from_host(values.begin(), {static_cast<std::int64_t>(values.size())}, dtype_of<T>())) {}

  /// Copies row-major elements.
  static Array from_host(const void* data, const Shape& shape, Dtype dtype);
  /// `fill` writes the row-major elements into the array's own host memory, before this returns.
  static Array from_writer(const Shape& shape, Dtype dtype, const std::function<void(void*)>& fill);
  /// Wraps a buffer with no copy. `ready` is the work that writes it; afterwards it must not
  /// change. Empty `strides` mean row-major. See also `Device::wrap`.
  static Array from_buffer(Buffer buffer, const Shape& shape, Dtype dtype,
                           std::size_t offset_bytes = 0, const Strides& strides = {},
                           Submitted ready = {});

  /// Adopts one reference. It is a template so that `Array(0)` is a number, and no null pointer.
  template <typename Pointer>
  requires std::same_as<Pointer, detail::Node*> || std::same_as<Pointer, std::nullptr_t>
  explicit Array(Pointer node) noexcept : node_(node) {}
  Array(const Array& other) noexcept;
  Array(Array&& other) noexcept : node_(std::exchange(other.node_, nullptr)) {}
  /// Not to a temporary: `a[0] = b` would change nothing. Use `set_items`.
  Array& operator=(Array other) & noexcept {
    std::swap(node_, other.node_);
    return *this;
  }
  ~Array() {
    if (node_ != nullptr) release();
  }

  [[nodiscard]] Dtype dtype() const noexcept;
  [[nodiscard]] const Shape& shape() const noexcept;
  /// The size of one axis; a negative axis counts from the end.
  [[nodiscard]] std::int64_t shape(int axis) const;
  [[nodiscard]] int ndim() const noexcept { return static_cast<int>(shape().size()); }
  [[nodiscard]] std::int64_t size() const noexcept;
  [[nodiscard]] std::size_t itemsize() const noexcept { return size_of(dtype()); }
  [[nodiscard]] std::size_t nbytes() const noexcept {
    return static_cast<std::size_t>(size()) * itemsize();
  }
  /// The layout is known before the values are.
  [[nodiscard]] const Strides& strides() const noexcept;
  [[nodiscard]] bool is_contiguous() const noexcept;
  /// Where its op runs, or ran. Any device can use the result.
  [[nodiscard]] DeviceId device() const noexcept;
  /// Whether its work has been handed to a device. That work may still be running.
  [[nodiscard]] bool is_evaluated() const noexcept;

  /// By NumPy's rules, as `get_items`: `a[2]`, or for several axes `a[{Slice{.stop = 4}, -1}]`.
  [[nodiscard]] Array operator[](const Index& index) const;
  [[nodiscard]] Array operator[](std::initializer_list<Index> indices) const;

  // The rest evaluate the array.

  /// The only element.
  [[nodiscard]] Scalar item() const;
  template <Element T>
  [[nodiscard]] T item() const {
    return item().as<T>();
  }

  /// Writes `nbytes()` of row-major elements.
  void copy_to(void* destination) const;
  template <Element T>
  [[nodiscard]] std::vector<T> to_vector() const {
    require_dtype(dtype_of<T>());
    std::vector<T> values(static_cast<std::size_t>(size()));
    copy_to(values.data());
    return values;
  }

  /// For reading only. No copy is made if the elements are in host memory.
  [[nodiscard]] HostView host_view() const;
  /// For reading and writing. This handle first gets host storage of its own, by a copy if its
  /// storage is shared or mapped, so that a write changes no other array. See `snapshot`.
  [[nodiscard]] HostView writable_host_view();
  /// For reading only. It starts the work and any transfer, and does not wait for them.
  [[nodiscard]] DeviceView device_view(StreamOrDevice where = {}) const;
  /// As `writable_host_view`, in the memory of a device. That device's work on it is done.
  [[nodiscard]] DeviceView writable_device_view(StreamOrDevice where = {});

  [[nodiscard]] detail::Node* node() const noexcept { return node_; }

 private:
  friend struct detail::Node;

  void release() noexcept;
  void require_dtype(Dtype wanted) const;

  detail::Node* node_;
};

}  // namespace ferrule
