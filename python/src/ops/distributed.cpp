// The submodule `distributed`.
#include "ferrule/distributed.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace ferrule::python {
namespace {

using distributed::Group;
using distributed::OptionalGroup;

/// The first `init` waits for the other processes.
Group chosen(const OptionalGroup& group) {
  if (group) return *group;
  const ReleasedGil released;
  return distributed::init();
}

auto group_keyword() { return "group"_a = nb::none(); }

void bind_groups(nb::module_& m) {
  const nb::call_guard<ReleasedGil> waits;
  nb::class_<Group>(m, "Group", "The processes that a collective is among.")
      .def("rank", &Group::rank, "This process's number in the group.")
      .def("size", &Group::size, "How many members it has.")
      .def("backend", &Group::backend,
           "The engine for arrays of the default device: 'nccl', 'mpi' or 'none'.")
      .def("split", &Group::split, "color"_a, "key"_a = -1, waits,
           "The members that give the same color, in the order of their keys.\n\n"
           "A negative key stands for the rank. Every member must call it.")
      .def("__copy__", [](const Group& self) { return self; })
      .def(
          "__deepcopy__", [](const Group& self, nb::handle /*memo*/) { return self; }, "memo"_a)
      .def("__repr__", [](const Group& self) {
        return nb::str("Group(rank={}, size={}, backend='{}')")
            .format(self.rank(), self.size(), self.backend());
      });
  m.def("is_available", &distributed::is_available, "backend"_a = "any", waits,
        "Whether that engine could be used: 'mpi', 'nccl' or 'any'.");
  m.def("_describe_backend", &distributed::describe_backend, "backend"_a, waits,
        "The engine's version and file, or why it cannot be used.");
  m.def(
      "init",
      [](bool strict, std::string_view backend, nb::handle /*factory*/) {
        return distributed::init(strict, backend);
      },
      "strict"_a = false, "backend"_a = "any", nb::kw_only(), "all_gather_factory"_a = nb::none(),
      waits,
      "The group of all the processes that the launcher started, or of this one alone.\n\n"
      "It raises if there are several and no engine can join them, and with `strict` whenever "
      "there is no engine. 'any' is NCCL where each process has a GPU of its own, and otherwise "
      "MPI. `all_gather_factory` is for a back end that ferrule lacks, and is never called.");
}

template <Array (*Collective)(const Array&, const OptionalGroup&, StreamOrDevice)>
void def_collective(nb::module_& m, const char* name, const char* doc) {
  m.def(
      name,
      [](OperandArgument x, const OptionalGroup& group, StreamArgument s) {
        return Collective(x.array(), chosen(group), s);
      },
      "x"_a, nb::kw_only(), group_keyword(), stream_keyword(), doc);
}

template <Array (*Message)(const Array&, int, const OptionalGroup&, StreamOrDevice)>
void def_message(nb::module_& m, const char* name, const char* peer, const char* doc) {
  m.def(
      name,
      [](OperandArgument x, int rank, const OptionalGroup& group, StreamArgument s) {
        return Message(x.array(), rank, chosen(group), s);
      },
      "x"_a, nb::arg(peer), nb::kw_only(), group_keyword(), stream_keyword(), doc);
}

}  // namespace

void bind_distributed(nb::module_& core) {
  nb::module_ m = core.def_submodule("distributed", "Lazy ops among processes, on MPI and NCCL.");
  bind_groups(m);
  def_collective<distributed::all_sum>(m, "all_sum", "The sum of the members' arrays.");
  def_collective<distributed::all_max>(m, "all_max", "The maximum of the members' arrays.");
  def_collective<distributed::all_min>(m, "all_min", "The minimum of the members' arrays.");
  def_collective<distributed::all_gather>(m, "all_gather",
                                          "The members' arrays, joined along the first axis.");
  def_collective<distributed::sum_scatter>(
      m, "sum_scatter", "This member's part, along the first axis, of the sum of their arrays.");
  def_collective<distributed::sum_gradients>(m, "_sum_gradients",
                                             "`x`, with a gradient that is summed over the group.");
  m.def(
      "_all_sum_in_buckets",
      [](const Arrays& arrays, std::size_t bucket_bytes, const OptionalGroup& group,
         StreamArgument s) {
        return distributed::all_sum_in_buckets(arrays, bucket_bytes, chosen(group), s);
      },
      "arrays"_a, "bucket_bytes"_a, nb::kw_only(), group_keyword(), stream_keyword(),
      "`all_sum` of each array. A bucket travels while the arrays of later ones are computed.");
  def_message<distributed::send>(m, "send", "dst",
                                 "Gives `x`, and sends it to rank `dst` when that is evaluated.");
  def_message<distributed::recv_like>(
      m, "recv_like", "src", "What rank `src` sends, which has the shape and the dtype of `x`.");
  m.def(
      "recv",
      [](ShapeArgument shape, Dtype dtype, int source, const OptionalGroup& group,
         StreamArgument s) { return distributed::recv(shape, dtype, source, chosen(group), s); },
      "shape"_a, "dtype"_a, "src"_a, nb::kw_only(), group_keyword(), stream_keyword(),
      "What rank `src` sends. For a gradient to go back to it, use `recv_like`.");
}

}  // namespace ferrule::python
