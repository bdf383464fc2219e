#include "plan/fusion/anchors.h"

#include <algorithm>
#include <bit>

#include "graph/nodes.h"
#include "kernels/kernel_set.h"
#include "plan/step_layout.h"

namespace ferrule::detail {
namespace {

/// So many elements stay in the caches, in whatever order they are reached.
constexpr std::int64_t most_transposed = 1 << 16;

MatrixOperand matrix_layout(const Node& node, std::size_t rank) {
  const MatrixStrides strides = *matrix_strides(node.shape, node.layout.strides);
  MatrixOperand operand{
      {}, strides.row, strides.column, broadcast_strides(node.shape, node.layout.strides, rank)};
  operand.batch_strides.resize(rank - 2);
  return operand;
}

/// Matmuls that share b, and whose rows of a follow on from one another, are one taller matmul.
bool merge_last_batch_axis(MatmulLaunch& launch) {
  MatrixOperand& a = launch.a;
  const std::int64_t count = launch.batch.back();
  const std::int64_t step = a.batch_strides.back();
  if (count != 1) {
    if (launch.b.batch_strides.back() != 0 || a.column_stride != 1) return false;
    if (launch.m == 1 && step >= launch.k) a.row_stride = step;
    if (step != launch.m * a.row_stride) return false;
  }
  launch.m *= count;
  launch.batch.pop_back();
  a.batch_strides.pop_back();
  launch.b.batch_strides.pop_back();
  return true;
}

const QuantizedMatmulParameters* quantized_matmul_in(const Tape& tape, EntryId id) {
  return tape[id].kind == Kind::Composite ? tape.node(id).composite<QuantizedMatmulParameters>()
                                          : nullptr;
}

Shape domain_of(const Tape& tape, const FusedStep& fused) {
  const Node& domain = tape.node(fused.domain);
  return squeeze(domain.shape, domain.unit_axes);
}

/// Whether an operand's elements are adjacent along another axis than this one. A kernel of its own
/// would transpose it through tiles.
bool lies_across(const StepLayout::Place& place, std::size_t axis) {
  const Strides& strides = place.layout.strides;
  return std::abs(strides[axis]) > 1 && std::ranges::find(strides, 1) != strides.end();
}

/// Whether the part's operand goes over each of `size` elements once, and lines of `columns` of
/// them lie along one axis.
bool lies_in_lines(const Tape& tape, const Anchor::Part& part, std::int64_t size,
                   std::int64_t columns) {
  const std::optional<StepLayout> layout = lay_out(tape, *part.step->fused);
  if (!layout) return false;
  const Shape& shape = layout->shape;
  const auto& [strides, offset] = layout->places[part.slot].layout;
  if (offset != 0 || element_count(shape) != size) return false;
  for (std::int64_t step = 1; step != size;) {
    const auto* const axis = std::ranges::find(strides, step);
    if (axis == strides.end()) return false;
    const std::int64_t length = shape[axis - strides.begin()];
    const auto is_across = [&](const auto& place) {
      return lies_across(place, axis - strides.begin());
    };
    if (step == 1 && (length % columns != 0 ||
                      (size > most_transposed && std::ranges::any_of(layout->places, is_across))))
      return false;
    step *= length;
  }
  return shape.size() <= MatrixProgram::most_axes;
}

/// Whether the epilogue reads each element of the product once, and any rows have its columns as
/// their last axis.
bool lies_over_product(const Tape& tape, const Node& product, const Anchor::Part& epilogue) {
  const FusedStep& fused = *epilogue.step->fused;
  const std::int64_t n = product.shape.back();
  if (!lies_in_lines(tape, epilogue, product.size, n)) return false;
  if (fused.reduced == 0 || n == 1) return true;
  const ProgramOperand& load = fused.operands[epilogue.slot];
  const Node& node = tape.node(load.entry);
  return domain_of(tape, fused).back() == n &&
         follow(tape, {node.shape, node.layout}, load.path)->runs.back().stride == 1;
}

/// Whether the lines of the operand's matrices are the rows of what the prologue makes.
bool lies_over_operand(const Tape& tape, const Node& operand, const MatrixOperand& matrix,
                       const Anchor::Part& prologue) {
  const Node& made = tape.node(prologue.step->root);
  const std::int64_t run = *(operand.shape.end() - (matrix.column_stride == 1 ? 1 : 2));
  const auto is_whole_lines = [&](std::int64_t stride) { return stride % run == 0; };
  return operand.layout.offset == 0 && operand.size == made.size && operand.dtype == made.dtype &&
         run > 1 && lies_in_lines(tape, prologue, made.size, run) &&
         std::max(matrix.row_stride, matrix.column_stride) == run &&
         std::ranges::all_of(matrix.batch_strides, is_whole_lines);
}

class AnchorFusion {
 public:
  AnchorFusion(const Tape& tape, const Values& values, std::vector<Step>& steps,
               std::vector<Guard>& guards)
      : tape_(tape),
        values_(values),
        steps_(steps),
        guards_(guards),
        uses_(tape.size()),
        is_taken_(steps.size()) {
    for (StepId id = 0; id < std::ssize(steps); ++id) {
      const Step& step = steps[id];
      for (const EntryId value : step.writes) uses_[value].writer = id;
      for (const EntryId value : step.reads) {
        if (uses_[value].readers++ == 0) uses_[value].first_reader = id;
      }
      if (tape[step.root].kind == Kind::Matmul || quantized_matmul_in(tape, step.root) != nullptr)
        sites_.push_back({id, id, {step.root}});
    }
  }

