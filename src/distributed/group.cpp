// Making groups: which engines serve, and what happens when the process ends.
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>

#include "base/environment.h"
#include "distributed/engines.h"
#include "ferrule/device.h"
#include "ferrule/distributed.h"
#include "ops/checks.h"
#include "runtime/queue/queue.h"

namespace ferrule::detail {
namespace {

constexpr std::string_view init_name = "distributed.init";

struct World {
  std::mutex mutex;
  Membership all;
  /// What "any" gives from now on.
  std::optional<distributed::Group> first;
  std::atomic<pid_t> process{0};  ///< The one that has yet to leave. A child of fork never joined.
  std::atomic<int> rank{0};
  std::atomic<bool> has_others{false};
};

World& world() {
  static auto* const instance = new World;  // It is used at exit.
  return *instance;
}

void leave(int status) {
  if (world().process.exchange(0) != getpid()) return;
  // The others may be waiting for this process, so it must not wait for them.
  if (status != 0 && world().has_others) end_job(fmt::format("its status is {}.", status), status);
  try {
    Queue::settle_all();
    leave_mpi();
    leave_nccl();
  } catch (const std::exception& error) {
    end_job(error.what());
  }
}

/// Exit handlers run latest first, so it is called after each engine has registered its own.
void leave_at_exit(const Communicator& joined) {
  world().process = getpid();
  world().rank = joined.rank;
  world().has_others = joined.size > 1;
#ifdef __GLIBC__
  on_exit([](int status, void* /*nothing*/) { leave(status & 0xff); }, nullptr);
#else
  std::atexit([] { leave(0); });  // A failed process is then noticed as one that ended early.
#endif
}

EngineStatus status_of(std::string_view backend) {
  if (backend == "mpi") return mpi_status();
  if (backend == "nccl") return nccl_status();
  return {false, "ferrule has only the back ends mpi and nccl"};
}

[[noreturn]] void refuse_without_engine(std::string_view backend, std::string_view need) {
  if (backend != "any")
    refuse<BackendError>(init_name, "{} {}: {}.", need, backend, status_of(backend).text);
  refuse<BackendError>(init_name, "{} MPI or NCCL. MPI: {}. NCCL: {}.", need, mpi_status().text,
                       nccl_status().text);
}

/// A process whose default device is the CPU may still ask for NCCL.
DeviceId gpu_for_nccl() {
  return default_device().type == DeviceType::Gpu ? default_device() : distributed::local_gpu();
}

void agree_on_checks(Communicator& others) {
  const std::string flags = others.gather_on_host(init_name, debug_enabled() ? "1" : "0");
  world().all.checks = flags.find('1') != std::string::npos;
}

/// Whether every member offers a GPU, and none the same as another: NCCL refuses that.
bool have_own_gpus(Communicator& others, bool offers) {
  constexpr std::size_t width = 64;
  const std::string none(width, ' ');
  const std::string own = offers ? Device::get(gpu_for_nccl()).info().uuid + none : none;
  const std::string all = others.gather_on_host(init_name, own.substr(0, width));
  std::set<std::string> seen{none};
  for (std::size_t start = 0; start < all.size(); start += width) {
    if (!seen.insert(all.substr(start, width)).second) return false;
  }
  return true;
}

void join_through_mpi(const Launcher& launcher, std::string_view backend) {
  Membership& all = world().all;
  if (all.mpi == nullptr) {
    static_cast<void>(Device::cpu());  // Its exit handler must come before ours.
    static_cast<void>(Device::get(default_device()));
    all.mpi = &join_mpi(launcher);
    leave_at_exit(*all.mpi);
    agree_on_checks(*all.mpi);
  }
  if (backend == "mpi" || all.nccl != nullptr) return;
  Device::cpu().drain();
  const bool wants = backend == "nccl" || default_device().type == DeviceType::Gpu;
  if (have_own_gpus(*all.mpi, wants && nccl_status().is_available)) {
    all.nccl = &join_nccl(*all.mpi, gpu_for_nccl());
    leave_at_exit(*all.nccl);
  } else if (backend == "nccl") {
    refuse<BackendError>(init_name,
                         "NCCL needs a GPU for each process, but some share one or have none. "
                         "Start fewer on each machine, or use backend=\"mpi\".");
  }
}

void join_through_nccl(const std::optional<Launcher>& launcher) {
  Membership& all = world().all;
  if (all.nccl != nullptr) return;
  if (launcher && !launcher->rank) {
    refuse<BackendError>(init_name, "{} is {}, but this process was given no rank below that.",
                         launcher->size_variable, launcher->size);
  }
  all.nccl = &join_nccl(launcher, gpu_for_nccl());
  leave_at_exit(*all.nccl);
  agree_on_checks(*all.nccl);
}

/// Each process would do all the work and believe itself to be rank 0, so having no engine is an
/// error even without `strict`.
void join(const Launcher& launcher, std::string_view backend) {
  if (!world().first) world().rank = launcher.rank.value_or(0);
  const std::string need = fmt::format("{} is {}, and to join those processes it needs",
                                       launcher.size_variable, launcher.size);
  if (backend != "any" && !status_of(backend).is_available) refuse_without_engine(backend, need);
  const bool may_use_nccl = backend != "mpi";
  if (launcher.kind == LauncherKind::Torchrun) {
    if (may_use_nccl && nccl_status().is_available) return join_through_nccl(launcher);
    refuse<BackendError>(init_name,
                         "{} NCCL, since MPI joins only what mpirun or srun has started. NCCL: {}.",
                         need, nccl_status().text);
  }
  // Many clusters have no MPI that works under srun. Their scripts set MASTER_ADDR.
  const bool has_address = environment_text("MASTER_ADDR").has_value();
  const bool avoids_mpi = launcher.kind == LauncherKind::Slurm || !mpi_status().is_available;
  if (may_use_nccl && has_address && avoids_mpi && world().all.mpi == nullptr &&
      nccl_status().is_available)
    return join_through_nccl(launcher);
  if (!mpi_status().is_available) refuse_without_engine("mpi", need);
  join_through_mpi(launcher, backend);
}

}  // namespace

std::chrono::seconds timeout() {
  return std::chrono::seconds(environment_integer(timeout_variable, 1, INT32_MAX).value_or(600));
}

void end_job(std::string_view reason, int status) {
  std::fflush(nullptr);
  std::fputs(
      fmt::format("ferrule: rank {} ends the job: {}\n", world().rank.load(), reason).c_str(),
      stderr);
  abort_mpi(status);
  std::_Exit(status);
}

}  // namespace ferrule::detail

