// Giving an array to another library. As with the buffer protocol, its writes change that array
// alone.
#include <nanobind/stl/pair.h>

#include <memory>

#include "array/dlpack.h"
#include "array/from_python.h"
#include "bindings.h"
#include "ferrule/cuda.h"
#include "ferrule/error.h"
#include "ferrule/eval.h"
#include "ferrule/metal.h"
#include "ferrule/ops/elementwise.h"

namespace ferrule::python {
namespace {

using namespace dlpack;

/// DLPack's kind of device, and its number.
using Place = std::pair<int, int>;

/// Metal's memory is the host's too, which every consumer can take. So it goes as that, unless a
/// consumer asks for this.
constexpr Place on_metal{kDLMetal, 0};

Place place_of(DeviceId device) {
  const bool is_cuda = device != cpu && cuda::is_available();
  return {is_cuda ? kDLCUDA : kDLCPU, is_cuda ? device.index : 0};
}

/// What a tensor points into.
struct Loan {
  DeviceId device;
  Shape shape;
  Strides strides;
  std::shared_ptr<void> owner = {};
  void* data = nullptr;  ///< On Metal, a buffer.
  std::uint64_t offset_bytes = 0;
};

std::unique_ptr<Loan> lend(Array& a, DeviceId device) {
  call_without_gil([](const Array& held) { eval(held); }, Array(a));
  auto loan = std::make_unique<Loan>(Loan{device, a.shape(), contiguous_strides(a.shape())});
  if (a.size() == 0) return loan;
  if (device == cpu) {
    HostView view = a.writable_host_view();
    loan->data = view.data;
    loan->owner = std::move(view.owner);
  } else {
    DeviceView view = a.writable_device_view(device);
    loan->data = view.buffer.native_handle();
    if (metal::is_available()) {
      loan->offset_bytes = view.buffer.native_offset() + view.offset_bytes;
    } else {
      loan->data = static_cast<char*>(loan->data) + view.offset_bytes;
    }
    loan->owner = std::move(view.owner);
  }
  return loan;
}

template <typename Wrapper>
void release(Wrapper* wrapper) noexcept {
  const std::unique_ptr<Wrapper> owned(wrapper);
  const std::unique_ptr<Loan> loan(static_cast<Loan*>(wrapper->manager_ctx));
  if (loan->device == cpu || loan->data == nullptr || metal::is_available()) return;
  try {
    // The other library's kernels may still be using the memory, on streams of its own.
    cuda::synchronize_context(loan->device);
  } catch (const Error&) {  // A device that has failed runs nothing.
  }
}

template <typename Wrapper>
nb::object in_capsule(Wrapper wrapper, std::unique_ptr<Loan> loan, Dtype dtype) {
  const auto [kind, index] =
      loan->device != cpu && metal::is_available() ? on_metal : place_of(loan->device);
  wrapper.dl_tensor = {loan->data,
                       {static_cast<DLDeviceType>(kind), index},
                       static_cast<std::int32_t>(loan->shape.size()),
                       element_type(dtype),
                       loan->shape.data(),
                       loan->strides.data(),
                       loan->offset_bytes};
  wrapper.deleter = release<Wrapper>;
  auto owned = std::make_unique<Wrapper>(wrapper);
  nb::object capsule =
      from_slot(PyCapsule_New(owned.get(), capsule_name<Wrapper>, [](PyObject* self) {
        // A consumer renames the capsule, and takes over the duty.
        if (PyCapsule_IsValid(self, capsule_name<Wrapper>) != 0)
          release(static_cast<Wrapper*>(PyCapsule_GetPointer(self, capsule_name<Wrapper>)));
      }));
  owned.release()->manager_ctx = loan.release();
  return capsule;
}

/// The array's work is done when this returns, so the consumer's stream need not wait.
nb::object to_capsule(Array& a, nb::handle /*stream*/, std::optional<std::pair<int, int>> version,
                      std::optional<Place> wanted, std::optional<bool> copy) {
  const Place own = place_of(a.device());
  const bool on_host = wanted.value_or(own) == place_of(cpu);
  const bool wants_metal = wanted == on_metal && metal::is_available();
  const bool moves = wanted && wanted != own && !wants_metal;
  if (moves && (!on_host || copy == false))
    throw nb::buffer_error("An array is exported on its own device, or by a copy to the CPU.");
  const DeviceId device = on_host ? cpu : wants_metal ? gpu : a.device();
  const bool copies = moves || copy == true;
  std::optional<Array> clone;
  if (copies) clone = where(true, a, a, a.device());
  std::unique_ptr<Loan> loan = lend(clone ? *clone : a, device);
  if (!version || version->first < 1)
    return in_capsule(DLManagedTensor{}, std::move(loan), a.dtype());
  return in_capsule(
      DLManagedTensorVersioned{
          {1, 0}, nullptr, nullptr, copies ? DLPACK_FLAG_BITMASK_IS_COPIED : 0, {}},
      std::move(loan), a.dtype());
}

}  // namespace

void bind_dlpack(nb::module_& m) {
  def_method("__dlpack__", &to_capsule, nb::kw_only(), "stream"_a = nb::none(),
             "max_version"_a = nb::none(), "dl_device"_a = nb::none(), "copy"_a = nb::none());
  def_method("__dlpack_device__", [](const Array& a) { return place_of(a.device()); });
  m.def(
      "from_dlpack",
      [](nb::handle object, std::optional<bool> copy) {
        if (!is_offered_by(object))
          throw nb::type_error("from_dlpack: the object has no __dlpack__.");
        return as_an_array(object, std::nullopt, copy);
      },
      "x"_a, nb::kw_only(), "copy"_a = nb::none(),
      "An array from another library's. By default, host memory is copied and a GPU's is "
      "shared, and must then not change while the array or a result that waits for it lives.");
}

}  // namespace ferrule::python
