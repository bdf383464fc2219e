#include "plan/fusion/lowering.h"

#include <algorithm>
#include <mutex>
#include <string>
#include <unordered_map>

#include "kernels/kernel_set.h"

namespace ferrule::detail {
namespace {

void add_read(Step& step, EntryId value) {
  if (std::find(step.reads.begin(), step.reads.end(), value) == step.reads.end()) {
    step.reads.push_back(value);
  }
}

class ProgramBuilder {
 public:
  ProgramBuilder(const Tape& tape, const Values& values, const Group& group, Step& step)
      : tape_(tape), values_(values), group_(group), step_(step), fused_(step.fused.emplace()) {}

  void build() {
    fused_.domain = group_.domain;
    fused_.reduced = group_.rows.reduced;
    for (std::size_t i = group_.members.size(); i-- > 0;) {
      members_.emplace_back(group_.members[i].entry, compute(group_.members[i]));
    }
    // Stores come last, so that even a kernel that runs the program in order loads first.
    for (const Member& member : group_.members) {
      if (member.is_stored) store(member);
    }
    program_.operand_count = static_cast<int>(fused_.operands.size());
    program_.scalar_count = static_cast<int>(fused_.scalars.size());
    fused_.kernel = shared_kernel(step_.device, program_);
    find_donations();
  }

 private:
  struct Fetched {
    EntryId value;
    Reach reach;
    InstructionId instruction;
  };

  InstructionId emit(const Instruction& instruction) {
    program_.code.push_back(instruction);
    return static_cast<InstructionId>(program_.code.size() - 1);
  }

  InstructionId emit_access(ProgramOperand access, InstructionId stored = -1) {
    const Instruction instruction{.opcode = access.opcode,
                                  .dtype = tape_.node(access.entry).dtype,
                                  .level = access.level,
                                  .slot = static_cast<std::int16_t>(fused_.operands.size()),
                                  .args = {stored}};
    fused_.operands.push_back(std::move(access));
    return emit(instruction);
  }

  [[nodiscard]] std::optional<InstructionId> find_member(EntryId value) const {
    for (const auto& [entry, instruction] : members_) {
      if (entry == value) return instruction;
    }
    return std::nullopt;
  }

  /// For a member, or a free value. The recursion is as deep as a free value is costly.
  InstructionId compute(const Member& member) {
    const Node& node = tape_.node(member.entry);
    const Level level = group_.level_of(member.reach.space);
    if (node.kind == Kind::Constant) {
      fused_.scalars.push_back(member.entry);
      return emit({.opcode = Opcode::Scalar,
                   .dtype = node.dtype,
                   .slot = static_cast<std::int16_t>(fused_.scalars.size() - 1)});
    }
    if (node.kind == Kind::Iota) {
      return emit_access({Opcode::Index, level, member.entry, member.reach.path});
    }
    Instruction instruction{.opcode = Opcode::Map, .dtype = node.dtype, .level = level};
    auto* arg = instruction.args.begin();
    for (const EntryId input : fused_inputs(tape_, member.entry)) *arg++ = fetch(member, input);

    if (node.kind == Kind::Reduce) {
      instruction.opcode = Opcode::Reduce;
      instruction.reduce_op = node.as<ReduceAttributes>().op;
      return emit(instruction);
    }
    if (node.kind == Kind::Map) instruction.map_op = node.as<MapAttributes>().op;
    const bool only_copies =
        instruction.map_op == MapOp::Cast && program_.code[instruction.args[0]].dtype == node.dtype;
    // A copy that spreads a Row value over its row stays, to be an Element value.
    const Instruction& source = program_.code[instruction.args[0]];
    if (only_copies && (source.level == level || source.opcode == Opcode::Scalar)) {
      return instruction.args[0];
    }
    return emit(instruction);
  }

  InstructionId fetch(const Member& consumer, EntryId input) {
    const EntryId value = values_[input].value;
    if (const std::optional<InstructionId> member = find_member(value)) {
      return spread_for(consumer, *member);
    }
    const Reach to_input = reach_input(tape_, values_, group_, consumer, input);
    Reach to_value = to_input;
    values_.extend_to_value(to_value.path, input);
    if (tape_[value].kind == Kind::Constant && values_.is_free(value)) to_value = {};
    for (const Fetched& fetched : fetched_) {
      if (fetched.value == value && fetched.reach == to_value) return fetched.instruction;
    }

    InstructionId instruction = 0;
    if (values_.is_free(value)) {
      instruction = compute({value, to_value, false});
    } else {
      // The input's own layout already has its views in it.
      instruction =
          emit_access({Opcode::Load, group_.level_of(to_input.space), input, to_input.path});
      add_read(step_, value);
    }
    fetched_.push_back({value, std::move(to_value), instruction});
    return instruction;
  }

