#include "distributed/mpi_api.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <sstream>

#include "base/environment.h"
#include "base/launcher.h"
#include "runtime/process/shared_library.h"

namespace ferrule::detail {
namespace {

namespace fs = std::filesystem;

struct TypeRow {
  Dtype dtype;
  const char* in_open_mpi;
  MpiApi::Handle in_mpich;
};

constexpr std::array type_rows{
    TypeRow{Dtype::UInt8, "ompi_mpi_uint8_t", 0x4c00013b},
    TypeRow{Dtype::UInt32, "ompi_mpi_uint32_t", 0x4c00043d},
    TypeRow{Dtype::UInt64, "ompi_mpi_uint64_t", 0x4c00083e},
    TypeRow{Dtype::Int8, "ompi_mpi_int8_t", 0x4c000137},
    TypeRow{Dtype::Int32, "ompi_mpi_int32_t", 0x4c000439},
    TypeRow{Dtype::Int64, "ompi_mpi_int64_t", 0x4c00083a},
    TypeRow{Dtype::Float16, "ompi_mpi_uint16_t", 0x4c00023c},
    TypeRow{Dtype::BFloat16, "ompi_mpi_uint16_t", 0x4c00023c},
    TypeRow{Dtype::Float32, "ompi_mpi_float", 0x4c00040a},
    TypeRow{Dtype::Float64, "ompi_mpi_double", 0x4c00080b},
};

/// Each family's library works only under its own launcher, or under Slurm.
std::vector<std::string> file_names() {
  const std::optional<Launcher> launcher = find_launcher();
  std::vector<std::string> names;
  const auto add = [&](std::string_view stem, int major) {
#ifdef __APPLE__
    names.push_back(fmt::format("lib{}.{}.dylib", stem, major));
#else
    names.push_back(fmt::format("lib{}.so.{}", stem, major));
#endif
  };
  if (!launcher || launcher->kind != LauncherKind::Hydra) add("mpi", 40);
  if (!launcher || launcher->kind != LauncherKind::OpenMpi) {
    add("mpi", 12);
    add("mpich", 12);
  }
  return names;
}

/// The process that started this one, which is the launcher or its daemon, and mpiexec.
std::vector<fs::path> launcher_programs() {
  std::vector<fs::path> programs{fmt::format("/proc/{}/exe", getppid())};
  std::istringstream folders(environment_text("PATH").value_or(""));
  for (std::string folder; std::getline(folders, folder, ':');) {
    const fs::path program = fs::path(folder) / "mpiexec";
    if (program.is_relative() || access(program.c_str(), X_OK) != 0) continue;
    programs.push_back(program);
    break;
  }
  return programs;
}

/// A library that the program has loaded comes first, and then one that was installed with the
/// launcher: Conda, Homebrew and pip put theirs where the dynamic loader does not look.
std::vector<std::string> library_names() {
  if (const auto chosen = environment_text("FERRULE_MPI_LIBRARY")) return {*chosen};
  std::vector<std::string> names = file_names();
  for (const std::string& name : names) {
    if (dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD) != nullptr) return {name};
  }
  for (const fs::path& program : launcher_programs()) {
    std::error_code ignored;
    const fs::path folder = fs::canonical(program, ignored).parent_path().parent_path() / "lib";
    for (const std::string& name : names) {
      if (folder.is_absolute() && fs::exists(folder / name, ignored)) return {folder / name};
    }
  }
  return names;
}

/// "Open MPI v4.1.4", "MPICH Version: 4.2.3".
std::string read_version(const SharedLibrary& library) {
  int (*get_version)(char*, int*) = nullptr;
  library.bind(get_version, "MPI_Get_library_version");
  std::array<char, 8192 + 1> text{};  // The larger MPI_MAX_LIBRARY_VERSION_STRING.
  int length = 0;
  get_version(text.data(), &length);
  const std::string whole = text.data();
  std::istringstream words(whole.substr(0, whole.find_first_of(",\n")));
  std::string version;
  for (std::string word; words >> word;) version += (version.empty() ? "" : " ") + word;
  return version;
}

}  // namespace

MpiApi::MpiApi() {
  const SharedLibrary library(library_names());
  void* found = nullptr;
  library.bind_if_present(found, "MPI_Init_thread");
  if (found == nullptr) throw BackendError(library_names().front() + " is no MPI library");
  path = library.path("MPI_Init_thread");
  version = read_version(library);

  library.bind_if_present(found, "ompi_mpi_comm_world");
  const bool is_open_mpi = found != nullptr;
  const auto handle = [&](const char* in_open_mpi, Handle in_mpich) {
    if (!is_open_mpi) return in_mpich;
    library.bind(found, in_open_mpi);
    // A program that links to Open MPI has copies of these objects, and the library uses those.
    void* copy = dlsym(RTLD_DEFAULT, in_open_mpi);
    return reinterpret_cast<Handle>(copy != nullptr ? copy : found);
  };
  world = handle("ompi_mpi_comm_world", 0x44000000);
  self = handle("ompi_mpi_comm_self", 0x44000001);
  sum = handle("ompi_mpi_op_sum", 0x58000003);
  errors_return = handle("ompi_mpi_errors_return", 0x54000001);
  for (const TypeRow& row : type_rows)
    types[static_cast<std::size_t>(row.dtype)] = handle(row.in_open_mpi, row.in_mpich);
  in_place = reinterpret_cast<void*>(std::intptr_t{is_open_mpi ? 1 : -1});
  any_source = is_open_mpi ? -1 : -2;

  library.bind(init_thread, "MPI_Init_thread");
  library.bind(query_thread, "MPI_Query_thread");
  library.bind(initialized, "MPI_Initialized");
  library.bind(finalized, "MPI_Finalized");
  library.bind(finalize, "MPI_Finalize");
  library.bind(abort, "MPI_Abort");
  library.bind(error_string, "MPI_Error_string");
  library.bind(create_key, "MPI_Comm_create_keyval");
  library.bind(set_attribute, "MPI_Comm_set_attr");
  library.bind(set_error_handler, "MPI_Comm_set_errhandler");
  library.bind(create_op, "MPI_Op_create");
  library.bind(duplicate, "MPI_Comm_dup");
  library.bind(split, "MPI_Comm_split");
  library.bind(rank, "MPI_Comm_rank");
  library.bind(size, "MPI_Comm_size");
  library.bind(all_reduce, "MPI_Allreduce");
  library.bind(reduce, "MPI_Reduce");
  library.bind(reduce_scatter, "MPI_Reduce_scatter_block");
  library.bind(all_gather, "MPI_Allgather");
  library.bind(broadcast, "MPI_Bcast");
  library.bind(send, "MPI_Send");
  library.bind(receive, "MPI_Recv");
  library.bind(begin_barrier, "MPI_Ibarrier");
  library.bind(begin_all_reduce, "MPI_Iallreduce");
  library.bind(begin_reduce_scatter, "MPI_Ireduce_scatter_block");
  library.bind(begin_all_gather, "MPI_Iallgather");
  library.bind(begin_send, "MPI_Isend");
  library.bind(begin_synchronous_send, "MPI_Issend");
  library.bind(begin_receive, "MPI_Irecv");
  library.bind(test, "MPI_Test");
  library.bind(probe, "MPI_Iprobe");
}

}  // namespace ferrule::detail
