// A rank that waits for its peers offers them its cores, and a rank that still computes borrows them for its own
// threads. That evens out uneven experts within a host, batch by batch, and no weight has to move.
#pragma once

#include <sched.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <optional>

namespace spola {

// Lies in the lender's window.
class Offer {
 public:
  using Ticket = uint64_t;  // Tells one offer of a rank from its next.

  void open(int cores) {
    process_ = getpid(), cpu_ = cores == 1 ? sched_getcpu() : -1;
    state_ = (ticket() + 1) << kCoreBits | cores;
  }
  void close() { state_ = (ticket() + 1) << kCoreBits; }

  std::optional<Ticket> take_core() {
    for (uint64_t state = state_; state % (1 << kCoreBits) > 0;)
      if (state_.compare_exchange_weak(state, state - 1)) return state >> kCoreBits;
    return {};
  }
  void give_back(Ticket taken) {
    for (uint64_t state = state_; state >> kCoreBits == taken && !state_.compare_exchange_weak(state, state + 1);) {
    }
  }
  bool stands(Ticket taken) const { return ticket() == taken; }

  // Where a borrower should run. A lender that has just begun to wait still yields, and does not look idle to the
  // kernel, so a single core is named.
  bool find_cpus(cpu_set_t& cpus) const {
    const int cpu = cpu_;
    if (cpu < 0 || cpu >= CPU_SETSIZE) return sched_getaffinity(process_, sizeof(cpus), &cpus) == 0;
    CPU_ZERO(&cpus);
    CPU_SET(cpu, &cpus);
    return true;
  }

 private:
  static constexpr int kCoreBits = 16;
  Ticket ticket() const { return state_ >> kCoreBits; }

  std::atomic<uint64_t> state_;  // The ticket, and the cores that are still free.
  std::atomic<int> process_, cpu_;
};

}  // namespace spola
