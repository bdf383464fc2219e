#include "runtime/cuda/pages.h"

#include "base/sizes.h"
#include "runtime/process/shared_library.h"

namespace ferrule::detail::cuda {
namespace {

/// Each granule is an allocation of its own, since CUDA unmaps only whole ones.
class VirtualPages final : public PageSource {
 public:
  VirtualPages(CUcontext context, int device) : context_(context) {
    const ContextScope scope(context_);
    properties_.location.ordinal = device;
    check(api().cuMemGetAllocationGranularity(&granule_, &properties_, granularity_minimum),
          "find its page size");
  }

  [[nodiscard]] std::size_t granule() const override { return granule_; }

  std::optional<Address> reserve(std::size_t size_bytes) override {
    const ContextScope scope(context_);
    CUdeviceptr start = 0;
    if (!granted(api().cuMemAddressReserve(&start, size_bytes, granule_, 0, 0)))
      return std::nullopt;
    return start;
  }

  void release(Address start, std::size_t size_bytes) noexcept override {
    release_in(context_, [&] { api().cuMemAddressFree(start, size_bytes); });
  }

  bool commit(Address start, std::size_t size_bytes) override {
    const ContextScope scope(context_);
    std::size_t mapped_bytes = 0;
    while (mapped_bytes < size_bytes && map_granule(start + mapped_bytes)) mapped_bytes += granule_;
    const CUmemAccessDesc access{.location = properties_.location};
    if (mapped_bytes == size_bytes &&
        granted(api().cuMemSetAccess(start, size_bytes, &access, 1))) {
      return true;
    }
    decommit(start, mapped_bytes);
    return false;
  }

  void decommit(Address start, std::size_t size_bytes) noexcept override {
    release_in(context_, [&] {
      for (std::size_t at = 0; at < size_bytes; at += granule_) {
        api().cuMemUnmap(start + at, granule_);
      }
    });
  }

 private:
  [[nodiscard]] bool map_granule(Address start) const {
    CUmemGenericAllocationHandle handle = 0;
    if (!granted(api().cuMemCreate(&handle, granule_, &properties_, 0))) return false;
    const CUresult mapped = api().cuMemMap(start, granule_, 0, handle, 0);
    // The mapping keeps the memory, so unmapping is all that it takes to free it.
    api().cuMemRelease(handle);
    return granted(mapped);
  }

  CUcontext context_;
  CUmemAllocationProp properties_;
  std::size_t granule_ = 0;
};

class PlainPages final : public PageSource {
 public:
  explicit PlainPages(CUcontext context) : context_(context) {
    const SharedLibrary library({api().path});
    library.bind(allocate_, "cuMemAlloc_v2");
    library.bind(free_, "cuMemFree_v2");
  }

  [[nodiscard]] std::size_t granule() const override { return 2 * mebibyte; }
  [[nodiscard]] bool is_indivisible() const override { return true; }

  std::optional<Address> reserve(std::size_t size_bytes) override {
    const ContextScope scope(context_);
    CUdeviceptr start = 0;
    if (!granted(allocate_(&start, size_bytes))) return std::nullopt;
    return start;
  }
  void release(Address start, std::size_t /*size_bytes*/) noexcept override {
    release_in(context_, [&] { free_(start); });
  }
  bool commit(Address /*start*/, std::size_t /*size_bytes*/) override { return true; }
  void decommit(Address /*start*/, std::size_t /*size_bytes*/) noexcept override {}

 private:
  CUcontext context_;
  CUresult (*allocate_)(CUdeviceptr*, std::size_t) = nullptr;
  CUresult (*free_)(CUdeviceptr) = nullptr;
};

}  // namespace

std::unique_ptr<PageSource> make_device_pages(CUcontext context, int device) {
  if (device_attribute(device, CUdevice_attribute::VirtualMemory) == 0)
    return std::make_unique<PlainPages>(context);
  return std::make_unique<VirtualPages>(context, device);
}

}  // namespace ferrule::detail::cuda
