#include "plan/printing.h"

#include <fmt/format.h>

#include <array>

#include "base/environment.h"

namespace ferrule::detail {
namespace {

std::string names_of(std::span<const EntryId> entries) {
  return entries.empty() ? "" : fmt::format("%{}", fmt::join(entries, ", %"));
}

}  // namespace

void print_tape(std::string_view pass, const Tape& tape, std::span<const EntryId> originals) {
  if (!debug_prints_graphs()) return;
  std::string text = fmt::format("after {}:", pass);
  for (EntryId id = 0; id < tape.size(); ++id) {
    const Node& node = tape.node(id);
    const Kind kind = tape[id].kind;
    const bool repeats = !originals.empty() && originals[id] != id;
    const std::string_view name = kind == Kind::Input      ? "input"
                                  : kind == Kind::Replaced ? "replaced"
                                                           : op_name(node);
    text += fmt::format("\n  %{} = {}: {} {}{}", id,
                        repeats ? names_of(originals.subspan(id, 1))
                                : fmt::format("{}({})", name, names_of(tape.inputs(id))),
                        name_of(node.dtype), to_string(node.shape),
                        tape[id].is_target ? ", target"
                        : tape[id].is_held ? ", held"
                                           : "");
  }
  debug_log(text);
}

void print_steps(std::string_view pass, const Tape& tape, std::span<const Step> steps) {
  if (!debug_prints_graphs()) return;
  constexpr std::array links{"", ", fused horizontally", ", as a side output"};
  std::string text = fmt::format("after {}:", pass);
  for (const Step& step : steps) {
    text += fmt::format("\n  {} = {}{}({}) on {}{}", names_of(step.writes),
                        step.fused || step.anchor ? "fused " : "", op_name(tape.node(step.root)),
                        names_of(step.reads), to_string(step.device),
                        links[static_cast<std::size_t>(step.link)]);
  }
  debug_log(text);
}

}  // namespace ferrule::detail
