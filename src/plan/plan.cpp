// The passes that make a plan, in their order.
#include "plan/plan.h"

#include "kernels/kernel_set.h"
#include "plan/fusion/anchors.h"
#include "plan/fusion/horizontal.h"
#include "plan/fusion/lowering.h"
#include "plan/fusion/siblings.h"
#include "plan/fusion/values.h"
#include "plan/fusion/vertical.h"
#include "plan/printing.h"
#include "plan/rewrite/cse.h"
#include "plan/schedule/liveness.h"
#include "plan/schedule/order.h"
#include "plan/step_layout.h"

namespace ferrule::detail {
namespace {

/// The order suits the sizes that it was made for. For others it is still right.
std::vector<int> choose_order(const Tape& tape, const Values& values, std::span<const Step> steps) {
  std::vector<Task> tasks;
  for (const Step& step : steps) {
    tasks.push_back({{step.reads.begin(), step.reads.end()},
                     {step.writes.begin(), step.writes.end()},
                     tape[step.root].kind == Kind::Custom});
  }
  std::vector<TaskValue> sizes;
  sizes.reserve(tape.size());
  for (EntryId id = 0; id < tape.size(); ++id) {
    sizes.push_back({tape.node(id).size_bytes(), values[id].is_kept || tape[id].is_held});
  }
  return order_for_lowest_peak(tasks, sizes);
}

RowsShape rows_shape(const Tape& tape, EntryId reduction) {
  const Node& input = tape.node(tape.inputs(reduction).front());
  const Shape sizes = squeeze(input.shape, input.unit_axes);
  const AxisMask axes = reduced_axes(tape, reduction);
  const std::int64_t rows = tape.node(reduction).size;
  RowsShape shape{rows, input.size / rows, 1, 1};
  std::size_t end = sizes.size();
  for (; end > 0 && has_axis(axes, end - 1); --end) shape.run *= sizes[end - 1];
  if (shape.run == shape.length) return shape;
  for (; !has_axis(axes, end - 1); --end) shape.interleaved *= sizes[end - 1];
  return shape;
}

/// For nodes that have the same inputs.
bool are_alike(const Node& a, const Node& b) {
  if (a.shape != b.shape) return false;
  const auto is_same = [](SliceAttributes::Range one, SliceAttributes::Range other) {
    return one.start == other.start && one.step == other.step;
  };
  if (a.kind == Kind::Slice)
    return std::ranges::equal(a.as<SliceAttributes>().axes, b.as<SliceAttributes>().axes, is_same);
  return a.kind != Kind::Constant ||
         a.as<ConstantAttributes>().bits == b.as<ConstantAttributes>().bits;
}

bool lies_in_window(const Tape& tape, const Node& read, EntryId update) {
  const Node& items = tape.node(tape.inputs(update).back());
  return read.dtype == items.dtype && FlatLayout(read.shape, read.layout) ==
                                          FlatLayout(items.shape, layout_of_part(tape, update, 1));
}

}  // namespace

bool Guard::evaluate(const Tape& tape) const {
  const Node& node = tape.node(entry);
  switch (test) {
    case Test::SameShape: return have_same_squeezed_shape(node, tape.node(other));
    case Test::SameValue: return are_alike(node, tape.node(other));
    case Test::WholeRows: return kernels_for(node.device).takes_whole_rows(rows_shape(tape, entry));
    case Test::Small: return node.size_bytes() <= most_bytes_of_small_step;
    case Test::Fusible: return anchor->is_fusible(tape);
    case Test::SameWindow: return lies_in_window(tape, tape.node(other), entry);
    case Test::LargeWindow: return 2 * tape.node(tape.inputs(entry).back()).size >= node.size;
    case Test::LaidOut: break;
  }
  return lay_out(tape, *step).has_value();
}

std::shared_ptr<const Plan> make_plan(const Tape& tape, Speculation speculation) {
  auto made = std::make_shared<Plan>();
  Plan& plan = *made;
  plan.original_of = find_originals(tape, speculation, plan.guards);
  print_tape("common subexpression elimination", tape, plan.original_of);

  const Values values(tape, plan.original_of);
  FusionGroups fusion = fuse_vertically(tape, values);
  fuse_siblings(tape, values, fusion);
  plan.guards.insert(plan.guards.end(), fusion.guards.begin(), fusion.guards.end());
  std::vector<Step> steps;
  steps.reserve(fusion.groups.size());
  for (const Group& group : fusion.groups)
    steps.push_back(lower_group(tape, values, group, plan.guards));
  if (tape.fusion() == Fusion::On) fuse_around_anchors(tape, values, steps, plan.guards);
  print_steps("vertical fusion", tape, steps);

  plan.steps.reserve(steps.size());
  for (const int index : choose_order(tape, values, steps))
    plan.steps.push_back(std::move(steps[index]));
  if (tape.fusion() == Fusion::On) fuse_horizontally(tape, values, plan.steps, plan.guards);
  print_steps("scheduling and horizontal fusion", tape, plan.steps);
  analyze_liveness(tape, values, fusion, plan);
  return made;
}

}  // namespace ferrule::detail
