#include "plan/rewrite/cse.h"

#include <algorithm>
#include <map>
#include <numeric>

namespace ferrule::detail {
namespace {

/// Whether a Slice takes one index of a short axis and all of the others, as for a coordinate. The
/// first of several axes may be a batch that is cut into chunks.
bool takes_component(const Node& slice, const Node& whole) {
  constexpr std::int64_t most_components = 8;
  const std::size_t first = whole.shape.size() > 2 ? 1 : 0;
  for (std::size_t axis = first; axis < whole.shape.size(); ++axis) {
    if (slice.shape[axis] == 1 && whole.shape[axis] > 1)
      return whole.shape[axis] <= most_components && slice.size * whole.shape[axis] == whole.size;
  }
  return false;
}

/// Other slices and ranges stay apart, as chunking and checkpoints repeat work on them on purpose.
bool can_merge(const Tape& tape, EntryId id) {
  const Kind kind = tape[id].kind;
  if (kind == Kind::Slice)
    return takes_component(tape.node(id), tape.node(tape.inputs(id).front()));
  return kind == Kind::Map || kind == Kind::Reduce || kind == Kind::Transpose ||
         kind == Kind::Matmul || kind == Kind::Constant || kind == Kind::Reshape ||
         kind == Kind::Broadcast;
}

/// Whether the result depends on more than the key and the inputs say.
bool needs_guard(const Tape& tape, EntryId id) {
  const Kind kind = tape[id].kind;
  if (kind != Kind::Map)
    return kind == Kind::Constant || (is_view(kind) && kind != Kind::Transpose);
  // A Map may be larger than all its inputs, as that of `full` is.
  AxisMask own_axes = ~AxisMask{0};
  for (const EntryId input : tape.inputs(id))
    own_axes &= broadcast_axes(tape.node(input), tape.node(id));
  return own_axes != 0;
}

/// For each entry, the first that has its value at the present sizes and scalars.
std::vector<EntryId> number_values(const Tape& tape, Speculation speculation) {
  std::vector<EntryId> first(tape.size());
  std::vector<EntryId> unreshaped(tape.size());
  std::map<std::vector<std::int64_t>, EntryId> seen;
  for (EntryId id = 0; id < tape.size(); ++id) {
    first[id] = unreshaped[id] = id;
    const Kind kind = tape[id].kind;
    if (!can_merge(tape, id) || (speculation == Speculation::Off && needs_guard(tape, id)))
      continue;
    const Node& node = tape.node(id);
    std::vector<std::int64_t> identity{tape.op_word(id)};
    identity.insert(identity.end(), node.shape.begin(), node.shape.end());
    if (kind == Kind::Reshape) {
      const EntryId source = unreshaped[id] = unreshaped[first[tape.inputs(id).front()]];
      if (tape.node(source).shape == node.shape) {
        first[id] = source;
        continue;
      }
      identity.push_back(source);
    } else {
      for (const EntryId input : tape.inputs(id)) identity.push_back(first[input]);
    }
    if (kind == Kind::Constant) identity.push_back(node.as<ConstantAttributes>().bits);
    if (kind == Kind::Reduce) identity.push_back(node.as<ReduceAttributes>().axes);
    if (kind == Kind::Slice) {
      for (const auto [start, step] : node.as<SliceAttributes>().axes)
        identity.insert(identity.end(), {start, step});
    }
    if (kind == Kind::Transpose)
      std::ranges::copy(node.as<TransposeAttributes>().order, std::back_inserter(identity));
    first[id] = seen.emplace(std::move(identity), id).first->second;
  }
  return first;
}

}  // namespace

std::vector<EntryId> find_originals(const Tape& tape, Speculation speculation,
                                    std::vector<Guard>& guards) {
  std::vector<EntryId> originals(tape.size());
  std::iota(originals.begin(), originals.end(), 0);
  if (tape.fusion() == Fusion::Off) return originals;
  const std::vector<EntryId> first = number_values(tape, speculation);

  // A guard costs time at each eval, so scalars and views merge only to merge what uses them.
  std::vector<bool> is_compared(tape.size());
  std::vector<bool> is_repeated(tape.size());
  for (EntryId id = tape.size(); id-- > 0;) {
    const Kind kind = tape[id].kind;
    const bool is_work = kind == Kind::Transpose || (!is_view(kind) && kind != Kind::Constant);
    const bool merges = first[id] != id && (is_work || is_compared[id]);
    if (merges) {
      originals[id] = first[id];
      is_repeated[first[id]] = true;
      if (needs_guard(tape, id)) guards.push_back({Guard::Test::SameValue, id, first[id]});
    }
    if (!merges && !is_repeated[id] && !(kind == Kind::Reshape && is_compared[id])) continue;
    for (const EntryId input : tape.inputs(id)) is_compared[input] = true;
  }
  return originals;
}

}  // namespace ferrule::detail
