#include "transforms/hoisting.h"

#include <algorithm>

#include "base/sizes.h"
#include "ferrule/memory.h"
#include "ferrule/transforms.h"
#include "ops/remaking.h"

namespace ferrule::detail {
namespace {

/// As sequences, the parts of one no longer tie their axes to each other's: see Note [Independent
/// rows]. But each takes an argument of a kernel.
constexpr std::size_t most_parts = 6;

/// A scan may be there to save memory, so what is done for all turns at once must be small beside
/// its sequences and beside the limit.
bool has_room_for(const TracedGraph& graph, const Arrays& sequences, std::int64_t length) {
  double size_bytes = 0;
  for (const TracedGraph::Instruction& instruction : graph.code) {
    const Op& op = instruction.op;
    if (op.kind != Kind::Capture && !is_view(op.kind))
      size_bytes += static_cast<double>(length) * element_count(op.shape) * size_of(op.dtype);
  }
  if (size_bytes <= mebibyte) return true;
  double sequence_bytes = 0;
  for (const Array& sequence : sequences) sequence_bytes += static_cast<double>(sequence.nbytes());
  return size_bytes <= std::max<double>(16 * mebibyte, 8 * sequence_bytes) &&
         size_bytes <= static_cast<double>(memory::stats().memory_limit) / 32;
}

}  // namespace

void hoist(LoopBuilder& loop, const Arrays& outputs, std::int64_t length) {
  if (loop.sequences().empty() || length == 1) return;
  Arrays slices;
  Arrays sequences;
  for (const auto& [inner, outer] : loop.sequences()) {
    slices.push_back(inner);
    sequences.push_back(outer);
  }
  Arrays inputs = slices;
  for (const LoopBuilder::Link& link : loop.state()) inputs.push_back(link.inner);
  const Traced body = record(loop.trace(), inputs, outputs, Coverage::Dependents);
  std::vector<bool> stays(body.values.size());
  std::vector<bool> is_in_sequence(body.values.size());
  std::fill_n(is_in_sequence.begin(), slices.size(), true);
  std::fill(stays.begin() + std::ssize(slices), stays.begin() + std::ssize(inputs), true);
  Arrays products;
  Arrays parts;
  for (const auto& [op, operands, result, result_count] : body.graph.code) {
    const bool is_inside = op.kind == Kind::Custom ||
                           std::ranges::any_of(operands, [&](ValueId id) { return stays[id]; });
    std::fill_n(stays.begin() + result, result_count, is_inside);
    if (!is_inside && op.kind == Kind::Matmul) products.push_back(body.values[result]);
    const bool keeps_strides = op.kind == Kind::Slice || op.kind == Kind::Transpose;
    if (keeps_strides && is_in_sequence[operands[0]]) is_in_sequence[result] = true;
    if (op.kind == Kind::Slice && is_in_sequence[result]) parts.push_back(body.values[result]);
  }
  if (parts.size() > most_parts) parts.clear();
  for (const Arrays* values : {&products, &parts}) {
    if (values->empty()) continue;
    const TracedGraph before = record(loop.trace(), slices, *values, Coverage::Dependents).graph;
    if (!has_room_for(before, sequences, length)) continue;
    const Arrays whole =
        vmap([&](const Arrays& given) { return run(before, given, before.captured); })(sequences);
    for (std::size_t i = 0; i < whole.size(); ++i) loop.replace_by_sequence((*values)[i], whole[i]);
  }
}

}  // namespace ferrule::detail