namespace ferrule::distributed {

using namespace detail;

int Group::rank() const noexcept { return membership_ ? membership_->for_device(cpu).rank : 0; }
int Group::size() const noexcept { return membership_ ? membership_->for_device(cpu).size : 1; }

std::string_view Group::backend() const {
  if (!membership_) return "none";
  return &membership_->for_device(default_device()) == membership_->mpi ? "mpi" : "nccl";
}

Group Group::split(int color, int key) const {
  if (color < 0) refuse("split", "the color is {}, but must not be negative.", color);
  if (!membership_) return {};
  auto part = std::make_shared<Membership>(*membership_);
  for (Communicator** communicator : {&part->mpi, &part->nccl}) {
    if (*communicator == nullptr) continue;
    Device::get((*communicator)->device).drain();
    *communicator = &(*communicator)->split(color, key < 0 ? rank() : key);
  }
  return Group(std::move(part));
}

bool is_available(std::string_view backend) {
  if (backend == "any") return is_available("mpi") || is_available("nccl");
  return status_of(backend).is_available;
}

std::string describe_backend(std::string_view backend) { return status_of(backend).text; }

Group init(bool strict, std::string_view backend) {
  // The last two are MLX's own.
  if (!std::set<std::string_view>{"any", "mpi", "nccl", "ring", "jaccl"}.contains(backend))
    refuse(init_name, "the backend is '{}', but must be 'any', 'mpi' or 'nccl'.", backend);
  const std::lock_guard lock(world().mutex);
  if (backend == "any" && world().first) return *world().first;
  if (const std::optional<Launcher> launcher = find_launcher()) {
    if (backend == "ring") backend = "mpi";  // What `mlx.launch` starts by default.
    join(*launcher, backend);
  } else if (backend == "nccl" && is_available(backend)) {
    join_through_nccl(std::nullopt);
  } else {
    if (strict && !is_available(backend)) refuse_without_engine(backend, "with strict it needs");
    return {};
  }
  auto membership = std::make_shared<Membership>(world().all);
  if (backend == "mpi") membership->nccl = nullptr;
  const Group group(std::move(membership));
  if (!world().first) world().first = group;
  return group;
}

DeviceId local_gpu() {
  const std::optional<Launcher> launcher = find_launcher();
  const bool has_choice = launcher && launcher->local_rank != 0 && ferrule::is_available(gpu);
  return has_choice ? parse_device("gpu") : gpu;
}

}  // namespace ferrule::distributed
