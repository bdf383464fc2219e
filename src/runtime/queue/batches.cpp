#include "runtime/queue/batches.h"

#include <algorithm>
#include <cstring>

#include "base/sizes.h"

namespace ferrule::detail {
namespace {

constexpr std::size_t head_bytes = most_jobs * sizeof(std::uint32_t);
/// Batches come in two sizes, as each size is compiled and a launch copies all of it.
constexpr int few_jobs = 4;
constexpr std::uint32_t most_groups_in_a_job = INT32_MAX / most_jobs;

std::size_t passed_bytes(const BoundArg& arg) {
  return arg.kind == Arg::Kind::Inline ? arg.size_bytes : sizeof(void*);
}

/// Of the last launch.
std::size_t job_bytes(const Recording& recording) {
  std::size_t total = 0;
  for (const BoundArg& arg : std::span(recording.args).last(recording.launches.back().args.size()))
    total += round_up(passed_bytes(arg), 8);
  return total;
}

bool is_job(const Launch& launch) {
  return launch.grid.x <= most_groups_in_a_job && launch.grid.y == 1 && launch.grid.z == 1;
}

}  // namespace

int Batcher::capacity_for(const Recording& recording, int wanted) const {
  const std::size_t count = recording.launches.size();
  if (count < 2) return 0;
  const Launch& last = recording.launches[count - 1];
  const Launch& before = recording.launches[count - 2];
  if (!is_job(last) || last.group.x != before.group.x || last.group.y != before.group.y ||
      last.group.z != before.group.z)
    return 0;
  if (launch_ == count - 2) return last.kernel == single_ && jobs_ < capacity_ ? capacity_ : 0;
  if (last.kernel != before.kernel || !is_job(before)) return 0;
  const auto room = static_cast<int>((max_inline_bytes - head_bytes) / job_bytes(recording));
  return room < 2 ? 0 : std::min(room, wanted <= few_jobs ? few_jobs : most_jobs);
}

void Batcher::fold(Recording& recording, const Pipeline& batched, int capacity) {
  const Launch last = recording.launches.back();
  const std::size_t index = recording.launches.size() - 2;
  const std::size_t first_arg = recording.args.size() - last.args.size();
  Launch& batch = recording.launches[index];
  if (launch_ == index) {
    add_job(recording, last, &recording.args[first_arg]);
    recording.args.resize(first_arg);
  } else {
    const std::size_t size_bytes = head_bytes + capacity * job_bytes(recording);
    recording.kernels.push_back(batched.kernel());
    first_chunk_ = recording.inline_chunks.size();
    recording.inline_chunks.resize(first_chunk_ +
                                   ceil_div(size_bytes, sizeof(Recording::InlineChunk)));
    launch_ = index;
    single_ = last.kernel;
    capacity_ = capacity;
    jobs_ = 0;
    groups_ = 0;
    used_bytes_ = head_bytes;
    const std::size_t batch_arg = first_arg - last.args.size();
    add_job(recording, batch, &recording.args[batch_arg]);
    add_job(recording, last, &recording.args[first_arg]);
    recording.args.resize(batch_arg + 1);
    recording.args.back() = {reinterpret_cast<void*>(first_chunk_), size_bytes, Arg::Kind::Inline};
    batch.kernel = batched.kernel().get();
    batch.args = {&recording.args.back(), 1};
  }
  batch.grid.x = groups_;
  batch.work = {batch.work.bytes + last.work.bytes, batch.work.flops + last.work.flops};
  recording.launches.pop_back();
}

void Batcher::add_job(Recording& recording, const Launch& job, const BoundArg* args) {
  auto* const table = reinterpret_cast<std::byte*>(&recording.inline_chunks[first_chunk_]);
  groups_ += job.grid.x;
  std::memcpy(table + jobs_++ * sizeof(groups_), &groups_, sizeof(groups_));
  for (const BoundArg& arg : std::span(args, job.args.size())) {
    const void* value = static_cast<const void*>(&arg.address);
    if (arg.kind == Arg::Kind::Inline) {
      value = &recording.inline_chunks[reinterpret_cast<std::size_t>(arg.address)];
    } else {
      recording.embedded.push_back(
          {first_chunk_ * sizeof(Recording::InlineChunk) + used_bytes_, arg});
    }
    std::memcpy(table + used_bytes_, value, passed_bytes(arg));
    used_bytes_ += round_up(passed_bytes(arg), 8);
  }
}

}  // namespace ferrule::detail
