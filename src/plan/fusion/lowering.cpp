#include "plan/fusion/lowering.h"

#include <algorithm>
#include <mutex>
#include <string>
#include <unordered_map>

#include "kernels/kernel_set.h"
#include "plan/step_layout.h"

namespace ferrule::detail {
namespace {

struct Lowered {
  Program program;
  FusedStep fused;
};

class ProgramBuilder {
 public:
  ProgramBuilder(const Tape& tape, const Values& values, const Group& group)
      : tape_(tape), values_(values), group_(group), results_(group.members.size()) {}

  Lowered build() && {
    fused_.domain = group_.domain;
    fused_.reduced = group_.reduced;
    const std::vector<Member>& members = group_.members;
    for (std::size_t i = members.size(); i-- > 0;) {
      if (!has_step(members[i].reach.path, PathStep::Type::Part)) results_[i] = compute(members[i]);
    }
    // Stores come last, so that even a kernel that runs the program in order loads first.
    for (std::size_t i = 0; i < members.size(); ++i) {
      if (members[i].is_stored) store(members[i], results_[i]);
    }
    program_.operand_count = static_cast<int>(fused_.operands.size());
    program_.scalar_count = static_cast<int>(fused_.scalars.size());
    return {std::move(program_), std::move(fused_)};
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

  InstructionId emit_access(ProgramOperand access, const Arguments& args = {}) {
    const Node& node = tape_.node(access.entry);
    Instruction instruction{.opcode = access.opcode,
                            .dtype = node.dtype,
                            .level = access.level,
                            .slot = static_cast<std::int16_t>(fused_.operands.size()),
                            .args = args};
    if (access.opcode == Opcode::Gather || access.opcode == Opcode::Scatter)
      instruction.out_of_bounds = node.places().out_of_bounds;
    if (access.opcode == Opcode::Scatter) instruction.scatter_op = node.as<ScatterAttributes>().op;
    fused_.operands.push_back(std::move(access));
    return emit(instruction);
  }

  /// The member that a demand has become, which may be a Row value that is spread over its row.
  [[nodiscard]] const Member* find_member(EntryId value, const Reach& reach) const {
    const Member* spread = nullptr;
    for (const Member& member : group_.members) {
      if (member.entry != value) continue;
      if (member.reach == reach) return &member;
      const Path& path = reach.path;
      if (member.reach.level == Level::Row && !path.empty() &&
          member.reach.path == Path(path.begin() + 1, path.end()))
        spread = &member;
    }
    return spread;
  }

  /// For a member, or a free value. The recursion is as deep as a free value is costly.
  InstructionId compute(const Member& member) {
    const Node& node = tape_.node(member.entry);
    const auto& [level, path] = member.reach;
    if (node.kind == Kind::Constant) {
      fused_.scalars.push_back(member.entry);
      return emit({.opcode = Opcode::Scalar,
                   .dtype = node.dtype,
                   .slot = static_cast<std::int16_t>(fused_.scalars.size() - 1)});
    }
    if (node.kind == Kind::Iota) return emit_access({Opcode::Index, level, member.entry, path});
    if (is_piecewise(tape_, member)) {
      ProgramOperand load{Opcode::Load, level, member.entry, path};
      add_pieces(member, load.pieces);
      fused_.is_piecewise = true;
      return emit_access(std::move(load));
    }

    Instruction instruction{.opcode = Opcode::Map, .dtype = node.dtype, .level = level};
    for (std::size_t i = 0; i < inputs_of(tape_, member).size(); ++i)
      instruction.args[i] = fetch(member, i);
    const InstructionId first = instruction.args[0];
    switch (node.kind) {
      case Kind::Gather:
        return emit_access({Opcode::Gather, level, member.entry, path}, instruction.args);
      case Kind::Scatter: scattered_ = instruction.args; return first;
      case Kind::Reduce:
        instruction.opcode = Opcode::Reduce;
        instruction.reduce_op = node.as<ReduceAttributes>().op;
        instruction.args = at_level(Level::Element, first);
        return emit(instruction);
      case Kind::ArgReduce:
        instruction.opcode = Opcode::ArgReduce;
        instruction.arg_reduce_op = node.as<ArgReduceAttributes>().op;
        instruction.args = at_level(Level::Element, first);
        fused_.has_arg_reduce = true;
        return emit(instruction);
      case Kind::Map: instruction.map_op = node.as<MapAttributes>().op; break;
      default: break;  // The other roots store their input as it is.
    }
    const bool only_copies =
        instruction.map_op == MapOp::Cast && program_.code[first].dtype == node.dtype;
    return only_copies ? at_level(level, first) : emit(instruction);
  }

  /// Spreads a Row value over its row, if an Element value is wanted.
  InstructionId at_level(Level level, InstructionId value) {
    const Instruction& source = program_.code[value];
    if (source.level == level || source.opcode == Opcode::Scalar) return value;
    return emit({.opcode = Opcode::Map, .dtype = source.dtype, .args = {value}});
  }

  /// An update comes before the array that it lies over.
  void add_pieces(const Member& whole, std::vector<Piece>& pieces) const {
    const std::span<const EntryId> parts = inputs_of(tape_, whole);
    for (std::size_t i = parts.size(); i-- > 0;) {
      const Reach to_part = reach_input(tape_, values_, whole, i);
      Reach to_value = to_part;
      values_.extend_to_value(to_value.path, parts[i]);
      if (const Member* inner = find_member(values_[parts[i]].value, to_value)) {
        add_pieces(*inner, pieces);
      } else {
        pieces.push_back({parts[i], to_part.path});
      }
    }
  }

  InstructionId fetch(const Member& consumer, std::size_t index) {
    const EntryId input = inputs_of(tape_, consumer)[index];
    const EntryId value = values_[input].value;
    const Reach to_input = reach_input(tape_, values_, consumer, index);
    Reach to_value = to_input;
    values_.extend_to_value(to_value.path, input);
    if (const Member* member = find_member(value, to_value))
      return results_[member - group_.members.data()];
    if (tape_[value].kind == Kind::Constant && values_.is_free(value)) to_value = {};
    for (const Fetched& fetched : fetched_) {
      if (fetched.value == value && fetched.reach == to_value) return fetched.instruction;
    }
    // The input's own layout already has its views in it.
    const InstructionId instruction =
        values_.is_free(value) ? compute({value, to_value, false})
                               : emit_access({Opcode::Load, to_input.level, input, to_input.path});
    fetched_.push_back({value, std::move(to_value), instruction});
    return instruction;
  }

  void store(const Member& member, InstructionId value) {
    const bool scatters = tape_[member.entry].kind == Kind::Scatter;
    emit_access({scatters ? Opcode::Scatter : Opcode::Store, member.reach.level, member.entry,
                 member.reach.path, member.part},
                scatters ? scattered_ : Arguments{value});
  }

  const Tape& tape_;
  const Values& values_;
  const Group& group_;
  Program program_;
  FusedStep fused_;
  std::vector<InstructionId> results_;  ///< For each member.
  std::vector<Fetched> fetched_;
  Arguments scattered_;
};

class StepBuilder {
 public:
  StepBuilder(const Tape& tape, const Values& values, std::vector<Guard>& guards)
      : tape_(tape), values_(values), guards_(guards) {}

