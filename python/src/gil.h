// Working without the GIL.
//
// Note [Calls without the GIL]
// A thread that has let go of the GIL may hold the library's locks, and use its static objects. A
// child of `fork` would wait for those locks for ever, and `exit` would destroy those objects. So
// both first wait for the other threads' calls to return, and a fork holds new ones back. A call
// may itself wait for the thread that forks or exits, so all this waiting has a bound. A child that
// was forked past that bound gets an error from every such call.
//
// Note [Daemon threads]
// Before Python 3.14, a daemon thread that wants the GIL while the interpreter exits is ended by
// unwinding its stack. C++ frames would then drop Python objects without the GIL, or abort. So
// wherever C++ takes the GIL or calls code that is written in Python, such a thread sleeps for ever
// instead. And Python's PyGILState functions lose track of the threads during the exit, and then
// crash or answer wrongly, so a thread remembers for itself the state that it has let go of.
// Python code that runs unasked, such as a finalizer or a tree's `__getitem__`, is not guarded.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <optional>
#include <utility>

namespace ferrule::python {

/// Lets other Python threads run, for as long as it lives.
class ReleasedGil {
 public:
  ReleasedGil();
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ~ReleasedGil();

 private:
  PyThreadState* outer_state_;
};

template <typename Function, typename... Arguments>
auto call_without_gil(Function function, const Arguments&... arguments) {
  const ReleasedGil released;
  return function(arguments...);
}

/// Takes the GIL on any thread, for as long as it lives.
class HeldGil {
 public:
  HeldGil();
  HeldGil(const HeldGil&) = delete;
  HeldGil& operator=(const HeldGil&) = delete;
  ~HeldGil();

 private:
  std::optional<PyGILState_STATE> ensured_;  ///< None if a ReleasedGil's state was taken up again.
};

bool holds_gil();

/// Shares what holds Python objects with a graph, which may drop it on any thread. Once the
/// interpreter exits, it is left alone.
template <typename T>
std::shared_ptr<T> shared_under_gil(T value) {
  return {new T(std::move(value)), [](T* old) {
            if (Py_IsInitialized() == 0) return;
            const HeldGil gil;
            delete old;
          }};
}

/// A callable that calls its first argument with the rest. See Note [Daemon threads].
nanobind::handle guarded_caller();

/// For the user's functions and objects, and for what Python's library writes in Python.
template <typename... Arguments>
nanobind::object call_python(nanobind::handle function, Arguments&&... arguments) {
  return guarded_caller()(function, std::forward<Arguments>(arguments)...);
}

/// See Note [Calls without the GIL].
void guard_fork_and_exit();

}  // namespace ferrule::python
