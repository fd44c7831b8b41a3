// Giving up the GIL for a kernel, and taking it again.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include "core/threads.hpp"

namespace fakelowp {

inline thread_local PyThreadState* released_state = nullptr;

// While Python exits, it ends a daemon thread that asks for the GIL by unwinding its stack, which
// would abort the process. Such a thread sleeps here instead.
// Inlined into a destructor, it would meet noexcept first.
__attribute__((noinline)) inline void acquire_or_sleep() {
  struct Sleeper {
    bool unwinding = true;
    ~Sleeper() {
      while (unwinding) pause();
    }
  } sleeper;
  PyEval_RestoreThread(released_state);
  sleeper.unwinding = false;
}

// Runs a kernel without the GIL. If a signal handler raised meanwhile, raises that.
template <class Kernel>
auto released(Kernel kernel) {
  struct Release {
    Release() { released_state = PyEval_SaveThread(); }
    ~Release() { acquire_or_sleep(); }
  };
  try {
    const Release release;
    return kernel();
  } catch (const Interrupted&) {
    throw nanobind::python_error();
  }
}

inline bool signal_handler_raised() {
  acquire_or_sleep();
  const bool raised = PyErr_CheckSignals() != 0;
  PyEval_SaveThread();
  return raised;
}

}  // namespace fakelowp
