// Taking another library's tensor.
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "array/dlpack.h"
#include "bindings.h"
#include "ferrule/cuda.h"
#include "ferrule/device.h"
#include "ferrule/error.h"
#include "ferrule/eval.h"
#include "ferrule/metal.h"
#include "ferrule/metal_import.h"
#include "ferrule/ops.h"

namespace ferrule::python::dlpack {
namespace {

/// Tensors that are to be given back. Their deleters may take the GIL, which a device's thread must
/// never wait for, so Python is asked to call them.
class Returns {
 public:
  static void add(std::function<void()> release) {
    const std::lock_guard lock(instance().mutex_);
    instance().waiting_.push_back(std::move(release));
    // If Python's queue is full, they wait for the next import.
    if (instance().waiting_.size() == 1 && Py_IsInitialized() != 0) Py_AddPendingCall(run, nullptr);
  }

  static int run(void* /*unused*/ = nullptr) {
    std::unique_lock lock(instance().mutex_);
    const auto taken = std::exchange(instance().waiting_, {});
    lock.unlock();
    for (const auto& release : taken) release();
    return 0;
  }

 private:
  static Returns& instance() {
    static auto* const returns = new Returns;
    return *returns;
  }

  std::mutex mutex_;
  std::vector<std::function<void()>> waiting_;
};

using Borrowed = std::shared_ptr<const DLTensor>;

template <typename Wrapper>
Borrowed open_capsule(nb::handle capsule) {
  auto* wrapper = static_cast<Wrapper*>(PyCapsule_GetPointer(capsule.ptr(), capsule_name<Wrapper>));
  if (wrapper == nullptr) throw nb::python_error();
  if constexpr (is_versioned<Wrapper>) {
    if (wrapper->version.major != DLPACK_MAJOR_VERSION)
      throw nb::buffer_error("Only version 1 of DLPack is read.");
  }
  PyCapsule_SetName(capsule.ptr(), used_capsule_name<Wrapper>);
  return {&wrapper->dl_tensor, [wrapper](const DLTensor* /*tensor*/) {
            if (wrapper->deleter != nullptr) Returns::add([wrapper] { wrapper->deleter(wrapper); });
          }};
}

DeviceId device_of(int kind, int index) {
  if (kind == kDLCPU || kind == kDLCUDAHost) return cpu;
  if (kind == kDLMetal && metal::is_available()) return gpu;
  if ((kind == kDLCUDA || kind == kDLCUDAManaged) && cuda::is_available())
    return {DeviceType::Gpu, static_cast<std::int16_t>(index)};
  throw InvalidArgument(
      "from_dlpack: the tensor is on a device that ferrule cannot use here. Move it to the CPU "
      "first.");
}

Borrowed borrow(nb::handle object) {
  const auto offer = nb::tuple(call_python(object.attr("__dlpack_device__")));
  const DeviceId device = device_of(to_axis(offer[0]), to_axis(offer[1]));
  nb::dict options;
  // The producer makes this stream wait for its own work. Metal has none to give.
  if (device != cpu && !metal::is_available())
    options["stream"] = reinterpret_cast<std::uintptr_t>(Device::get(device).native_queue());
  nb::object capsule;
  try {
    capsule =
        call_python(object.attr("__dlpack__"), "max_version"_a = nb::make_tuple(1, 0), **options);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
    capsule = call_python(object.attr("__dlpack__"), **options);
  }
  return PyCapsule_IsValid(capsule.ptr(), capsule_name<DLManagedTensorVersioned>) != 0
             ? open_capsule<DLManagedTensorVersioned>(capsule)
             : open_capsule<DLManagedTensor>(capsule);
}

/// `offset` counts from `tensor->data`, which on Metal is a buffer and no address.
Buffer bytes_of(const Borrowed& tensor, std::int64_t offset, std::size_t size_bytes,
                DeviceId device, bool must_share) {
  if (tensor->device.device_type != kDLMetal)
    return Device::get(device).wrap(static_cast<char*>(tensor->data) + offset, size_bytes,
                                    [tensor] {});
  Buffer buffer = metal::import_buffer(tensor->data, offset, size_bytes, [tensor] {});
  if (must_share && buffer.native_handle() != tensor->data)
    throw InvalidArgument("asarray: a private Metal buffer needs a copy, but copy is False.");
  return buffer;
}

/// An array over the tensor's memory. complex128 comes as pairs of float64.
Array wrapped(const Borrowed& tensor, Dtype dtype, bool is_pair, DeviceId device,
              bool must_share = false) {
  Shape shape(tensor->shape, tensor->shape + tensor->ndim);
  Strides strides = tensor->strides != nullptr
                        ? Strides(tensor->strides, tensor->strides + tensor->ndim)
                        : contiguous_strides(shape);
  if (is_pair) {
    for (std::int64_t& stride : strides) stride *= 2;
    shape.push_back(2);
    strides.push_back(1);
  }
  if (element_count(shape) == 0) return zeros(shape, dtype, device);
  std::int64_t before = 0;
  std::int64_t after = 1;
  for (std::size_t axis = 0; axis < shape.size(); ++axis)
    (strides[axis] < 0 ? before : after) += (shape[axis] - 1) * std::abs(strides[axis]);
  const std::size_t item = size_of(dtype);
  const std::int64_t start = tensor->byte_offset - before * item;
  return Array::from_buffer(bytes_of(tensor, start, (before + after) * item, device, must_share),
                            shape, dtype, before * item, strides);
}

bool operator==(DLDataType a, DLDataType b) {
  return a.code == b.code && a.bits == b.bits && a.lanes == b.lanes;
}

Dtype stored_dtype(DLDataType type) {
  for (const DtypeRow& row : dtype_table) {
    if (element_type(row.dtype) == type) return row.dtype;
  }
  throw InvalidArgument("from_dlpack: elements of code " + std::to_string(type.code) + " and " +
                        std::to_string(type.bits) + " bits have no dtype here.");
}

}  // namespace

Array take(nb::handle object, std::optional<Dtype> dtype, std::optional<bool> copy) {
  Returns::run();
  const Borrowed tensor = borrow(object);
  const DeviceId device = device_of(tensor->device.device_type, tensor->device.device_id);
  const bool is_pair = tensor->dtype == DLDataType{kDLComplex, 128, 1};
  const Dtype stored = is_pair ? Dtype::Float64 : stored_dtype(tensor->dtype);
  const Dtype wanted = dtype.value_or(is_pair                    ? Dtype::Complex64
                                      : stored == Dtype::Float64 ? Dtype::Float32
                                                                 : stored);
  const bool may_share =
      !is_pair && wanted == stored && (device != cpu || (copy == false && metal::is_available()));
  if (copy == false && !may_share)
    throw InvalidArgument("asarray: this conversion needs a copy, but copy is False.");
  if (may_share && copy != true) return wrapped(tensor, stored, false, device, copy == false);

  Array a = wrapped(tensor, stored == Dtype::Bool ? Dtype::UInt8 : stored, is_pair, device);
  if (is_pair)
    a = squeeze(view(astype(a, Dtype::Float32, device), Dtype::Complex64, device), -1, device);
  a = astype(stored == Dtype::Bool ? astype(a, stored, device) : a, wanted, device);
  const ReleasedGil released;
  if (device == cpu)
    return Array::from_writer(a.shape(), wanted, [&](void* data) { a.copy_to(data); });
  a = where(true, a, a, device);
  eval(a);
  return a;
}

}  // namespace ferrule::python::dlpack
