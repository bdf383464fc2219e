// A batch with room for more than `most_jobs` is *uniform*: its jobs differ only in their buffers,
// as the parts of a stack do. Its argument has the threadgroups of a job, in 8 bytes, then the
// inline arguments once, and then each job's addresses.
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

/// Shorter runs are not worth a third size.
constexpr int shortest_uniform_run = 4 * most_jobs + 1;
constexpr int most_uniform_jobs = 256;
constexpr std::size_t uniform_head_bytes = 8;

using Args = std::span<const BoundArg>;

bool is_inline(const BoundArg& arg) { return arg.kind == Arg::Kind::Inline; }

const void* bytes_of(const Recording& recording, const BoundArg& inline_arg) {
  return &recording.inline_chunks[reinterpret_cast<std::size_t>(inline_arg.address)];
}

/// What a job's arguments take in a batch.
struct JobBytes {
  explicit JobBytes(Args args) {
    for (const BoundArg& arg : args) {
      (is_inline(arg) ? values : addresses) +=
          is_inline(arg) ? round_up(arg.size_bytes, 8) : sizeof(void*);
    }
  }

  [[nodiscard]] std::size_t in_batch(int capacity) const {
    return capacity > most_jobs ? uniform_head_bytes + values + capacity * addresses
                                : head_bytes + capacity * (values + addresses);
  }

  std::size_t values = 0;
  std::size_t addresses = 0;
};

bool is_job(const Launch& launch) {
  return launch.grid.x <= most_groups_in_a_job && launch.grid.y == 1 && launch.grid.z == 1;
}

/// Whether the last two launches, which are of one kernel, could start a uniform batch.
bool are_uniform(const Recording& recording, Args last) {
  const std::uint32_t groups = recording.launches.back().grid.x;
  return groups == recording.launches.end()[-2].grid.x && groups <= INT32_MAX / most_uniform_jobs &&
         std::ranges::equal(last, Args(last.data() - last.size(), last.size()),
                            [&](const BoundArg& a, const BoundArg& b) {
                              return !is_inline(a) ||
                                     std::memcmp(bytes_of(recording, a), bytes_of(recording, b),
                                                 a.size_bytes) == 0;
                            });
}

/// Whether the last launch is like the jobs of the uniform batch whose argument is at `table`.
bool fits_uniform(const Recording& recording, Args last, const std::byte* table) {
  if (std::memcmp(table, &recording.launches.back().grid.x, sizeof(std::uint32_t)) != 0)
    return false;
  table += uniform_head_bytes;
  for (const BoundArg& arg : last) {
    if (!is_inline(arg)) continue;
    if (std::memcmp(table, bytes_of(recording, arg), arg.size_bytes) != 0) return false;
    table += round_up(arg.size_bytes, 8);
  }
  return true;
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
  const Args args = Args(recording.args).last(last.args.size());
  if (launch_ == count - 2) {
    const bool fits = last.kernel == single_ && jobs_ < capacity_ &&
                      (capacity_ <= most_jobs ||
                       fits_uniform(recording, args, recording.inline_chunks[first_chunk_].bytes));
    return fits ? capacity_ : 0;
  }
  if (last.kernel != before.kernel || !is_job(before)) return 0;
  const JobBytes bytes(args);
  const auto room =
      static_cast<int>((max_inline_bytes - head_bytes) / (bytes.values + bytes.addresses));
  if (room < 2) return 0;
  if (wanted >= shortest_uniform_run && are_uniform(recording, args)) {
    const std::size_t spare = max_inline_bytes - uniform_head_bytes - bytes.values;
    const auto uniform_room = static_cast<int>(spare / bytes.addresses);
    if (uniform_room > most_jobs) return std::min(uniform_room, most_uniform_jobs);
  }
  return std::min(room, wanted <= few_jobs ? few_jobs : most_jobs);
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
    const std::size_t size_bytes =
        JobBytes(Args(recording.args).last(last.args.size())).in_batch(capacity);
    recording.kernels.push_back(batched.kernel());
    first_chunk_ = recording.inline_chunks.size();
    recording.inline_chunks.resize(first_chunk_ +
                                   ceil_div(size_bytes, sizeof(Recording::InlineChunk)));
    launch_ = index;
    single_ = last.kernel;
    capacity_ = capacity;
    jobs_ = 0;
    groups_ = 0;
    used_bytes_ = capacity > most_jobs ? uniform_head_bytes : head_bytes;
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
  const auto append = [&](const BoundArg& arg) {
    if (is_inline(arg)) {
      std::memcpy(table + used_bytes_, bytes_of(recording, arg), arg.size_bytes);
      used_bytes_ += round_up(arg.size_bytes, 8);
      return;
    }
    recording.embedded.push_back(
        {first_chunk_ * sizeof(Recording::InlineChunk) + used_bytes_, arg});
    std::memcpy(table + used_bytes_, static_cast<const void*>(&arg.address), sizeof(void*));
    used_bytes_ += sizeof(void*);
  };
  const bool is_uniform = capacity_ > most_jobs;
  groups_ += job.grid.x;
  if (!is_uniform || jobs_ == 0)
    std::memcpy(table + jobs_ * sizeof(groups_), &groups_, sizeof(groups_));
  for (const BoundArg& arg : Args(args, job.args.size())) {
    if (!is_uniform || (jobs_ == 0 && is_inline(arg))) append(arg);
  }
  for (const BoundArg& arg : Args(args, job.args.size())) {
    if (is_uniform && !is_inline(arg)) append(arg);
  }
  ++jobs_;
}

}  // namespace ferrule::detail
