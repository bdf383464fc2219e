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
// wherever C++ takes the GIL or runs the user's code, such a thread sleeps for ever instead.
#pragma once

#include <nanobind/nanobind.h>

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
  PyThreadState* state_;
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
  ~HeldGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

/// A callable that calls its first argument with the rest. See Note [Daemon threads].
nanobind::handle guarded_caller();

/// For the user's functions and objects.
template <typename... Arguments>
nanobind::object call_python(nanobind::handle function, Arguments&&... arguments) {
  return guarded_caller()(function, std::forward<Arguments>(arguments)...);
}

/// See Note [Calls without the GIL].
void guard_fork_and_exit();

}  // namespace ferrule::python
