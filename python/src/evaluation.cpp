// Evaluating, waiting, and MLX's names for the memory functions.
#include "ferrule/eval.h"
#include "ferrule/memory.h"
#include "transforms/trees.h"

namespace ferrule::python {
namespace {

template <void (*Evaluate)(std::span<const Array>)>
void evaluate_trees(const nb::args& trees) {
  const Arrays arrays = arrays_in(trees);
  const ReleasedGil released;
  Evaluate(arrays);
}

unsigned long main_thread = 0;

/// Python's handlers may evaluate arrays, so they run only once the eval has unwound.
constexpr Interruption keyboard{[] {
                                  if (PyThread_get_thread_ident() != main_thread) return false;
                                  const HeldGil held;
                                  if (PyOS_InterruptOccurred() == 0) return false;
                                  PyErr_SetInterrupt();  // Asking has cleared it.
                                  return true;
                                },
                                [] {
                                  const HeldGil held;
                                  if (PyErr_CheckSignals() != 0) throw nb::python_error();
                                }};

}  // namespace

void bind_memory_names(nb::module_& m) {
  const nb::call_guard<ReleasedGil> waits;
  m.def(
      "get_active_memory", [] { return memory::active_memory(); },
      "The bytes that arrays hold on the default device, mapped files included and the cache not.");
  m.def(
      "get_peak_memory", [] { return memory::peak_memory(); },
      "The highest `get_active_memory()` since the start or the last reset.");
  m.def(
      "get_cache_memory", [] { return memory::cache_memory(); },
      "The freed bytes that are kept for reuse.");
  m.def(
      "reset_peak_memory", [] { memory::reset_peak_memory(); },
      "Sets the peak to the current use.");
  m.def(
      "clear_cache", [] { memory::clear_cache(); }, waits,
      "Gives the cached memory back to the system.");
  m.def(
      "set_memory_limit",
      [](std::size_t limit, bool relaxed) { return memory::set_memory_limit(limit, relaxed); },
      "limit"_a, "relaxed"_a = false, waits,
      "Sets the most bytes that the default device may hold, and returns the previous limit.\n\n"
      "Work that cannot be made to fit raises `OutOfMemory`, or with `relaxed` goes past the "
      "limit. Nothing lifts a limit that the command line or the environment has set.");
  m.def(
      "set_cache_limit", [](std::size_t limit) { return memory::set_cache_limit(limit); },
      "limit"_a, waits,
      "Sets the most freed bytes to keep, and returns the previous limit. 0 turns the cache off.");
  m.def(
      "set_wired_limit", [](std::size_t limit) { return memory::set_wired_limit(limit); },
      "limit"_a, waits,
      "Sets how many bytes of arrays to keep resident, and returns the previous limit.");
}

void bind_evaluation(nb::module_& m) {
  main_thread = nb::cast<unsigned long>(
      nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  set_interruption(&keyboard);
  m.def("eval", &evaluate_trees<eval>, nb::sig("def eval(*args: object) -> None"),
        "Computes the arrays, also those within lists, tuples and dicts, and waits for them.");
  m.def("async_eval", &evaluate_trees<async_eval>, nb::sig("def async_eval(*args: object) -> None"),
        "As `eval`, but returns once the work is queued. A later failure is raised by whatever "
        "waits.");
  m.def(
      "synchronize",
      [](StreamArgument s) {
        const StreamOrDevice where = s;
        const ReleasedGil released;
        synchronize(where);
      },
      stream_keyword(), "Waits for all the work that is queued on a stream's device.");
  bind_memory_names(m);
  m.def(
      "get_memory_limit", [] { return memory::stats().memory_limit; },
      nb::call_guard<ReleasedGil>(), "The most bytes that the default device may hold.");
  m.def(
      "get_array_buffer_size",
      [](const nb::args& trees) { return memory::storage_size(arrays_in(trees)); },
      "The bytes of the buffers that these evaluated arrays, or trees of them, lie in. Each buffer "
      "counts once.");
}

}  // namespace ferrule::python
