#include "gil.h"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "ferrule/error.h"

namespace ferrule::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

constexpr std::chrono::seconds fork_patience{10};
constexpr std::chrono::seconds exit_patience{5};

std::atomic<int> calls{0};  ///< Of all threads. A callback into Python may nest them.
std::atomic<int> forks{0};  ///< Those that are about to happen.
bool lacks_a_thread = false;

struct ThreadState {
  int calls = 0;
  PyThreadState* released = nullptr;  ///< By the innermost of those calls.
  bool is_forking = false;
  bool forks_alone = false;
};
thread_local ThreadState own;

/// It polls, as a lock of its own would have to survive the fork too.
template <typename Condition>
bool wait_for(std::chrono::seconds patience, const Condition& holds) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (!holds()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  return true;
}

bool is_alone() { return calls == own.calls; }

void begin_call() {
  ++calls;
  for (bool is_patient = true; is_patient && forks != 0 && own.calls == 0 && !own.is_forking;) {
    --calls;
    is_patient = wait_for(2 * fork_patience, [] { return forks == 0; });
    ++calls;
  }
  ++own.calls;
}

/// `call` is of Python's C interface, and so throws nothing. See Note [Daemon threads].
template <typename Call>
[[gnu::noinline]] auto sleeping_if_ended(const Call& call) {
  struct Sleeper {
    bool unwinding = true;
    ~Sleeper() {
      if (!unwinding) return;
      calls -= own.calls;  // They will never return, so the exit need not wait.
      for (;;) ::pause();
    }
  } sleeper;
  const auto result = call();
  sleeper.unwinding = false;
  return result;
}

void reacquire(PyThreadState* state) {
  sleeping_if_ended([&] { return PyEval_RestoreThread(state), true; });
}

/// Before Python 3.12 it is that of whichever thread has the GIL.
const PyThreadState* running_state() {
#if PY_VERSION_HEX >= 0x030D0000
  return PyThreadState_GetUnchecked();
#else
  return _PyThreadState_UncheckedGet();
#endif
}

/// Whether this thread is in a call without the GIL, and no callback has taken it since.
bool has_let_go() { return own.released != nullptr && own.released != running_state(); }

PyObject* call_first(PyObject* /*self*/, PyObject* const* arguments, Py_ssize_t count,
                     PyObject* names) {
  return sleeping_if_ended(
      [&] { return PyObject_Vectorcall(arguments[0], arguments + 1, count - 1, names); });
}

void before_fork() {
  own.is_forking = true;
  ++forks;
  own.forks_alone = is_alone();
  if (own.forks_alone) return;
  PyThreadState* const state = PyEval_SaveThread();
  own.forks_alone = wait_for(fork_patience, is_alone);
  reacquire(state);
}

void after_fork_in_parent() {
  own.is_forking = false;
  --forks;
}

void after_fork_in_child() {
  own.is_forking = false;
  forks = 0;
  calls = own.calls;
  lacks_a_thread = lacks_a_thread || !own.forks_alone;
}

}  // namespace

ReleasedGil::ReleasedGil() : outer_state_(own.released) {
  if (lacks_a_thread) {
    throw BackendError(
        "ferrule cannot be used in this process: it was forked while another thread was in a long "
        "call of ferrule. Fork before that call, or use the 'spawn' start method.");
  }
  own.released = PyEval_SaveThread();
  begin_call();
}

ReleasedGil::~ReleasedGil() {
  --own.calls;
  --calls;
  reacquire(std::exchange(own.released, outer_state_));
}

HeldGil::HeldGil() {
  if (has_let_go()) {
    reacquire(own.released);
  } else {
    ensured_ = sleeping_if_ended([] { return PyGILState_Ensure(); });
  }
}

HeldGil::~HeldGil() {
  if (ensured_) {
    PyGILState_Release(*ensured_);
  } else {
    PyEval_SaveThread();
  }
}

bool holds_gil() {
  const PyThreadState* const running = running_state();
  return running != nullptr &&
         running == (own.released != nullptr ? own.released : PyGILState_GetThisThreadState());
}

nb::handle guarded_caller() {
  static PyMethodDef method{"call",
                            reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_first)),
                            METH_FASTCALL | METH_KEYWORDS, nullptr};
  static const nb::handle caller = PyCFunction_New(&method, nullptr);
  return caller;
}

void guard_fork_and_exit() {
  guarded_caller();  // Made now, while no other thread can ask for it.
  nb::module_::import_("os").attr("register_at_fork")(
      "before"_a = nb::cpp_function(before_fork),
      "after_in_parent"_a = nb::cpp_function(after_fork_in_parent),
      "after_in_child"_a = nb::cpp_function(after_fork_in_child));
  // By then no other thread can get the GIL, and so none can begin a call.
  Py_AtExit([] { wait_for(exit_patience, is_alone); });
}

}  // namespace ferrule::python
