// The submodule `distributed`, for a program that runs as one process.
#include <nanobind/stl/string.h>

#include <cstdlib>
#include <string>

#include "bindings.h"
#include "ferrule/error.h"

namespace ferrule::python {
namespace {

struct Group {};
using OptionalGroup = std::optional<Group>;

constexpr const char* no_engine =
    "this ferrule cannot join processes, so every group has one member.";

Group init(bool strict, const std::string& /*backend*/) {
  if (strict) throw BackendError(std::string("distributed.init: ") + no_engine);
  // Each process would otherwise do all the work, and believe itself to be rank 0.
  for (const char* name :
       {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "WORLD_SIZE"}) {
    const char* size = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): the GIL is held.
    if (size != nullptr && std::strtol(size, nullptr, 10) > 1)
      throw BackendError(std::string("distributed.init: ") + name +
                         " asks for several processes, but " + no_engine);
  }
  return {};
}

[[noreturn]] Array refuse_peer() {
  throw InvalidArgument("A group of one member has no other to send to or receive from.");
}

}  // namespace

void bind_distributed(nb::module_& core) {
  nb::module_ m =
      core.def_submodule("distributed", "MLX's collectives, for a group of one process.");
  nb::class_<Group>(m, "Group", "The processes that a collective is among.")
      .def(
          "rank", [](const Group&) { return 0; }, "This process's number in the group.")
      .def(
          "size", [](const Group&) { return 1; }, "How many members it has.")
      .def(
          "split", [](const Group& group, int, int) { return group; }, "color"_a, "key"_a = -1,
          "The members that give the same color.");
  m.def(
      "is_available", [](const std::string&) { return false; }, "backend"_a = "any",
      "Whether a group can have several members.");
  m.def("init", &init, "strict"_a = false, "backend"_a = "any",
        "The group of all processes. It raises with `strict`, and under a launcher that has "
        "started several.");
  for (const char* name : {"all_sum", "all_max", "all_min", "all_gather", "sum_scatter"}) {
    m.def(
        name, [](const Array& x, const OptionalGroup&, StreamArgument) { return x; }, "x"_a,
        nb::kw_only(), "group"_a = nb::none(), stream_keyword(),
        "A collective, which for one member gives its input.");
  }
  for (const auto& [name, peer] : {std::pair{"send", "dst"}, {"recv_like", "src"}}) {
    m.def(
        name, [](const Array&, int, const OptionalGroup&, StreamArgument) { return refuse_peer(); },
        "x"_a, nb::arg(peer), nb::kw_only(), "group"_a = nb::none(), stream_keyword(),
        "An exchange with another member, which a group of one refuses.");
  }
}

}  // namespace ferrule::python
