#include "plan/rewrite/pattern.h"

#include <algorithm>

namespace ferrule::detail {
namespace {

EntryId bound_to(char name, const Bindings& bindings) {
  const auto* found = std::ranges::find(bindings, name, &Bindings::value_type::first);
  return found != bindings.end() ? found->second : no_entry;
}

}  // namespace

bool is_wanted_outside(const Tape& tape, EntryId id) {
  return tape[id].kind == Kind::Input || tape[id].is_held || tape[id].is_anchor ||
         tape.node(id).keeps_inputs;
}

bool has_one_reader(const Tape& tape, EntryId id) {
  return tape[id].edges == 1 && !is_wanted_outside(tape, id);
}

Pattern Pattern::named(char its_name) && {
  name = its_name;
  return std::move(*this);
}

bool Pattern::matches(const Tape& tape, EntryId id, Bindings& bindings) const {
  if ((kind && tape[id].kind != *kind) || (map_op && !tape.node(id).is_map(*map_op))) return false;
  if (is_read_once && (tape[id].kind == Kind::Input || tape[id].is_held || tape[id].edges != 1))
    return false;
  if (name != 0) {
    if (const EntryId earlier = bound_to(name, bindings); earlier == no_entry) {
      bindings.push_back({name, id});
    } else if (earlier != id) {
      return false;
    }
  }
  if (looks_through_views) return inputs.front().matches(tape, tape.base_of(id), bindings);
  if (inputs.size() > tape[id].input_count) return false;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].matches(tape, tape.inputs(id)[i], bindings)) return false;
  }
  return true;
}

EntryId Match::entry(char name) const { return bound_to(name, bindings); }

}  // namespace ferrule::detail
