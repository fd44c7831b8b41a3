#include "core/threads.hpp"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

#include "core/float_state.hpp"

namespace fakelowp {
namespace {

using Clock = std::chrono::steady_clock;
constexpr auto kPollInterval = std::chrono::milliseconds(100);
// Waking a sleeping thread takes about as long as a small kernel, so threads first spin.
constexpr auto kSpinTime = std::chrono::microseconds(200);

std::atomic<int> thread_count{1};
std::atomic<bool (*)()> interrupt_requested{nullptr};

struct Job {
  const std::function<void(Index)>& task;
  const Index count;
  const std::thread::id caller = std::this_thread::get_id();
  Clock::time_point next_poll = Clock::now() + kPollInterval;
  std::atomic<Index> next{0};
  std::atomic<bool> stopped{false};
  std::exception_ptr error{};

  void stop(std::exception_ptr reason) {
    if (!stopped.exchange(true)) error = std::move(reason);
  }

  void poll() {
    if (stopped || std::this_thread::get_id() != caller || Clock::now() < next_poll) return;
    const auto requested = interrupt_requested.load();
    if (requested && requested()) stop(std::make_exception_ptr(Interrupted()));
    next_poll = Clock::now() + kPollInterval;
  }
};

thread_local Job* current_job = nullptr;

void work_on(Job& job) {
  const DefaultFloatState state;
  Job* const outer = std::exchange(current_job, &job);
  try {
    for (Index i; (i = job.next++) < job.count;) {
      check_interrupt();
      job.task(i);
    }
  } catch (...) {
    job.stop(std::current_exception());
  }
  current_job = outer;
}

template <class Condition>
void spin_until(Condition met) {
  const auto deadline = Clock::now() + kSpinTime;
  while (!met() && Clock::now() < deadline) std::this_thread::yield();
}

class Pool {
 public:
  bool try_run(Job& job, int workers) {
    if (busy_.exchange(true)) return false;
    start_workers(workers);
    {
      const std::lock_guard lock(mutex_);
      job_ = &job;
      free_slots_ = workers;
    }
    job_posted_.notify_all();
    work_on(job);
    {
      const std::lock_guard lock(mutex_);
      free_slots_ = 0;
    }
    const auto finished = [&] { return active_ == 0; };
    spin_until(finished);
    while (!wait_briefly(finished)) job.poll();
    busy_ = false;
    return true;
  }

 private:
  template <class Condition>
  bool wait_briefly(Condition met) {
    std::unique_lock lock(mutex_);
    return done_.wait_for(lock, kPollInterval, met);
  }

  void start_workers(int workers) {
    try {
      for (; started_ < workers; ++started_) std::thread([this] { worker_loop(); }).detach();
    } catch (const std::system_error&) {
      // The system allows no more threads; those we have give the same result.
    }
  }

  void worker_loop() {
    const auto wanted = [&] { return free_slots_ > 0; };
    for (;;) {
      spin_until(wanted);
      std::unique_lock lock(mutex_);
      job_posted_.wait(lock, wanted);
      --free_slots_;
      ++active_;
      Job& job = *job_;
      lock.unlock();
      work_on(job);
      lock.lock();
      if (--active_ == 0) done_.notify_one();
    }
  }

  std::atomic<bool> busy_{false};
  std::mutex mutex_;
  std::condition_variable job_posted_, done_;
  Job* job_ = nullptr;
  std::atomic<int> free_slots_{0}, active_{0};
  int started_ = 0;
};

// Never destroyed: its threads outlive static destructors. A forked child has none of the
// threads and perhaps a locked mutex, so it abandons the pool for a new one.
Pool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
  return new Pool;
}();

}  // namespace

int num_threads() { return thread_count; }

void set_num_threads(int count) { thread_count = count; }

void set_interrupt_poll(bool (*requested)()) { interrupt_requested = requested; }

void check_interrupt() {
  current_job->poll();
  if (current_job->stopped) throw Interrupted();
}

void parallel_for(Index count, const std::function<void(Index)>& task) {
  Job job{task, count};
  const int workers = static_cast<int>(std::min<Index>(num_threads(), count)) - 1;
  if (workers < 1 || !pool->try_run(job, workers)) work_on(job);
  if (job.error) std::rethrow_exception(job.error);
}

}  // namespace fakelowp
