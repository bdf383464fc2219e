#include "distributed/transfers.h"

#include <algorithm>
#include <map>

#include "base/text.h"
#include "ferrule/ops.h"
#include "graph/nodes.h"
#include "ops/checks.h"
#include "runtime/compile/kernel.h"
#include "runtime/device_scope.h"

namespace ferrule::detail {
namespace {

/// How arrays of a dtype are put to the engines, so that both give the same results.
class Encoding {
 public:
  Encoding(Dtype dtype, ReduceOp op) : dtype_(dtype), op_(op) {}

  [[nodiscard]] Array encode(const Array& x) const {
    // NCCL has no 16-bit integers.
    if (is_integer(dtype_) && size_of(dtype_) == 2) return astype(x, Dtype::Int32);
    if (!is_ordered_as_integers()) return x;
    const bool is_wide = dtype_ == Dtype::Float64;
    const Array bits =
        is_wide ? view(x, Dtype::Int64) : view(astype(x, Dtype::Float32), Dtype::Int32);
    const Array highest = highest_of(bits);
    return where(isnan(x), op_ == ReduceOp::Max ? highest : ~highest, flip_negatives(bits));
  }

  [[nodiscard]] Array decode(const Array& x) const {
    if (!is_ordered_as_integers()) return astype(x, dtype_);
    const Dtype wide = dtype_ == Dtype::Float64 ? Dtype::Float64 : Dtype::Float32;
    return astype(view(flip_negatives(x), wide), dtype_);
  }

  /// Of `count` elements that `encode` gave as `encoded`.
  [[nodiscard]] Transfer transfer(std::string_view name, Pattern pattern, Dtype encoded,
                                  std::int64_t count) const {
    if (dtype_ == Dtype::Complex64) return {name, pattern, Dtype::Float32, 2 * count};
    if (dtype_ != Dtype::Bool) return {name, pattern, encoded, count, op_};
    return {name, pattern, Dtype::UInt8, count, op_ == ReduceOp::Min ? op_ : ReduceOp::Max};
  }

 private:
  /// The engines drop a NaN, or keep it by the order of the ranks. As integers, it is the extreme
  /// that wins, which decodes to a NaN again.
  [[nodiscard]] bool is_ordered_as_integers() const {
    return is_floating(dtype_) && op_ != ReduceOp::Sum;
  }

  static Array highest_of(const Array& bits) {
    return full({}, bits.dtype() == Dtype::Int64 ? INT64_MAX : INT32_MAX, bits.dtype());
  }

  /// Makes the bits of floats into integers of the same order, and back.
  static Array flip_negatives(const Array& bits) {
    return where(bits < 0, bits ^ highest_of(bits), bits);
  }

  Dtype dtype_;
  ReduceOp op_;
};

std::string describe(const Shape& shape, Dtype dtype) {
  return fmt::format("{} of shape {}", name_of(dtype), shape);
}

std::string describe(const Arrays& arrays) {
  std::string text;
  for (const Array& a : arrays) text += (text.empty() ? "" : ", ") + describe(a.shape(), a.dtype());
  return text;
}

/// Throws unless the others say the same of the transfer. Of a message, only its receiver learns.
void check_agreement(Communicator& communicator, const Transfer& transfer, const std::string& own) {
  const bool is_message = transfer.pattern == Pattern::Send || transfer.pattern == Pattern::Receive;
  const std::string said = is_message ? own : fmt::format("{} of {}", transfer.name, own);
  // A long text is cut, so it ends with a digest of the whole.
  constexpr std::size_t digest_bytes = 16;
  constexpr std::size_t text_bytes = most_host_bytes - digest_bytes;
  std::uint64_t digest = 0;
  for (const char c : said) digest = (digest + static_cast<unsigned char>(c)) * 0x100000001b3;
  const std::string note = fmt::format("{0:{1}.{1}}{2:016x}", said, text_bytes, digest);
  const std::string notes =
      communicator.run_on_host({.name = transfer.name,
                                .pattern = is_message ? transfer.pattern : Pattern::AllGather,
                                .peer = transfer.peer},
                               note);
  if (transfer.pattern == Pattern::Send) return;
  for (std::size_t start = 0; start < notes.size(); start += note.size()) {
    const std::string_view other = std::string_view(notes).substr(start, note.size());
    if (other == note) continue;
    refuse(transfer.name, "the ranks disagree: rank {} has {}, but rank {} has {}.",
           communicator.rank, said,
           is_message ? static_cast<std::size_t>(transfer.peer) : start / note.size(),
           trim(other.substr(0, text_bytes)));
  }
}

/// One transfer, as a node does it.
struct Step {
  Route route;
  Transfer transfer;
  std::string description;  ///< Of the user's arrays. Empty unless the ranks compare it.

