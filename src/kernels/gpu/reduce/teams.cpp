#include "kernels/gpu/reduce/teams.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "base/sizes.h"
#include "ferrule/error.h"

namespace ferrule::detail {

namespace {

constexpr std::int64_t usual_group_threads = 256;

struct TeamShape {
  std::int64_t members;
  std::int64_t teams;  ///< In a threadgroup.
};

TeamShape shape_along_x(const TeamProblem& problem, std::int64_t device_threads) {
  // With few rows, time goes to latency, and more threads shorten it.
  const std::int64_t to_share_sectors = std::min<std::int64_t>(problem.length / 2, 4);
  const std::int64_t to_fill_device = std::max(device_threads / problem.rows, to_share_sectors);
  std::int64_t members =
      std::max(ceil_div(problem.length, problem.share), std::min(problem.length, to_fill_device));
  members = members < warp_threads ? power_of_two_from(members) : round_up(members, warp_threads);
  members = std::min(members, problem.max_threads);
  return {members, std::max<std::int64_t>(usual_group_threads / 2 / members, 1)};
}

TeamShape shape_along_y(const TeamProblem& problem, std::int64_t device_threads) {
  const std::int64_t threads = std::min(usual_group_threads, problem.max_threads);
  const std::int64_t wanted = power_of_two_from(ceil_div(problem.length, problem.share));
  if (wanted == 1) return {1, threads};
  std::int64_t teams = std::min(power_of_two_from(problem.rows), warp_threads);
  if (!problem.may_split)
    teams = std::min(teams, threads / std::min(wanted, most_holders_down_columns));
  while (!problem.may_split && teams > 4 && problem.rows / teams * threads < device_threads) {
    teams /= 2;
  }
  return {std::clamp(wanted, warp_threads / teams, threads / teams), teams};
}

}  // namespace

Size3 make_size(std::int64_t x, std::int64_t y) {
  if (x > std::numeric_limits<std::int32_t>::max()) {
    throw SizeOverflow(fmt::format("This op needs {} threadgroups, more than a GPU can run.", x));
  }
  return {static_cast<std::uint32_t>(x), static_cast<std::uint32_t>(y), 1};
}

shader::Split split_rows(std::int64_t length, std::int64_t parts, std::int64_t step) {
  const std::int64_t span = round_up(ceil_div(length, std::max<std::int64_t>(parts, 1)), step);
  if (span >= length) return {length, 1, shader::Phase::Whole};
  return {span, static_cast<int>(ceil_div(length, span)), shader::Phase::Parts};
}

TeamGrid plan_teams(const TeamProblem& problem, int compute_units) {
  const std::int64_t device_threads = compute_units * threads_per_unit;
  const bool along_x = problem.direction == Along::X;
  const TeamShape shape =
      along_x ? shape_along_x(problem, device_threads) : shape_along_y(problem, device_threads);
  const std::int64_t groups = ceil_div(problem.rows, shape.teams);
  const std::int64_t threads = groups * shape.teams * shape.members;

  constexpr std::int64_t waves = 4;  // So that the last, partly filled one matters little.
  const std::int64_t step = shape.members * problem.share;
  const std::int64_t rounds = problem.length / step;
  // A second dispatch costs about as much as a few rounds of loads.
  const bool splits = problem.may_split && threads < device_threads && rounds >= 4;
  // Hundreds of parts are alike enough to fill one wave, and more would be slow to merge.
  const std::int64_t wanted = std::min(waves * device_threads / threads,
                                       std::max<std::int64_t>(device_threads / threads, 64));
  // A part ends by combining its members' totals, so beyond one wave it must have more to do.
  const std::int64_t worthwhile = std::clamp(device_threads / threads, rounds / 4, rounds);
  const std::int64_t parts =
      splits ? std::min({wanted, worthwhile, most_partial_bytes / problem.bytes_per_part}) : 1;
  const shader::Split split = split_rows(problem.length, parts, step);
  return {make_size(groups, split.parts),
          along_x ? make_size(shape.members, shape.teams) : make_size(shape.teams, shape.members),
          split};
}

void dispatch_teams(Encoder& encoder, const Pipeline& pipeline, const TeamGrid& teams,
                    std::span<Arg> args, ParameterBlock& parameters, std::size_t bytes_per_part,
                    Work work) {
  const bool split = teams.split.phase == shader::Phase::Parts;
  Arg& partials = args[args.size() - 2];
  partials = split ? encoder.scratch(bytes_per_part * teams.split.parts).write()
                   : unused_argument(*args[0].buffer);
  args.back() = parameters.arg();
  encoder.commands().dispatch(pipeline, teams.grid, teams.group, args, work);
  if (!split) return;
  parameters.overwrite_first(
      shader::Split{teams.split.span, teams.split.parts, shader::Phase::Merge});
  encoder.commands().dispatch(pipeline, Size3{teams.grid.x}, teams.group, args);
}

}  // namespace ferrule::detail