  void run() {
    // A step that reads several products takes the latest, and rather one that it alone reads.
    for (const bool is_alone : {true, false}) {
      for (std::size_t i = sites_.size(); i-- > 0;) {
        if (has_one_use(sites_[i].anchor.matmul) == is_alone) find_epilogue(sites_[i]);
      }
    }
    for (Site& site : sites_) {
      if (tape_[site.anchor.matmul].kind != Kind::Matmul) continue;
      find_prologue(site, 0);
      find_prologue(site, 1);
    }
    for (const Site& site : sites_) merge(site);
    std::erase_if(steps_, [](const Step& step) { return step.root == no_entry; });
  }

 private:
  struct Uses {
    StepId writer = -1;
    StepId first_reader = -1;
    int readers = 0;
  };

  struct Site {
    StepId own;
    /// That of its epilogue. As this is the product's first reader, no step comes too early.
    StepId place;
    Anchor anchor;
  };

  [[nodiscard]] bool has_one_use(EntryId value) const {
    return uses_[value].readers == 1 && !values_[value].is_kept;
  }

  /// Whether the step is a program and nothing more, on the matmul's device.
  [[nodiscard]] bool may_take(const Site& site, StepId id) const {
    if (id < 0 || is_taken_[id]) return false;
    const Step& step = steps_[id];
    const Kind kind = tape_[step.root].kind;
    const auto is_plain = [](const ProgramOperand& operand) {
      return operand.opcode != Opcode::Gather && operand.opcode != Opcode::Scatter;
    };
    return step.fused && step.device == steps_[site.own].device &&
           (kind == Kind::Map || kind == Kind::Reduce || kind == Kind::ArgReduce) &&
           !step.fused->is_piecewise && std::ranges::all_of(step.fused->operands, is_plain);
  }

  /// The only operand that touches the value, or -1.
  [[nodiscard]] int slot_of(const FusedStep& fused, EntryId value) const {
    const auto touches = [&](const ProgramOperand& operand) {
      return values_[operand.entry].value == value;
    };
    const auto found = std::ranges::find_if(fused.operands, touches);
    return std::ranges::count_if(fused.operands, touches) == 1 && found->level == Level::Element &&
                   tape_.node(found->entry).dtype == tape_.node(value).dtype
               ? static_cast<int>(found - fused.operands.begin())
               : -1;
  }

  [[nodiscard]] std::optional<Reduced> reduced_by(const FusedStep& fused,
                                                  const Node& product) const {
    if (fused.reduced == 0) return Reduced::Nothing;
    const AxisMask all = (AxisMask{1} << domain_of(tape_, fused).size()) - 1;
    const AxisMask columns = product.shape.back() == 1 ? 0 : std::bit_floor(all);
    if (fused.reduced == columns) return Reduced::EachRow;
    if (fused.reduced == (all & ~columns)) return Reduced::EachColumn;
    return fused.reduced == all ? std::optional(Reduced::Everything) : std::nullopt;
  }

  void find_epilogue(Site& site) {
    const EntryId product = site.anchor.matmul;
    const StepId reader = uses_[product].first_reader;
    if (!may_take(site, reader)) return;
    const FusedStep& fused = *steps_[reader].fused;
    const int slot = slot_of(fused, product);
    const std::optional<Reduced> reduced = reduced_by(fused, tape_.node(product));
    if (slot < 0 || !reduced) return;
    const Anchor proposal{
        product, !has_one_use(product), *reduced, {std::make_shared<Step>(steps_[reader]), slot}};
    if (propose(site, proposal, reader)) site.place = reader;
  }

  void find_prologue(Site& site, int side) {
    const std::span<const EntryId> inputs = tape_.inputs(site.anchor.matmul);
    const EntryId value = values_[inputs[side]].value;
    const StepId writer = uses_[value].writer;
    if (!has_one_use(value) || values_[inputs[1 - side]].value == value || !may_take(site, writer))
      return;
    const Step& step = steps_[writer];
    if (step.fused->reduced != 0 || step.writes.size() != 1 || step.root != value) return;
    Anchor proposal = site.anchor;
    proposal.prologues[side] = {std::make_shared<Step>(step), slot_of(*step.fused, value)};
    if (proposal.prologues[side].slot >= 0) propose(site, proposal, writer);
  }

