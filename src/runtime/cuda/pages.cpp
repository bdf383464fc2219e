#include "runtime/cuda/pages.h"

namespace ferrule::detail::cuda {

DevicePages::DevicePages(CUcontext context, int device) : context_(context) {
  const ContextScope scope(context_);
  properties_.location.ordinal = device;
  check(api().cuMemGetAllocationGranularity(&granule_, &properties_, granularity_minimum),
        "find its page size");
}

std::optional<Address> DevicePages::reserve(std::size_t size_bytes) {
  const ContextScope scope(context_);
  CUdeviceptr start = 0;
  if (!granted(api().cuMemAddressReserve(&start, size_bytes, granule_, 0, 0))) return std::nullopt;
  return start;
}

void DevicePages::release(Address start, std::size_t size_bytes) noexcept {
  release_in(context_, [&] { api().cuMemAddressFree(start, size_bytes); });
}

bool DevicePages::map_granule(Address start) const {
  CUmemGenericAllocationHandle handle = 0;
  if (!granted(api().cuMemCreate(&handle, granule_, &properties_, 0))) return false;
  const CUresult mapped = api().cuMemMap(start, granule_, 0, handle, 0);
  // The mapping keeps the memory, so unmapping is all that it takes to free it.
  api().cuMemRelease(handle);
  return granted(mapped);
}

bool DevicePages::commit(Address start, std::size_t size_bytes) {
  const ContextScope scope(context_);
  std::size_t mapped_bytes = 0;
  while (mapped_bytes < size_bytes && map_granule(start + mapped_bytes)) mapped_bytes += granule_;
  const CUmemAccessDesc access{.location = properties_.location};
  if (mapped_bytes == size_bytes && granted(api().cuMemSetAccess(start, size_bytes, &access, 1))) {
    return true;
  }
  decommit(start, mapped_bytes);
  return false;
}

void DevicePages::decommit(Address start, std::size_t size_bytes) noexcept {
  release_in(context_, [&] {
    for (std::size_t at = 0; at < size_bytes; at += granule_) {
      api().cuMemUnmap(start + at, granule_);
    }
  });
}

}  // namespace ferrule::detail::cuda
