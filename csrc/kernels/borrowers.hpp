// Threads that take a kernel's tasks on borrowed cores (shm/cores.hpp).
#pragma once

#include <pthread.h>

#include <chrono>
#include <condition_variable>
#include <csignal>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "shm/cores.hpp"

namespace spola {

class Borrowers : public std::enable_shared_from_this<Borrowers> {
 public:
  using Work = std::function<bool()>;  // Does one task; false if none was left.

  // Those that help this thread's kernels, if any do.
  static std::weak_ptr<Borrowers>& of_this_thread() {
    thread_local std::weak_ptr<Borrowers> own;
    return own;
  }

  // Up to `most` threads, which start when they are first needed. They end with the last copy of the result.
  static std::shared_ptr<Borrowers> make(std::vector<std::shared_ptr<Offer>> offers, int most) {
    auto shared = std::make_shared<Borrowers>();
    shared->offers_ = std::move(offers), shared->most_ = most;
    return {shared.get(), [shared](Borrowers* self) mutable { self->stop(), shared.reset(); }};
  }

  bool is_in_own_process() const { return process_ == getpid(); }

  void begin(const Work& work) { work_ = &work; }

  // Between `begin` and `end`: puts a thread on every core that is on offer.
  void recruit() {
    for (const auto& offer : offers_) {
      while (lent_ < most_) {
        const auto ticket = offer->take_core();
        if (!ticket) break;
        const std::lock_guard lock(mutex_);
        loans_.push_back({offer.get(), *ticket});
        if (++lent_ > std::ssize(threads_)) start_thread();
        wake_.notify_one();
      }
    }
  }

  // Once no task is left to begin: waits for those under way.
  void end() {
    work_ = nullptr;
    while (working_ > 0) sched_yield();
  }

 private:
  static constexpr std::chrono::microseconds kPatience{150};  // About the time from one kernel's call to the next.

  struct Loan {
    Offer* offer;
    Offer::Ticket ticket;
  };

  void stop() {
    if (!is_in_own_process()) return;  // A forked child has no threads, and one of them may have held the mutex.
    {
      const std::lock_guard lock(mutex_);
      is_stopped_ = true;
      wake_.notify_all();
    }
    // So that none of them is the last to hold an offer, whose window may belong to an interpreter that is ending.
    for (auto& thread : threads_) thread.join();
  }

  void start_thread() {
    sigset_t all, before;  // Signals are for Python's threads.
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    try {
      threads_.emplace_back([self = shared_from_this()] { self->serve(); });
    } catch (const std::system_error&) {  // The work gets done without it.
      most_ = threads_.size();
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  void serve() {
    pthread_setname_np(pthread_self(), "spola-borrower");
    for (std::unique_lock lock(mutex_);; lock.lock(), --lent_) {
      wake_.wait(lock, [&] { return is_stopped_ || !loans_.empty(); });
      if (is_stopped_) return;
      const Loan loan = loans_.back();
      loans_.pop_back();
      lock.unlock();
      if (cpu_set_t cpus; loan.offer->find_cpus(cpus)) sched_setaffinity(0, sizeof(cpus), &cpus);
      help(loan);
      loan.offer->give_back(loan.ticket);
    }
  }

  void help(const Loan& loan) {
    using Clock = std::chrono::steady_clock;
    for (auto last = Clock::now(); loan.offer->stands(loan.ticket) && Clock::now() - last < kPatience;) {
      ++working_;  // Before the look at the work, so that `end` either waits for us or has taken it away.
      const Work* work = work_;
      const bool has_worked = work && (*work)();
      --working_;
      if (has_worked) {
        last = Clock::now();
      } else {
        sched_yield();
      }
    }
  }

  std::vector<std::shared_ptr<Offer>> offers_;
  const pid_t process_ = getpid();
  std::atomic<const Work*> work_ = nullptr;
  std::atomic<int> most_ = 0, lent_ = 0, working_ = 0;
  std::mutex mutex_;  // For what follows.
  std::condition_variable wake_;
  std::vector<Loan> loans_;
  std::vector<std::thread> threads_;
  bool is_stopped_ = false;
};

}  // namespace spola
