#include "runtime/metal/copier.h"

#include <algorithm>
#include <cstring>

#include "base/sizes.h"
#include "runtime/metal/buffers.h"
#include "runtime/metal/pipelines.h"
#include "runtime/metal/selectors.h"

namespace ferrule::detail::metal {
namespace {

constexpr std::size_t staging_bytes = 4 * mebibyte;
constexpr std::size_t piece_bytes = 16;
constexpr std::uint32_t group_threads = 256;

struct CopyParameters {
  std::uint64_t size_bytes;
  std::uint64_t is_aligned;
};

constexpr const char* copy_source = R"(
#include <metal_stdlib>
struct CopyParameters {
  ulong size_bytes;
  ulong is_aligned;
};
[[max_total_threads_per_threadgroup(256)]]
kernel void copy_bytes(device uchar* to [[buffer(0)]], device const uchar* from [[buffer(1)]],
                       constant CopyParameters& parameters [[buffer(2)]],
                       uint3 group [[threadgroup_position_in_grid]],
                       uint3 member [[thread_position_in_threadgroup]]) {
  const ulong first = (ulong(group.x) * 256 + member.x) * 16;
  if (parameters.is_aligned != 0 && first + 16 <= parameters.size_bytes) {
    *reinterpret_cast<device uint4*>(to + first) =
        *reinterpret_cast<device const uint4*>(from + first);
    return;
  }
  for (ulong i = first; i < first + 16 && i < parameters.size_bytes; ++i) to[i] = from[i];
}
)";

Address address_of(const BoundArg& arg) { return reinterpret_cast<Address>(arg.address); }

bool is_private(const BoundArg& arg) { return address_of(arg) >= first_private_address; }

BoundArg advanced(BoundArg arg, std::size_t bytes) {
  arg.address = reinterpret_cast<void*>(address_of(arg) + bytes);
  arg.size_bytes -= bytes;
  return arg;
}

}  // namespace

BoundArg Copier::staging(Arg::Kind kind) {
  if (!staging_) staging_ = new_shared_buffer(staging_bytes);
  void* contents = selectors::contents(staging_);
  const auto start = reinterpret_cast<Address>(contents);
  return {contents, staging_bytes, kind, {staging_.get(), start}, {start, start + staging_bytes}};
}

void Copier::encode(CommandStream& stream, const BoundArg& destination, const BoundArg& source,
                    std::size_t size_bytes) {
  if (!kernel_) kernel_ = make_pipeline(compile_library("copy_bytes", copy_source), "copy_bytes");
  CopyParameters parameters{size_bytes,
                            (address_of(destination) | address_of(source)) % piece_bytes == 0};
  const BoundArg args[] = {
      destination, source, {&parameters, sizeof(parameters), Arg::Kind::Inline}};
  const auto groups = static_cast<std::uint32_t>(ceil_div(size_bytes, piece_bytes * group_threads));
  const Kernel& kernel = *kernel_->kernel();
  kernel.launch({&kernel, {groups}, {group_threads}, args, {}}, &stream);
}

void Copier::copy(CommandStream& stream, const BoundArg& destination, const BoundArg& source,
                  std::size_t size_bytes) {
  if (destination.native.handle != nullptr && source.native.handle != nullptr) {
    return encode(stream, destination, source, size_bytes);
  }
  stream.finish();
  if (!is_private(destination) && !is_private(source)) {
    std::memcpy(destination.address, source.address, size_bytes);
    return;
  }
  const bool uploads = is_private(destination);
  const BoundArg between = staging(uploads ? Arg::Kind::Read : Arg::Kind::Write);
  for (std::size_t done = 0; done < size_bytes; done += staging_bytes) {
    const std::size_t part = std::min(size_bytes - done, staging_bytes);
    const BoundArg to = advanced(destination, done);
    const BoundArg from = advanced(source, done);
    if (uploads) std::memcpy(between.address, from.address, part);
    encode(stream, uploads ? to : between, uploads ? between : from, part);
    stream.finish();
    if (!uploads) std::memcpy(to.address, between.address, part);
  }
}

}  // namespace ferrule::detail::metal
