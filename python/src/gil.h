// Working without the GIL.
//
// Note [Calls without the GIL]
// A thread that has let go of the GIL may hold the library's locks, and use its static objects. A
// child of `fork` would wait for those locks for ever, and `exit` would destroy those objects. So
// both first wait for the other threads' calls to return, and a fork holds new ones back. A call
// may itself wait for the thread that forks or exits, so all this waiting has a bound. A child that
// was forked past that bound gets an error from every such call.
#pragma once

#include <nanobind/nanobind.h>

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

/// See Note [Calls without the GIL].
void guard_fork_and_exit();

}  // namespace ferrule::python
