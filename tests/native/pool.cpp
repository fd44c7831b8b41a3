// Works the thread pool from several callers at once, for ThreadSanitizer to watch.
#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <thread>

#include "core/kernels.hpp"
#include "core/threads.hpp"

namespace {

using namespace fakelowp;

thread_local bool wants_interrupt = false;

void expect(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::_Exit(1);
}

template <class Exception, class Work>
bool throws(Work work) {
  try {
    work();
  } catch (const Exception&) {
    return true;
  }
  return false;
}

void plain_tasks(Index count) {
  std::vector<int> visits(count);
  parallel_for(count, [&](Index i) { ++visits[i]; });
  expect(std::count(visits.begin(), visits.end(), 1) == count, "each task runs once");
}

void failing_tasks() {
  const auto task = [](Index i) {
    if (i % 7 == 3) throw std::runtime_error("planted");
  };
  expect(throws<std::runtime_error>([&] { parallel_for(50, task); }), "the caller gets the error");
}

void interrupted_tasks() {
  const auto endless = [](Index) {
    for (;; std::this_thread::yield()) check_interrupt();
  };
  wants_interrupt = true;
  expect(throws<Interrupted>([&] { parallel_for(8, endless); }), "an interrupt stops every task");
  wants_interrupt = false;
}

void product(Index rows) {
  constexpr Index kDepth = 600, kColumns = 600;
  constexpr Narrowing kHalf{10, -14, 65504, INFINITY, true},
      kSingle{23, -126, 0x1.FFFFFEp127f, INFINITY, true};
  const float one = 1;
  const Matrix ones{&one, 0, 0};
  const Packed packed = active_kernels().pack(ones, kDepth, kColumns, kHalf);
  std::vector<float> out(rows * kColumns), depths(out.size(), kDepth);
  active_kernels().dot({ones,
                        ones,
                        &packed,
                        out.data(),
                        {},
                        rows,
                        kDepth,
                        kColumns,
                        false,
                        Chain{true, kSingle, kSingle, false, false, 0},
                        kHalf,
                        kHalf,
                        kHalf,
                        nullptr,
                        nullptr,
                        0});
  const Distance distance = active_kernels().distance(out.data(), depths.data(), out.size());
  expect(distance.gap == 0 && distance.magnitude == kDepth, "a product of ones is its depth");
}

void caller(int number) {
  for (int round = 0; round < 300; ++round) {
    set_num_threads(1 + (round + number) % 5);
    plain_tasks(round % 40);
    failing_tasks();
    if (round % 50 == 0) product(round % 100 ? 1 : 100);
    if (round % 100 == 1) interrupted_tasks();
  }
}

}  // namespace

int main() {
  set_interrupt_poll([] { return wants_interrupt; });
  caller(0);
  std::vector<std::thread> callers;
  for (int number = 0; number < 4; ++number) callers.emplace_back(caller, number);
  for (std::thread& thread : callers) thread.join();
  std::puts("the pool is sound");
}
