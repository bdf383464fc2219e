#include "base/launcher.h"

#include <array>

#include "base/environment.h"
#include "base/text.h"

namespace ferrule::detail {
namespace {

struct Variables {
  LauncherKind kind;
  const char* size;
  const char* rank;
  const char* local_rank;
  const char* local_size;  ///< Null for Slurm, which gives each process its own processors.
};

constexpr Variables torchrun{LauncherKind::Torchrun, "WORLD_SIZE", "RANK", "LOCAL_RANK",
                             "LOCAL_WORLD_SIZE"};
constexpr Variables slurm{LauncherKind::Slurm, "SLURM_STEP_NUM_TASKS", "SLURM_PROCID",
                          "SLURM_LOCALID", nullptr};
constexpr Variables hydra{LauncherKind::Hydra, "PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID",
                          "MPI_LOCALNRANKS"};
constexpr Variables open_mpi{LauncherKind::OpenMpi, "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK",
                             "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"};

std::optional<int> read_count(const char* name) {
  const std::string text = environment_text(name).value_or("");
  const std::optional<int> value = parse_integer<int>(trim(text));
  return value >= 0 ? value : std::nullopt;
}

std::optional<Launcher> read(const Variables& names) {
  const int size = read_count(names.size).value_or(1);
  if (size <= 1) return std::nullopt;
  const std::optional<int> rank = read_count(names.rank);
  return Launcher{names.kind,
                  names.size,
                  size,
                  rank < size ? rank : std::nullopt,
                  read_count(names.local_rank).value_or(0),
                  names.local_size != nullptr ? read_count(names.local_size).value_or(1) : 1};
}

}  // namespace

// Launchers nest, and the innermost counts: mpirun starts its daemons with srun, and either may
// start torchrun. But scripts also set torchrun's variables by hand, beside those of a launcher.
std::optional<Launcher> find_launcher() {
  if (environment_text("TORCHELASTIC_RUN_ID")) return read(torchrun);
  if (environment_text(open_mpi.size)) return read(open_mpi);
  if (environment_text(hydra.local_rank)) return read(hydra);
  for (const Variables& names : std::array{slurm, hydra, torchrun}) {
    if (std::optional<Launcher> launcher = read(names)) return launcher;
  }
  return std::nullopt;
}

}  // namespace ferrule::detail
