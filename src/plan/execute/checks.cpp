#include "plan/execute/checks.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "ferrule/check.h"
#include "graph/nodes.h"
#include "plan/execute/host_access.h"

namespace ferrule::detail {
namespace {

bool is_nan(const Scalar& value) {
  const auto number = value.as<std::complex<float>>();
  return std::isnan(number.real()) || std::isnan(number.imag());
}

/// The first element of `node`, whose values are in `storage`, that passes `test`.
template <typename Test>
std::optional<Scalar> find_element(const Node& node, Storage& storage, Test test) {
  std::vector<std::byte> elements(node.size_bytes());
  copy_elements(node, storage, elements.data());
  for (std::size_t offset = 0; offset < elements.size(); offset += size_of(node.dtype)) {
    const Scalar value = Scalar::load(&elements[offset], node.dtype);
    if (test(value)) return value;
  }
  return std::nullopt;
}

[[noreturn]] void report(const Node& node, std::string_view finding) {
  throw CheckError(fmt::format("{}{}: {}.", op_name(node),
                               node.where && !node.where->empty() ? " at " + *node.where : "",
                               finding));
}

void check_indices(const Tape& tape, const Plan& plan, EntryId id) {
  const Node& node = tape.node(id);
  if (node.places().out_of_bounds == OutOfBounds::Ignore) return;
  const Node& table = tape.node(tape.inputs(id).front());
  const int* axis = node.places().indexed_axes.begin();
  for (const EntryId index : tape.inputs(id).subspan(node.kind == Kind::Gather ? 1 : 2)) {
    const std::int64_t size = table.shape[*axis];
    const auto is_outside = [&](const Scalar& value) {
      return value.as<std::int64_t>() < -size || value.as<std::int64_t>() >= size;
    };
    Storage& storage = *tape.node(plan.value_of[index]).storage;
    if (const std::optional<Scalar> found = find_element(tape.node(index), storage, is_outside)) {
      report(node, fmt::format("index {} is out of range for axis {} of an array of shape {}",
                               found->as<std::int64_t>(), *axis, to_string(table.shape)));
    }
    ++axis;
  }
}

}  // namespace

bool check_inputs(const Tape& tape, const Plan& plan, const Step& step) {
  const Kind kind = tape[step.root].kind;
  if (kind == Kind::Gather || kind == Kind::Scatter) check_indices(tape, plan, step.root);
  if (kind == Kind::Constant) return true;  // A NaN that the user wrote was not made here.
  const std::span<const EntryId> inputs = tape.inputs(step.root);
  return std::any_of(inputs.begin(), inputs.end(), [&](EntryId input) {
    const Tape::Entry& value = tape[plan.value_of[input]];
    if (!is_inexact(value.array.dtype()) || value.kind == Kind::Iota) return false;
    if (value.kind == Kind::Constant) return is_nan(*constant_value(value.array));
    return find_element(tape.node(input), *value.array.node()->storage, is_nan).has_value();
  });
}

void check_outputs(const Tape& tape, const Step& step) {
  for (const EntryId output : step.writes) {
    const Node& node = tape.node(output);
    if (is_inexact(node.dtype) && find_element(node, *node.storage, is_nan)) {
      report(node, fmt::format("its {} result of shape {} has a NaN, and its operands have none",
                               name_of(node.dtype), to_string(node.shape)));
    }
  }
}

}  // namespace ferrule::detail
