// Joining the other processes through MPI and through NCCL, and leaving them.
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <string_view>

#include "base/launcher.h"
#include "distributed/communicator.h"

namespace ferrule::detail {

struct EngineStatus {
  bool is_available;
  std::string text;  ///< Its version and file, or why it cannot be used and what to install.
};

EngineStatus mpi_status();
/// All the processes of the launcher. It starts MPI, unless the program has. Call it once.
Communicator& join_mpi(const Launcher& launcher);
/// Waits for the other processes, and ends MPI if `join_mpi` started it.
void leave_mpi();
/// Has the launcher end every process. It returns if MPI is not running.
void abort_mpi(int status);

EngineStatus nccl_status();
/// The members of `others`, each with its own `device`.
Communicator& join_nccl(Communicator& others, DeviceId device);
/// With no MPI: the launcher's processes, who meet at MASTER_ADDR, or else this one alone.
Communicator& join_nccl(const std::optional<Launcher>& launcher, DeviceId device);
void leave_nccl();

/// How long to wait for processes that an engine cannot tell from dead ones.
std::chrono::seconds timeout();
inline constexpr const char* timeout_variable = "FERRULE_DISTRIBUTED_TIMEOUT";

/// For a failure that no caller can be told of, and that would leave other processes waiting.
[[noreturn]] void end_job(std::string_view reason, int status = 1);

}  // namespace ferrule::detail