  Step build(const Group& group) && {
    const EntryId root = step_.root = group.root;
    const Kind kind = tape_[root].kind;
    step_.device = tape_.node(root).device;
    if (kind != Kind::Custom) step_.writes.push_back(root);
    for (EntryId id = root + 1; id < tape_.size() && tape_[id].kind == Kind::Result; ++id)
      step_.writes.push_back(id);

    add_reads_and_writes(group);
    if (!group.members.empty() && !suits_own_kernel(group)) step_.fused = lower(group);
    for (const Group& part : group.parts) {
      add_reads_and_writes(part);
      step_.parts.push_back(lower(part));
    }
    std::ranges::sort(step_.reads);
    step_.reads.resize(std::unique(step_.reads.begin(), step_.reads.end()) - step_.reads.begin());

    if (kind == Kind::SliceUpdate || kind == Kind::Scatter) {
      step_.fills_base = values_.starts_from_constant(root);
      if (!step_.fills_base && may_update_in_place())
        step_.donations.push_back({root, tape_.inputs(root).front()});
    }
    if (step_.fused) find_donations(*step_.fused);
    return std::move(step_);
  }

 private:
  /// Whether nothing has joined a root for which the device has a kernel that needs no compiling.
  [[nodiscard]] bool suits_own_kernel(const Group& group) const {
    const Node& root = tape_.node(group.root);
    const bool has_kernel =
        root.kind == Kind::Gather || root.kind == Kind::Scan ||
        (root.kind == Kind::Scatter && root.as<ScatterAttributes>().op >= ScatterOp::Overwrite);
    const auto is_free = [&](const Demand& demand) { return values_.is_free(demand.value); };
    return has_kernel && group.members.size() == 1 && std::ranges::none_of(group.demands, is_free);
  }

