// Signals in shared memory: counters that only rise, and the bell that wakes a rank to look at them.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstdint>
#include <ctime>

namespace spola {

// What a rank wrote before raising a counter is visible to whoever reads the new value. That takes release and
// acquire; the order is the stronger seq_cst because a raise must also come before the look for sleepers in Bell::ring.
class Counter {
 public:
  uint64_t read() const { return value_.load(); }
  void raise(uint64_t by = 1) { value_.fetch_add(by); }

 private:
  std::atomic<uint64_t> value_;
  static_assert(std::atomic<uint64_t>::is_always_lock_free);
};

class Bell {
 public:
  // Call after raising a counter that the bell's owner may be waiting for. Costs one load while nobody sleeps.
  void ring() {
    if (sleepers_.load() == 0) return;
    rings_.fetch_add(1);
    syscall(SYS_futex, &rings_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  // Sleeps until a ring, a process signal or `nap` has passed, unless `ready` already holds. No ring is lost: either
  // `ready` sees the raised counter, or the ringer sees this sleeper.
  template <class Ready>
  void sleep(Ready& ready, const timespec& nap) {
    sleepers_.fetch_add(1);
    const uint32_t seen = rings_.load();
    if (!ready()) syscall(SYS_futex, &rings_, FUTEX_WAIT, seen, &nap, nullptr, 0);
    sleepers_.fetch_sub(1);
  }

 private:
  std::atomic<uint32_t> rings_;
  std::atomic<uint32_t> sleepers_;
};

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace spola
