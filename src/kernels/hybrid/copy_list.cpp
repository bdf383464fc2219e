#include "kernels/hybrid/copy_list.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/sizes.h"

namespace ferrule::detail {
namespace {

constexpr std::size_t pieces_per_launch = 32;
constexpr std::uint32_t threads = 256;
constexpr std::uint64_t most_blocks = 128;

std::string source() {
  return fmt::format(R"(
using Size = unsigned long long;
struct Piece {{ Size destination, source, size_bytes; }};
struct Pieces {{ Piece each[{}]; }};
struct alignas(16) Wide {{ Size low, high; }};

template <typename Word>
__device__ void copy(Piece piece) {{
  for (Size i = blockIdx.x * blockDim.x + threadIdx.x; i < piece.size_bytes / sizeof(Word);
       i += gridDim.x * blockDim.x)
    reinterpret_cast<Word*>(piece.destination)[i] = reinterpret_cast<const Word*>(piece.source)[i];
}}

extern "C" __global__ void copy_list(Pieces pieces) {{
  const Piece piece = pieces.each[blockIdx.y];
  const bool is_aligned = (piece.destination | piece.source | piece.size_bytes) % 16 == 0;
  is_aligned ? copy<Wide>(piece) : copy<char>(piece);
}}
)",
                     pieces_per_launch);
}

}  // namespace

CopyList::CopyList(const Device& device)
    : pipeline_(device.pipeline_from_source("copy_list", source)) {}

void CopyList::add(Address destination, Address source, std::size_t size_bytes) {
  if (!pieces_.empty()) {
    Piece& last = pieces_.back();
    if (last.destination + last.size_bytes == destination &&
        last.source + last.size_bytes == source) {
      last.size_bytes += size_bytes;
      return;
    }
  }
  if (size_bytes != 0) pieces_.push_back({destination, source, size_bytes});
}

void CopyList::start(void* native_queue) {
  for (std::size_t first = 0; first < pieces_.size(); first += pieces_per_launch) {
    const std::size_t count = std::min(pieces_.size() - first, pieces_per_launch);
    alignas(16) std::array<Piece, pieces_per_launch> some{};
    std::ranges::copy(std::span(pieces_).subspan(first, count), some.begin());
    const std::uint64_t longest = std::ranges::max(some, {}, &Piece::size_bytes).size_bytes;
    const std::uint64_t blocks =
        std::min<std::uint64_t>(ceil_div(longest, 16 * threads), most_blocks);
    const BoundArg list{some.data(), sizeof(some), Arg::Kind::Inline};
    const Kernel& kernel = *pipeline_.kernel();
    kernel.launch({&kernel,
                   {static_cast<std::uint32_t>(blocks), static_cast<std::uint32_t>(count)},
                   {threads},
                   {&list, 1},
                   {}},
                  native_queue);
  }
  pieces_.clear();
}

}  // namespace ferrule::detail