  /// With `held`, it is only started.
  void dispatch(CommandBuffer& commands, const Arg& source, const Arg& destination,
                const Buffer& held = {}) const {
    const auto kernel = [step = *this, held](const Launch& launch, void* /*queue*/) {
      Communicator& communicator = *step.route.communicator;
      Transfer bound = step.transfer;
      bound.source = launch.pointer<void>(0);
      bound.destination = launch.pointer<void>(1);
      if (!step.description.empty()) check_agreement(communicator, bound, step.description);
      held ? communicator.start(bound, held) : communicator.run(bound);
    };
    const Pipeline pipeline = function_pipeline(std::string(transfer.name),
                                                {.device = route.communicator->device}, kernel);
    const auto bytes = static_cast<std::uint64_t>(transfer.count) * size_of(transfer.dtype);
    commands.dispatch(pipeline, {}, {}, {source, destination}, {.bytes = 2 * bytes});
  }

  /// A disagreement must fail no other work, since the members may cut their stages differently.
  [[nodiscard]] Array node(const Arrays& inputs, const ArraySpec& output, RecordOp record) const {
    const std::string name(transfer.name);
    const DeviceId device = route.communicator->device;
    if (route.checks)
      return make_fallible_op(name, inputs, {&output, 1}, std::move(record), device)[0];
    return custom_op(name, inputs, {&output, 1}, std::move(record), device)[0];
  }

