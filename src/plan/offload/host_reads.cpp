#include "plan/offload/host_reads.h"

#include <algorithm>

#include "base/sizes.h"
#include "kernels/kernel_set.h"
#include "runtime/device_state.h"
#include "storage/eviction.h"

namespace ferrule::detail {
namespace {

/// With more, the CPU's arithmetic takes longer than the link.
constexpr std::int64_t most_tokens = 16;
constexpr std::int64_t most_picks_of_an_expert = 2;
/// A smaller matrix is fetched before the two sides could have met.
constexpr std::size_t fewest_weight_bytes = mebibyte;
constexpr std::size_t most_posted_bytes = 16 * mebibyte;
/// Of the table, that a gather reads.
constexpr std::size_t largest_gathered_share = 8;
/// Of the host's limit.
constexpr std::size_t share_left_free = 8;

Storage& storage_of(const Tape& tape, EntryId entry) {
  return *tape.node(tape.base_of(entry)).storage;
}

/// Whether all of its batch is the same matrix.
bool is_one_matrix(const Node& node) {
  for (std::size_t axis = 0; axis + 2 < node.shape.size(); ++axis) {
    if (node.shape[axis] != 1 && node.layout.strides[axis] != 0) return false;
  }
  return true;
}

bool may_post(const Node& x) {
  std::int64_t extent = 1;
  for (std::size_t axis = 0; axis < x.shape.size(); ++axis) {
    if (x.layout.strides[axis] < 0) return false;
    extent += (x.shape[axis] - 1) * x.layout.strides[axis];
  }
  return extent * size_of(x.dtype) <= most_posted_bytes;
}

std::optional<HostRead> read_by_matmul(const Tape& tape, EntryId op) {
  const Node& product = tape.node(op);
  for (const int side : {1, 0}) {
    const Node& weights = tape.node(tape.inputs(op)[side]);
    const std::int64_t rows = *(product.shape.end() - 2 + side);
    const std::int64_t depth = tape.node(tape.inputs(op)[0]).shape.back();
    if (product.size <= rows * most_tokens && is_one_matrix(weights) &&
        rows * depth * size_of(weights.dtype) >= fewest_weight_bytes &&
        may_post(tape.node(tape.inputs(op)[1 - side])))
      return HostRead{op, HostRead::Of::Matrix, tape.inputs(op).subspan(side, 1)};
  }
  return std::nullopt;
}

std::optional<HostRead> read_by_quantized_matmul(const Tape& tape, EntryId op) {
  const Node& node = tape.node(op);
  const auto* product = node.composite<QuantizedMatmulParameters>();
  if (product == nullptr || product->across_groups || node.dtype == Dtype::Float64)
    return std::nullopt;
  const QuantizedMatmulShape shape = quantized_matmul_shape(node.inputs, *product);
  if (shape.m > most_tokens ||
      shape.pairs * shape.m > std::max(2 * most_tokens, most_picks_of_an_expert * shape.rights) ||
      node.inputs[1].nbytes() < fewest_weight_bytes ||
      node.inputs[0].nbytes() > most_posted_bytes ||
      !kernels_for(cpu).has_quantized_matmul(shape) ||
      !kernels_for(node.device).has_quantized_matmul(shape))
    return std::nullopt;
  return HostRead{op, shape.has_indices ? HostRead::Of::Experts : HostRead::Of::Matrix,
                  tape.inputs(op).subspan(1, shape.format.parts())};
}

std::optional<HostRead> read_by_gather(const Tape& tape, EntryId op) {
  const Node& table = tape.node(tape.inputs(op).front());
  if (tape.node(op).size_bytes() > table.size_bytes() / largest_gathered_share ||
      table.size_bytes() < fewest_weight_bytes)
    return std::nullopt;
  return HostRead{op, HostRead::Of::Rows, tape.inputs(op).first(1)};
}

}  // namespace

std::optional<HostRead> host_read_of(const Tape& tape, EntryId op) {
  const Kind kind = tape[op].kind;
  if ((kind != Kind::Matmul && kind != Kind::Composite && kind != Kind::Gather) ||
      tape.node(op).size == 0 || memory_of(Device::get(tape.node(op).device)) == cpu)
    return std::nullopt;
  const std::optional<HostRead> read = kind == Kind::Matmul   ? read_by_matmul(tape, op)
                                       : kind == Kind::Gather ? read_by_gather(tape, op)
                                                              : read_by_quantized_matmul(tape, op);
  const auto is_evaluated = [&](EntryId entry) {
    return tape[tape.base_of(entry)].kind == Kind::Input;
  };
  return read && std::ranges::all_of(read->weights, is_evaluated) ? read : std::nullopt;
}

bool bring_to_host(const Tape& tape, const HostRead& read) {
  if (is_on_host(tape, read)) return true;
  std::size_t absent_bytes = 0;
  for (const EntryId entry : read.weights) {
    Storage& storage = storage_of(tape, entry);
    if (storage.is_pinned()) return false;
    if (!storage.is_on(cpu)) absent_bytes += storage.size_bytes();
  }
  Allocator& host = Device::cpu().state().allocator;
  if (absent_bytes + host.limit() / share_left_free > host.room()) return false;
  foresee_shortage();
  for (const EntryId entry : read.weights) {
    storage_of(tape, entry)
        .on_host(Device::get(tape.node(read.op).device), label_of(tape.node(tape.base_of(entry))));
  }
  return is_on_host(tape, read);
}

bool is_on_host(const Tape& tape, const HostRead& read) {
  return std::ranges::all_of(read.weights, [&](EntryId entry) {
    Storage& storage = storage_of(tape, entry);
    return storage.is_on(cpu) && storage.locked_copy(Device::get(tape.node(read.op).device));
  });
}

}  // namespace ferrule::detail
