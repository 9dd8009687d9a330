// Everything that lies in the windows of a host's ranks, and where.
#pragma once

#include "shm/pipes.hpp"
#include "shm/rounds.hpp"

namespace spola {

// The counters of one-sided channels: each rank has kCounters of them for each peer.
class Counters {
 public:
  static constexpr int kCounters = 72;  // 64 for users; the rest for transfer and close.
  static size_t bytes(int ranks) { return round_up(ranks * kCounters * sizeof(Counter), kPage); }

  Counters(Host& host, size_t offset) : host_(host), offset_(offset), taken_(host.size() * kCounters) {}

  void notify(int peer, int slot) {
    counter(peer, host_.rank(), slot).raise();
    host_.ring(peer);
  }

  // Takes one from our counter for `peer`. False at the timeout.
  bool wait(int peer, int slot, double timeout) {
    std::atomic<uint64_t>& taken = taken_[peer * kCounters + slot];
    bool got = false;
    const auto take = [&] {
      for (uint64_t next = taken; !got && next < counter(host_.rank(), peer, slot).read();)
        got = taken.compare_exchange_weak(next, next + 1);
      return got;
    };
    return host_.wait(take, [peer](int other) { return other == peer; }, timeout);
  }

 private:
  Counter& counter(int owner, int sender, int slot) const {
    return host_.at<Counter>(owner, offset_)[sender * kCounters + slot];
  }

  Host& host_;
  size_t offset_;
  std::vector<std::atomic<uint64_t>> taken_;
};

struct Connection {
  // Ranks compare this when they connect. Raise it with any change to what lies in a window or crosses a link.
  static constexpr int kProtocol = 5;
  static constexpr int kMaxRanks = 1024;

  // What up to `ranks` ranks need at the start of each window; whatever follows is the user's.
  static size_t bytes(int ranks) {
    ranks = std::min(ranks, kMaxRanks);
    return Host::kBytes + Rounds::bytes(ranks) + Pipes::bytes(ranks) + Counters::bytes(ranks);
  }

  Connection(int rank, std::vector<std::shared_ptr<Window>> windows, std::vector<int> names,
             std::function<void()> interrupt)
      : host(rank, std::move(windows), std::move(names), std::move(interrupt)),
        rounds(host, Host::kBytes),
        pipes(host, Host::kBytes + Rounds::bytes(host.size())),
        counters(host, bytes(host.size()) - Counters::bytes(host.size())) {}

  Host host;
  Rounds rounds;
  Pipes pipes;
  Counters counters;
};

}  // namespace spola
