// Which variant a launch gets, and how threads are shared out. Neither needs a GPU.
#include <doctest/doctest.h>

#include <algorithm>

#include "gpu/programs.h"
#include "kernels/gpu/reduce/teams.h"

namespace ferrule::detail::testing {

TEST_CASE("gpu variants: the layout picks the form") {
  const ProgramTraits add = sum_of_two(Dtype::Float32);
  const FusedVariant broadcast = variant_for(add, {9, 64}, 0, {{64, 1}, {1, 0}, {64, 1}});
  CHECK(broadcast.form == FusedForm::Elements);
  CHECK(broadcast.access[1] == OperandAccess::Same);
  const FusedVariant turned = variant_for(add, {64, 64}, 0, {{1, 64}, {64, 1}, {64, 1}});
  CHECK(turned.form == FusedForm::Tiles);
  CHECK(turned.access[0] == OperandAccess::Transposed);
  CHECK(variant_for(add, {64, 64}, 0, {{1, 64}, {1, 64}, {1, 64}}).form == FusedForm::Elements);

  const ProgramTraits sum = row_sum(Dtype::Float32);
  CHECK(variant_for(sum, {64, 32}, 1, {{32, 1}, {1, 0}}).form == FusedForm::Rows);
  CHECK(variant_for(sum, {64, 32}, 1, {{1, 64}, {1, 0}}).form == FusedForm::Columns);
}

TEST_CASE("gpu variants: offsets are wide if a count or a reach needs it") {
  const ProgramTraits add = sum_of_two(Dtype::UInt8);
  constexpr std::int64_t far = std::int64_t{1} << 31;
  CHECK(variant_for(add, {1 << 30}, 0, {{1}, {1}, {1}}).width == OffsetWidth::Narrow);
  CHECK(variant_for(add, {far}, 0, {{1}, {1}, {1}}).width == OffsetWidth::Wide);
  CHECK(variant_for(add, {2}, 0, {{1}, {-far}, {1}}).width == OffsetWidth::Wide);
}

TEST_CASE("gpu variants: a few rows share one, until they outgrow the registers") {
  const ProgramTraits traits = softmax(Dtype::BFloat16);
  const auto key = [&](std::int64_t length) {
    return variant_for(traits, {32, length}, 1, {{length, 1}, {length, 1}}).key();
  };
  for (const int length : {2, 7, 8, 33, 1024, 4097, 16384}) CHECK(key(length) == key(5));
  CHECK(key(1 << 20) == key(1 << 15));
}

TEST_CASE("gpu variants: many short or odd lines get forms of their own") {
  const ProgramTraits add = sum_of_two(Dtype::Float32);
  const FusedVariant biased = variant_for(add, {9000, 3}, 0, {{3, 1}, {0, 1}, {3, 1}});
  CHECK(biased.folded_axes == 2);
  CHECK(biased.access[0] == OperandAccess::Adjacent);
  CHECK(variant_for(add, {3, 9000}, 0, {{1, 3}, {9000, 1}, {9000, 1}}).lane_axis == 1);

  const ProgramTraits sum = row_sum(Dtype::Float32);
  CHECK(variant_for(sum, {9000, 3}, 1, {{3, 1}, {1, 0}}).form == FusedForm::ShortRows);
  CHECK(variant_for(sum, {900, 1001}, 1, {{1001, 1}, {1, 0}}).form == FusedForm::OddRows);
  const FusedVariant groups = variant_for(sum, {32, 4096, 10}, 2, {{10, 320, 1}, {1, 0, 0}});
  CHECK(groups.form == FusedForm::Columns);
  CHECK(groups.folded_axes == 2);
}

TEST_CASE("gpu variants: a later pass runs only what is new, unless its chunk is fresh") {
  const ProgramTraits traits = softmax(Dtype::Float32);  // load max subtract exp sum divide store
  CHECK(traits.passes == 3);
  CHECK(traits.steps(1, false) == std::vector{2, 3, 4});
  CHECK(traits.steps(2, false) == std::vector{5, 6});
  CHECK(traits.steps(2, true) == std::vector{0, 2, 3, 5, 6});
}

TEST_CASE("gpu teams: a plan covers its rows with threadgroups that kernels can combine") {
  for (const Along direction : {Along::X, Along::Y}) {
    for (const std::int64_t rows : {1, 2, 3, 33, 1000, 1 << 20}) {
      for (const std::int64_t length : {1, 2, 5, 31, 100, 4097, 1 << 28}) {
        for (const bool may_split : {false, true}) {
          const TeamGrid plan = plan_teams({direction, rows, length, 4, 256, may_split}, 132);
          const bool along_x = direction == Along::X;
          const std::int64_t members = along_x ? plan.group.x : plan.group.y;
          const std::int64_t teams = along_x ? plan.group.y : plan.group.x;
          INFO(rows, " rows of ", length, ": ", teams, " teams of ", members);
          CHECK(members * teams % warp_threads == 0);
          CHECK(members * teams <= 256);
          CHECK(
              (along_x ? members % 32 == 0 || 32 % members == 0 : members == 1 || 32 % teams == 0));
          CHECK(plan.grid.x * teams >= rows);
          CHECK(plan.grid.y * plan.split.span >= length);
          CHECK(plan.grid.y <= (may_split ? 65535 : 1));
        }
      }
    }
  }
}

}  // namespace ferrule::detail::testing