  /// From the first input to the output.
  [[nodiscard]] Array node(const Arrays& inputs, const ArraySpec& output) const {
    return node(inputs, output,
                [*this](const Device& /*device*/, CommandBuffer& commands, std::span<const Arg> in,
                        std::span<const Arg> out) {
                  dispatch(commands, in.empty() ? out[0] : in[0], out[0]);
                });
  }
};

Step step_for(const Route& route, const Transfer& transfer, const Shape& shape, Dtype dtype) {
  return {route, transfer, route.compares() ? describe(shape, dtype) : std::string()};
}

Transfer of_bytes(std::string_view name, Pattern pattern, const Shape& shape, Dtype dtype,
                  int peer = 0) {
  const auto item_bytes = static_cast<std::int64_t>(size_of(dtype));
  return {.name = name,
          .pattern = pattern,
          .count = checked_product(name, element_count(shape), item_bytes),
          .peer = peer};
}

Arrays joined(Arrays first, const Arrays& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

/// Indices of arrays of one dtype. Buckets are in the order in which they fill.
using Bucket = std::vector<std::size_t>;

std::vector<Bucket> fill_buckets(const Arrays& arrays, std::size_t bucket_bytes) {
  std::vector<Bucket> buckets;
  std::map<Dtype, std::pair<Bucket, std::size_t>> open;
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    if (arrays[i].size() == 0) continue;
    auto& [bucket, bytes] = open[arrays[i].dtype()];
    bucket.push_back(i);
    bytes += arrays[i].nbytes();
    if (bytes >= bucket_bytes) buckets.push_back(open.extract(arrays[i].dtype()).mapped().first);
  }
  for (const auto& [dtype, rest] : open) buckets.push_back(rest.first);
  return buckets;
}

enum class Completion : std::uint8_t { Later, Now };

/// The sum of the arrays of a bucket, end to end and encoded. It runs after the sums `earlier`.
Array make_bucket_sum(const Arrays& arrays, const Arrays& earlier, Completion completion,
                      const Route& route, std::string description) {
  const Encoding encoding(arrays[0].dtype(), ReduceOp::Sum);
  Arrays parts;
  std::int64_t count = 0;
  for (const Array& a : arrays) {
    parts.push_back(flatten(encoding.encode(a)));
    count += a.size();
  }
  const Dtype dtype = parts[0].dtype();
  if (route.device != route.communicator->device) parts = {concatenate(parts)};  // One download.
  std::vector<std::size_t> sizes;
  for (const Array& part : parts) sizes.push_back(part.nbytes());

  const Step step{route, encoding.transfer("all_sum", Pattern::AllReduce, dtype, count),
                  std::move(description)};
  const std::size_t first_part = earlier.size();
  return step.node(joined(earlier, parts), {{count}, dtype},
                   [=](const Device& /*device*/, CommandBuffer& commands, std::span<const Arg> in,
                       std::span<const Arg> out) {
                     const Buffer& bucket = *out[0].buffer;
                     std::size_t offset = out[0].offset;
                     for (std::size_t i = 0; i < sizes.size(); offset += sizes[i++]) {
                       const Arg& part = in[first_part + i];
                       commands.copy(*part.buffer, part.offset, bucket, offset, sizes[i]);
                     }
                     step.dispatch(commands, out[0], out[0],
                                   completion == Completion::Later ? bucket : Buffer());
                   });
}

}  // namespace

Array make_reduction(std::string_view name, Pattern pattern, ReduceOp op, const Array& x,
                     const Route& route) {
  const DeviceScope scope(route.device);
  const Encoding encoding(x.dtype(), op);
  const Array encoded = contiguous(encoding.encode(x));
  Shape shape = x.shape();
  if (pattern == Pattern::ReduceScatter) shape[0] /= route.communicator->size;
  const Transfer transfer = encoding.transfer(name, pattern, encoded.dtype(), element_count(shape));
  const Step step = step_for(route, transfer, x.shape(), x.dtype());
  return encoding.decode(step.node({encoded}, {shape, encoded.dtype()}));
}

Array make_all_gather(std::string_view name, const Array& x, const Route& route) {
  Shape shape = x.shape();
  shape[0] = checked_product(name, shape[0], route.communicator->size);
  const Transfer transfer = of_bytes(name, Pattern::AllGather, x.shape(), x.dtype());
  return step_for(route, transfer, x.shape(), x.dtype())
      .node({make_contiguous(x, route.device)}, {shape, x.dtype()});
}

Array make_send(const Array& x, int peer, const Arrays& after, const Route& route) {
  const Transfer transfer = of_bytes("send", Pattern::Send, x.shape(), x.dtype(), peer);
  const Step step = step_for(route, transfer, x.shape(), x.dtype());
  return step.node(joined({make_contiguous(x, route.device)}, after), {x.shape(), x.dtype()},
                   [step](const Device& /*device*/, CommandBuffer& commands,
                          std::span<const Arg> in, std::span<const Arg> out) {
                     step.dispatch(commands, in[0], out[0]);
                     commands.copy(*in[0].buffer, in[0].offset, *out[0].buffer, out[0].offset,
                                   step.transfer.count);
                   });
}

Array make_receive(const ArraySpec& spec, int peer, const Arrays& after, const Route& route) {
  const Transfer transfer = of_bytes("recv", Pattern::Receive, spec.shape, spec.dtype, peer);
  return step_for(route, transfer, spec.shape, spec.dtype).node(after, spec);
}

// Note [Buckets in flight]
// Every bucket but the last is only started: its node's output is still being summed, in place,
// while later kernels run. The last one waits for them all. So that nothing reads or reuses a
// bucket too soon, all are inputs of the last, and each result is read by a kernel of the same
// queue that depends on the last. The engine is a second owner of a bucket's buffer for as long as
// it writes there, and such a buffer must not be moved.
Arrays make_bucketed_sums(const Arrays& arrays, std::size_t bucket_bytes, const Route& route) {
  const DeviceScope scope(route.device);
  const std::vector<Bucket> buckets = fill_buckets(arrays, bucket_bytes);
  Arrays sums;
  for (const Bucket& bucket : buckets) {
    Arrays members;
    for (const std::size_t index : bucket) members.push_back(arrays[index]);
    const bool is_last = &bucket == &buckets.back();
    const Arrays earlier(sums.rbegin(), is_last || sums.empty() ? sums.rend() : sums.rbegin() + 1);
    // Comparing makes the ranks meet. So the last bucket, which all results wait for, speaks for
    // all.
    std::string description = route.checks                  ? describe(members)
                              : is_last && route.compares() ? describe(arrays)
                                                            : "";
    sums.push_back(make_bucket_sum(members, earlier, is_last ? Completion::Now : Completion::Later,
                                   route, std::move(description)));
  }

  Arrays results = arrays;
  for (std::size_t i = 0; i < buckets.size(); ++i) {
    const DeviceScope on_queue(route.communicator->device);
    Array sum = sums[i];
    const bool is_in_flight = i + 1 != buckets.size();
    // A GPU that is served by MPI gets a bucket in one upload.
    const bool waits_whole = is_in_flight && route.device != route.communicator->device;
    if (waits_whole) sum = depends({sum}, {sums.back()})[0];
    Arrays parts;
    std::int64_t start = 0;
    for (const std::size_t index : buckets[i]) {
      const Array& a = arrays[index];
      parts.push_back(reshape(make_slice(sum, {{start}, {1}, {a.size()}}), a.shape()));
      start += a.size();
    }
    if (is_in_flight && !waits_whole) parts = depends(parts, {sums.back()});
    for (std::size_t j = 0; j < parts.size(); ++j) {
      Array& result = results[buckets[i][j]];
      result = astype(parts[j], result.dtype(), route.device);
    }
  }
  return results;
}

}  // namespace ferrule::detail
