// Runs a scope without the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include <chrono>
#include <thread>

namespace fastrnn::bindings {

// GPU images carry Python 3.12. Before 3.14, Python ends a daemon thread that asks for the GIL
// during shutdown by unwinding its stack. That aborts the process in gil_scoped_release's
// destructor, and would release objects without the GIL. This one sleeps until the process ends, as
// later Pythons do.
class Unlocked {
 public:
  Unlocked() = default;
  Unlocked(const Unlocked&) = delete;
  ~Unlocked() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  }

 private:
  PyThreadState* const state_ = PyEval_SaveThread();
};

}  // namespace fastrnn::bindings
