#include "runtime/queue/chains.h"

#include <algorithm>
#include <cstring>
#include <functional>

#include "base/sizes.h"
#include "ferrule/small_vector.h"

namespace ferrule::detail {
namespace {

// Measured on an H100. With more to do, one compute unit takes longer than a launch does.
constexpr std::uint32_t most_rounds = 2;
constexpr std::uint64_t most_bytes_in_a_job = 64 * kibibyte;

constexpr std::size_t head_bytes = 2 * sizeof(std::uint32_t);

bool is_inline(const BoundArg& arg) { return arg.kind == Arg::Kind::Inline; }

const void* bytes_of(const Recording& recording, const BoundArg& arg) {
  return &recording.inline_chunks[reinterpret_cast<std::size_t>(arg.address)];
}

std::uint32_t parts_for(const Launch& job) {
  return std::min(
      {job.grid.x, most_parts_in_chain, most_threads_in_chain / (job.group.x * job.group.y)});
}

bool is_small(const Launch& job) {
  return job.work.bytes <= most_bytes_in_a_job && job.grid.y == 1 && job.grid.z == 1 &&
         job.group.z == 1 && job.grid.x <= most_rounds * parts_for(job);
}

std::size_t table_bytes(std::span<const BoundArg> args) {
  const auto buffers = args.size() - std::count_if(args.begin(), args.end(), is_inline);
  return head_bytes + most_jobs_in_chain * buffers * sizeof(void*);
}

}  // namespace

bool Chainer::can_fold(const Recording& recording) const {
  const std::size_t count = recording.launches.size();
  if (count < 2) return false;
  const bool has_begun = launch_ == count - 2;
  const Launch& last = recording.launches[count - 1];
  const Launch& first = has_begun ? single_ : recording.launches[count - 2];
  if (last.kernel != first.kernel || !is_small(last) || !is_small(first) ||
      last.grid.x != first.grid.x || last.group.x != first.group.x ||
      last.group.y != first.group.y || (has_begun && jobs_ == most_jobs_in_chain))
    return false;

  const std::span<const BoundArg> args = std::span(recording.args).last(last.args.size());
  const BoundArg* shared = args.data() - recording.launches[count - 2].args.size();
  std::size_t total_bytes = table_bytes(args);
  for (const BoundArg& arg : args) {
    if (!is_inline(arg)) continue;
    while (!is_inline(*shared)) ++shared;
    if (std::memcmp(bytes_of(recording, *shared++), bytes_of(recording, arg), arg.size_bytes) != 0)
      return false;
    total_bytes += round_up(arg.size_bytes, 16);
  }
  return total_bytes <= max_inline_bytes;
}

void Chainer::fold(Recording& recording, const Pipeline& chained) {
  const Launch last = recording.launches.back();
  recording.launches.pop_back();
  const auto first_arg = recording.args.end() - std::ssize(last.args);
  const SmallVector<BoundArg, 16> args(first_arg, recording.args.end());
  recording.args.erase(first_arg, recording.args.end());
  if (launch_ != recording.launches.size() - 1) start(recording, chained);
  add_job(recording, args.data(), args.size());
  Work& work = recording.launches.back().work;
  work = {work.bytes + last.work.bytes, work.flops + last.work.flops};
}

void Chainer::start(Recording& recording, const Pipeline& chained) {
  Launch& chain = recording.launches.back();
  const std::span<BoundArg> args = std::span(recording.args).last(chain.args.size());
  const std::size_t size_bytes = table_bytes(args);
  launch_ = recording.launches.size() - 1;
  first_chunk_ = recording.inline_chunks.size();
  single_ = chain;
  jobs_ = 0;
  recording.inline_chunks.resize(first_chunk_ +
                                 ceil_div(size_bytes, sizeof(Recording::InlineChunk)));
  add_job(recording, args.data(), args.size());

  const std::size_t kept =
      std::remove_if(args.begin(), args.end(), std::not_fn(is_inline)) - args.begin();
  recording.args.resize(recording.args.size() - args.size() + kept);
  recording.args.push_back({reinterpret_cast<void*>(first_chunk_), size_bytes, Arg::Kind::Inline});
  recording.kernels.push_back(chained.kernel());
  chain.kernel = chained.kernel().get();
  chain.group.z = parts_for(single_);
  chain.grid.x = 1;
  chain.args = std::span(recording.args).last(kept + 1);
}

void Chainer::add_job(Recording& recording, const BoundArg* args, std::size_t count) {
  SmallVector<void*, 16> addresses;
  for (const BoundArg& arg : std::span(args, count)) {
    if (!is_inline(arg)) addresses.push_back(arg.address);
  }
  const std::size_t job_bytes = addresses.size() * sizeof(void*);
  auto* const table = reinterpret_cast<std::byte*>(&recording.inline_chunks[first_chunk_]);
  std::memcpy(table + head_bytes + jobs_ * job_bytes, static_cast<const void*>(addresses.data()),
              job_bytes);
  const std::uint32_t head[] = {++jobs_, single_.grid.x};
  std::memcpy(table, head, head_bytes);
}

}  // namespace ferrule::detail
