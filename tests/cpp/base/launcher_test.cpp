#include "base/launcher.h"

#include <doctest/doctest.h>

#include <cstdlib>
#include <map>
#include <string>

namespace ferrule::detail {
namespace {

using Variables = std::map<std::string, std::string>;

std::optional<Launcher> launcher_under(const Variables& variables) {
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
  const std::optional<Launcher> launcher = find_launcher();
  for (const auto& [name, value] : variables) unsetenv(name.c_str());
  return launcher;
}

Variables operator|(Variables first, Variables second) {
  first.merge(second);
  return first;
}

TEST_CASE("the innermost launcher gives the ranks") {
  const Variables slurm{
      {"SLURM_STEP_NUM_TASKS", "4"}, {"SLURM_PROCID", "3"}, {"SLURM_LOCALID", "1"}};
  const Variables pmi{{"PMI_SIZE", "6"}, {"PMI_RANK", "5"}};
  const Variables open_mpi{{"OMPI_COMM_WORLD_SIZE", "8"},
                           {"OMPI_COMM_WORLD_RANK", "6"},
                           {"OMPI_COMM_WORLD_LOCAL_RANK", "2"}};
  const Variables torch{{"WORLD_SIZE", "16"}, {"RANK", "15"}, {"LOCAL_RANK", "7"}};
  const struct {
    Variables variables;
    LauncherKind kind;
    int size, rank, local_rank;
  } cases[] = {
      {slurm | pmi | torch, LauncherKind::Slurm, 4, 3, 1},
      {slurm | open_mpi | torch, LauncherKind::OpenMpi, 8, 6, 2},
      {slurm | pmi | Variables{{"MPI_LOCALRANKID", "2"}}, LauncherKind::Hydra, 6, 5, 2},
      {torch, LauncherKind::Torchrun, 16, 15, 7},
      {slurm | torch | Variables{{"TORCHELASTIC_RUN_ID", "a"}}, LauncherKind::Torchrun, 16, 15, 7},
  };
  for (const auto& c : cases) {
    const Launcher found = launcher_under(c.variables).value();
    CHECK(found.kind == c.kind);
    CHECK(found.size == c.size);
    CHECK(found.rank == c.rank);
    CHECK(found.local_rank == c.local_rank);
  }
}

TEST_CASE("variables that mean something else make no launcher and no rank") {
  CHECK(!launcher_under({{"WORLD_SIZE", "1"}}));
  CHECK(!launcher_under({{"WORLD_SIZE", "large"}}));
  CHECK(!launcher_under({{"SLURM_NTASKS", "8"}}));  // A batch script, outside srun.
  CHECK(!launcher_under({{"WORLD_SIZE", "2"}, {"RANK", "2"}}).value().rank);
}

}  // namespace
}  // namespace ferrule::detail
