// Chooses how a rank writes what another will read. Either way moves the same bytes.
//
// Between cores that share a cache, ordinary stores are the faster. Between chiplets or sockets each must first take
// its line back from the reader, and stores that go past the cache are twice as fast. The kernel and the hypervisor
// move processes between such cores as they run, so both ways are timed again now and then.
#pragma once

#include <chrono>

#include "shm/copy.hpp"

namespace spola {

class Crossing {
 public:
  // Calls `write(past_cache)`, which writes `bytes`.
  template <class Write>
  void operator()(size_t bytes, Write write) {
    if (bytes < kTimedBytes) return write(false);
    const size_t turn = turns_++ % kRound;
    const bool past_cache = turn < 2 ? turn : kMargin * cost_[1] < cost_[0];
    const auto start = std::chrono::steady_clock::now();
    write(past_cache);
    if (past_cache) order_stores_past_cache();
    const double cost = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / bytes;
    double& known = cost_[past_cache];
    known = known == 0 ? cost : known + (std::min(cost, 3 * known) - known) / 4;  // A write may be interrupted.
  }

 private:
  static constexpr size_t kTimedBytes = 16 << 10, kRound = 24;
  static constexpr double kMargin = 1.25;  // For the reader, who then has to go to memory.

  size_t turns_ = 0;
  double cost_[2] = {};  // Seconds a byte, through the cache and past it.
};

}  // namespace spola