  void add_reads_and_writes(const Group& group) {
    step_.reads.append(group.whole_reads.begin(), group.whole_reads.end());
    for (const Demand& demand : group.demands) {
      if (!values_.is_free(demand.value)) step_.reads.push_back(demand.value);
    }
    for (const Member& member : group.members) {
      if (member.is_stored && member.entry != step_.root) step_.writes.push_back(member.entry);
    }
  }

  FusedStep lower(const Group& group) {
    auto [program, fused] = ProgramBuilder(tape_, values_, group).build();
    fused.kernel =
        shared_kernel(step_.device, group.is_online ? with_online_reductions(program) : program);
    if (group.needs_layout_guard) {
      guards_.push_back({.test = Guard::Test::LaidOut,
                         .entry = group.root,
                         .step = std::make_shared<FusedStep>(fused)});
    }
    return std::move(fused);
  }

  [[nodiscard]] bool reads(const ProgramOperand& access, EntryId value) const {
    if (access.opcode == Opcode::Gather)
      return values_[tape_.inputs(access.entry).front()].value == value;
    const auto is_of_value = [&](const Piece& piece) {
      return values_[piece.entry].value == value;
    };
    return access.opcode == Opcode::Load && (values_[access.entry].value == value ||
                                             std::ranges::any_of(access.pieces, is_of_value));
  }

  /// Whether each point of the domain has its own element of the operand, in their order.
  static bool is_direct(const ProgramOperand& access, Opcode opcode) {
    return access.opcode == opcode && access.level == Level::Element && access.path.empty() &&
           access.pieces.empty();
  }

  /// If it reads the array at all, then only the element that it is about to write.
  bool may_update_in_place() {
    const std::span<const EntryId> inputs = tape_.inputs(step_.root);
    const EntryId updated = values_[inputs.front()].value;
    if (!step_.fused) return !values_.is_read_by(updated, inputs.subspan(1));
    return std::ranges::all_of(step_.fused->operands, [&](const ProgramOperand& access) {
      if (!reads(access, updated)) return true;
      const Guard guard{Guard::Test::SameWindow, step_.root, access.entry};
      if (tape_[step_.root].kind == Kind::Scatter || step_.fused->reduced != 0 ||
          !is_direct(access, Opcode::Load) || !guard.evaluate(tape_))
        return false;
      guards_.push_back(guard);
      return true;
    });
  }

  /// An output can overwrite an input that only the same point of the domain reads.
  void find_donations(const FusedStep& fused) {
    const Kind kind = tape_[step_.root].kind;
    const bool updates = kind == Kind::SliceUpdate || kind == Kind::Scatter;
    for (const ProgramOperand& load : fused.operands) {
      const EntryId value = values_[load.entry].value;
      const auto reads_it = [&](const ProgramOperand& other) { return reads(other, value); };
      if (!is_direct(load, Opcode::Load) || std::ranges::count_if(fused.operands, reads_it) != 1 ||
          (updates && value == values_[tape_.inputs(step_.root).front()].value))
        continue;
      for (const ProgramOperand& output : fused.operands) {
        if (is_direct(output, Opcode::Store) && output.part < 0 &&
            size_of(tape_.node(output.entry).dtype) == size_of(tape_.node(load.entry).dtype))
          step_.donations.push_back({output.entry, load.entry});
      }
    }
  }

  const Tape& tape_;
  const Values& values_;
  std::vector<Guard>& guards_;
  Step step_;
};

}  // namespace

Step lower_group(const Tape& tape, const Values& values, const Group& group,
                 std::vector<Guard>& guards) {
  return StepBuilder(tape, values, guards).build(group);
}

Program program_of(const Tape& tape, const Values& values, const Group& group) {
  return ProgramBuilder(tape, values, group).build().program;
}

bool can_lay_out(const Tape& tape, const Values& values, const Group& group) {
  return !group.needs_layout_guard ||
         lay_out(tape, ProgramBuilder(tape, values, group).build().fused).has_value();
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