  /// Either answer is guarded, as the device goes by the sizes.
  bool propose(Site& site, const Anchor& proposal, StepId taken) {
    Guard guard{Guard::Test::Fusible, proposal.matmul};
    guard.anchor = std::make_shared<Anchor>(proposal);
    guard.expected = proposal.is_fusible(tape_);
    guards_.push_back(guard);
    if (guard.expected) site.anchor = proposal;
    return is_taken_[taken] = guard.expected;
  }

  void merge(const Site& site) {
    const Anchor& anchor = site.anchor;
    if (!anchor.epilogue.step && !anchor.prologues[0].step && !anchor.prologues[1].step) return;
    Step merged = std::exchange(steps_[site.own], {});
    merged.anchor = std::make_shared<Anchor>(anchor);
    if (!anchor.stores_product) merged.writes.clear();
    for (const Anchor::Part& prologue : anchor.prologues) {
      if (!prologue.step) continue;
      merged.reads.erase(std::ranges::find(merged.reads, prologue.step->root));
      steps_[uses_[prologue.step->root].writer] = {};
    }
    for (const Anchor::Part& prologue : anchor.prologues) {
      if (prologue.step) add_reads(merged, *prologue.step);
    }
    if (const Step* epilogue = anchor.epilogue.step.get()) {
      // Other threads are still multiplying when the first results are stored.
      for (const Donation& donation : epilogue->donations) {
        const EntryId input = values_[donation.input].value;
        if (input != anchor.matmul && !reads(merged, input)) merged.donations.push_back(donation);
      }
      add_reads(merged, *epilogue);
      merged.writes.append(epilogue->writes.begin(), epilogue->writes.end());
    }
    steps_[site.place] = std::move(merged);
  }

  static bool reads(const Step& step, EntryId value) {
    return std::ranges::find(step.reads, value) != step.reads.end();
  }

  static void add_reads(Step& merged, const Step& part) {
    for (const EntryId value : part.reads) {
      if (value != merged.root && !reads(merged, value)) merged.reads.push_back(value);
    }
  }

  const Tape& tape_;
  const Values& values_;
  std::vector<Step>& steps_;
  std::vector<Guard>& guards_;
  std::vector<Uses> uses_;      ///< For each entry.
  std::vector<bool> is_taken_;  ///< For each step.
  std::vector<Site> sites_;
};

}  // namespace

MatmulLaunch matmul_layout(const Tape& tape, EntryId id) {
  const Node& node = tape.node(id);
  const Node& a = tape.node(tape.inputs(id)[0]);
  const std::size_t rank = node.shape.size();
  MatmulLaunch launch{a.dtype,
                      {node.shape.begin(), node.shape.end() - 2},
                      node.shape[rank - 2],
                      node.shape[rank - 1],
                      a.shape.back(),
                      matrix_layout(a, rank),
                      matrix_layout(tape.node(tape.inputs(id)[1]), rank),
                      {},
                      node.dtype != a.dtype};
  Strides* const strides[] = {&launch.a.batch_strides, &launch.b.batch_strides};
  merge_axes(launch.batch, strides, launch.batch.size());
  while (!launch.batch.empty() && merge_last_batch_axis(launch)) {
  }
  return launch;
}

MatmulFusion Anchor::outline() const {
  const auto outline_of = [](const Part& part) {
    return MatrixProgram{part.step ? part.step->fused->kernel.get() : nullptr, part.slot};
  };
  return {outline_of(epilogue),
          reduced,
          stores_product,
          {outline_of(prologues[0]), outline_of(prologues[1])}};
}

bool Anchor::is_fusible(const Tape& tape) const {
  const Node& product = tape.node(matmul);
  const KernelSet& kernels = kernels_for(product.device);
  if (epilogue.step && !lies_over_product(tape, product, epilogue)) return false;
  if (const QuantizedMatmulParameters* quantized = quantized_matmul_in(tape, matmul)) {
    return kernels.has_fused_quantized_matmul(quantized_matmul_shape(product.inputs, *quantized),
                                              outline());
  }
  const MatmulLaunch layout = matmul_layout(tape, matmul);
  for (const int side : {0, 1}) {
    const Node& operand = tape.node(tape.inputs(matmul)[side]);
    if (prologues[side].step &&
        !lies_over_operand(tape, operand, side == 0 ? layout.a : layout.b, prologues[side]))
      return false;
  }
  return kernels.has_fused_matmul(layout, outline());
}

void fuse_around_anchors(const Tape& tape, const Values& values, std::vector<Step>& steps,
                         std::vector<Guard>& guards) {
  AnchorFusion(tape, values, steps, guards).run();
}

}  // namespace ferrule::detail
