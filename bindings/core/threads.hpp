// The thread pool. Tasks own disjoint outputs, so no result depends on who runs which.
#pragma once

#include <exception>
#include <functional>

#include "core/layout.hpp"

namespace fakelowp {

int num_threads();
void set_num_threads(int count);

// Runs task(0), ..., task(count - 1) in the default floating-point state, and rethrows the first
// exception. The caller works too; it works alone while the pool serves another caller.
void parallel_for(Index count, const std::function<void(Index)>& task);

// Calls task(begin, end) for consecutive pieces of [0, size), each at most `grain` long.
template <class Task>
void parallel_ranges(Index size, Index grain, Task task) {
  parallel_for(ceil_div(size, grain),
               [&](Index i) { task(i * grain, std::min(size, (i + 1) * grain)); });
}

struct Interrupted : std::exception {};

// `requested` is polled a few times a second on the calling thread of a running parallel_for.
void set_interrupt_poll(bool (*requested)());

// Throws Interrupted if the running parallel_for is to stop. Long tasks call it now and then.
void check_interrupt();

}  // namespace fakelowp
