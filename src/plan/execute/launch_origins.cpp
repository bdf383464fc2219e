#include "plan/execute/launch_origins.h"

#include <algorithm>

#include "runtime/profile/capture.h"

namespace ferrule::detail {
namespace {

constexpr std::size_t most_arrays_named = 3;
/// How far along the tape the last node of an op may be.
constexpr EntryId longest_op = 256;

/// The nodes that an eval makes for an op have no line, but for the last.
std::string line_of(const Tape& tape, EntryId id) {
  const EntryId end = std::min(id + longest_op, tape.size());
  for (EntryId next = id; next < end; ++next) {
    const Node* const node = tape[next].array.node();
    if (next != id && std::ranges::count(tape.inputs(next), id) == 0) continue;
    if (node != nullptr && node->where && !node->where->empty()) return *node->where;
    id = next;
  }
  return {};
}

std::string arrays_text(const Tape& tape, std::span<const EntryId> entries) {
  std::string text;
  for (const EntryId entry : entries.first(std::min(entries.size(), most_arrays_named))) {
    const Node& node = tape.node(entry);
    text.append(text.empty() ? "" : ", ").append(name_of(node.dtype)).append(" ");
    text += to_string(node.shape);
  }
  return entries.size() > most_arrays_named ? text + ", ..." : text;
}

}  // namespace

void note_origin(const Binding& binding, const Step& step) {
  if (!is_reporting() || binding.encoder.is_dry_run() || binding.encoder.is_relocatable()) return;
  const Tape& tape = binding.tape;
  const Kind kind = tape[step.root].kind;
  const bool has_operands = kind == Kind::Matmul || kind == Kind::Composite;
  const std::string reads = arrays_text(
      tape, has_operands ? tape.inputs(step.root) : std::span<const EntryId>(step.reads));
  const std::string shapes = reads + (reads.empty() ? "" : " to ") + arrays_text(tape, step.writes);
  Recording& recording = binding.encoder.recording();
  recording.origins.resize(recording.launches.size(),
                           capture_origin({line_of(tape, step.root), shapes}));
}

}  // namespace ferrule::detail
