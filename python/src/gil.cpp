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

[[gnu::noinline]] void reacquire(PyThreadState* state) {
  // Before Python 3.14, a daemon thread that wants the GIL while the interpreter exits is ended by
  // unwinding its stack, and C++ frames turn that into an abort. It sleeps here instead.
  struct Sleeper {
    bool unwinding = true;
    ~Sleeper() {
      if (!unwinding) return;
      for (;;) ::pause();
    }
  } sleeper;
  PyEval_RestoreThread(state);
  sleeper.unwinding = false;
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

ReleasedGil::ReleasedGil() {
  if (lacks_a_thread) {
    throw BackendError(
        "ferrule cannot be used in this process: it was forked while another thread was in a long "
        "call of ferrule. Fork before that call, or use the 'spawn' start method.");
  }
  state_ = PyEval_SaveThread();
  begin_call();
}

ReleasedGil::~ReleasedGil() {
  --own.calls;
  --calls;
  reacquire(state_);
}

void guard_fork_and_exit() {
  nb::module_::import_("os").attr("register_at_fork")(
      "before"_a = nb::cpp_function(before_fork),
      "after_in_parent"_a = nb::cpp_function(after_fork_in_parent),
      "after_in_child"_a = nb::cpp_function(after_fork_in_child));
  // By then no other thread can get the GIL, and so none can begin a call.
  Py_AtExit([] { wait_for(exit_patience, is_alone); });
}

}  // namespace ferrule::python
