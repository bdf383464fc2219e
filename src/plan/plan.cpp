// The passes that make a plan, in their order.
#include "plan/plan.h"

#include "kernels/kernel_set.h"
#include "plan/fusion/anchors.h"
#include "plan/fusion/horizontal.h"
#include "plan/fusion/lowering.h"
#include "plan/fusion/values.h"
#include "plan/fusion/vertical.h"
#include "plan/printing.h"
#include "plan/rewrite/cse.h"
#include "plan/schedule/liveness.h"
#include "plan/schedule/order.h"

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

RowsShape rows_shape(const Node& reduce, const Node& input) {
  const AxisMask axes = reduce.as<ReduceAttributes>().axes | input.unit_axes;
  RowsShape shape{reduce.size, input.size / reduce.size, 1, 1};
  int axis = static_cast<int>(input.shape.size()) - 1;
  for (; axis >= 0 && has_axis(axes, axis); --axis) shape.run *= input.shape[axis];
  if (shape.run == shape.length) return shape;
  for (; !has_axis(axes & ~input.unit_axes, axis); --axis) shape.interleaved *= input.shape[axis];
  return shape;
}

}  // namespace

bool Guard::evaluate(const Tape& tape) const {
  const Node& node = tape.node(entry);
  switch (test) {
    case Test::SameShape: return have_same_squeezed_shape(node, tape.node(other));
    case Test::SameValue:
      return node.shape == tape.node(other).shape &&
             (node.kind != Kind::Constant ||
              node.as<ConstantAttributes>().bits == tape.node(other).as<ConstantAttributes>().bits);
    case Test::WholeRows:
      return kernels_for(node.device).takes_whole_rows(rows_shape(node, tape.node(other)));
    case Test::Small: return node.size_bytes() <= most_bytes_of_small_step;
    case Test::Fusible: return anchor->is_fusible(tape);
    case Test::Viewable: break;
  }
  return follow(tape, node, path).has_value();
}

std::shared_ptr<const Plan> make_plan(const Tape& tape, Speculation speculation) {
  auto made = std::make_shared<Plan>();
  Plan& plan = *made;
  plan.original_of = find_originals(tape, speculation, plan.guards);
  print_tape("common subexpression elimination", tape, plan.original_of);

  const Values values(tape, plan.original_of);
  const FusionGroups fusion = fuse_vertically(tape, values);
  plan.guards.insert(plan.guards.end(), fusion.guards.begin(), fusion.guards.end());
  std::vector<Step> steps;
  steps.reserve(fusion.groups.size());
  for (const Group& group : fusion.groups) steps.push_back(lower_group(tape, values, group));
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