  /// A Reduce takes an Element value, even if that is a Row value broadcast along the row.
  InstructionId spread_for(const Member& consumer, InstructionId value) {
    const Instruction& source = program_.code[value];
    if (tape_[consumer.entry].kind != Kind::Reduce || source.level == Level::Element) return value;
    return emit({.opcode = Opcode::Map, .dtype = source.dtype, .args = {value}});
  }

  void store(const Member& member) {
    emit_access({Opcode::Store, group_.level_of(member.reach.space), member.entry, {}},
                *find_member(member.entry));
    step_.writes.push_back(member.entry);
  }

  /// An output can overwrite an input that only the same point of the domain reads.
  void find_donations() {
    const auto is_direct = [](const ProgramOperand& access, Opcode opcode) {
      return access.opcode == opcode && access.level == Level::Element && access.path.empty();
    };
    for (const ProgramOperand& load : fused_.operands) {
      const auto loads_same_value = [&](const ProgramOperand& other) {
        return other.opcode == Opcode::Load &&
               values_[other.entry].value == values_[load.entry].value;
      };
      if (!is_direct(load, Opcode::Load) ||
          std::count_if(fused_.operands.begin(), fused_.operands.end(), loads_same_value) != 1) {
        continue;
      }
      for (const ProgramOperand& output : fused_.operands) {
        if (is_direct(output, Opcode::Store) && tape_[output.entry].kind != Kind::SliceUpdate &&
            size_of(tape_.node(output.entry).dtype) == size_of(tape_.node(load.entry).dtype)) {
          step_.donations.push_back({output.entry, load.entry});
        }
      }
    }
  }

  const Tape& tape_;
  const Values& values_;
  const Group& group_;
  Step& step_;
  FusedStep& fused_;
  Program program_;
  std::vector<std::pair<EntryId, InstructionId>> members_;
  std::vector<Fetched> fetched_;
};

}  // namespace

Step lower_group(const Tape& tape, const Values& values, const Group& group) {
  const EntryId root = group.root;
  const Kind kind = tape[root].kind;
  const std::span<const EntryId> inputs = tape.inputs(root);
  Step step;
  step.root = root;
  step.device = tape.node(root).device;
  if (kind == Kind::SliceUpdate || kind == Kind::Scatter) {
    const EntryId updated = values[inputs.front()].value;
    if (!values.is_read_by(updated, inputs.subspan(1)))
      step.donations.push_back({root, inputs.front()});
    add_read(step, updated);
  }
  if (!group.members.empty()) {
    ProgramBuilder(tape, values, group, step).build();
    return step;
  }

  // A concatenation may have very many inputs.
  step.reads.clear();
  for (const EntryId input : inputs) step.reads.push_back(values[input].value);
  std::sort(step.reads.begin(), step.reads.end());
  step.reads.resize(std::unique(step.reads.begin(), step.reads.end()) - step.reads.begin());
  if (kind != Kind::Custom) step.writes.push_back(root);
  for (EntryId id = root + 1; id < tape.size() && tape[id].kind == Kind::Result; ++id) {
    step.writes.push_back(id);
  }
  return step;
}

std::shared_ptr<const FusedKernel> shared_kernel(DeviceId device, const Program& program) {
  struct Kernels {
    std::mutex mutex;
    std::unordered_map<std::string, std::weak_ptr<const FusedKernel>> by_signature;
    std::size_t next_sweep = 256;
  };
  static auto* const kernels = new Kernels;  // Threads may outlive static destructors.

  const KernelSet& set = kernels_for(device);
  const std::string signature = to_string(device) + " " + program.signature();
  const std::lock_guard lock(kernels->mutex);
  if (kernels->by_signature.size() >= kernels->next_sweep) {
    std::erase_if(kernels->by_signature, [](const auto& item) { return item.second.expired(); });
    kernels->next_sweep = 2 * kernels->by_signature.size() + 256;
  }
  std::weak_ptr<const FusedKernel>& known = kernels->by_signature[signature];
  std::shared_ptr<const FusedKernel> kernel = known.lock();
  if (!kernel) known = kernel = set.fused(program);
  return kernel;
}

}  // namespace ferrule::detail
