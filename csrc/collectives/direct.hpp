// Reads parts straight from the peers' own memory, which saves the copy through an outbox. Linux allows that only to a
// process that may trace the other, so a group's first such call is its probe. Whether it is the faster way depends on
// the machine, so a few calls in each hundred try either way, and the others take the one that has been faster.
#pragma once

#include <sys/uio.h>

#include <bit>
#include <span>

#include "shm/rounds.hpp"

namespace spola {

// Where a rank's part lies. A null address says that this rank needs the outboxes.
struct Whereabouts {
  const void* address;
  const uint64_t* token_address;  // Read along with the part, to show that the process is the peer.
  uint64_t token;
  pid_t process;
};

class DirectReads {
 public:
  enum Kind { kAllGather, kAllToAll };

  // Times the call for as long as it lives.
  DirectReads(Call& call, Kind kind, size_t part_bytes) : call_(call), bytes_(part_bytes) {
    if (call.size == 1 || !call.direct_reads().is_allowed || part_bytes < kLeast || part_bytes >= 16 * kLeast) return;
    size_ = &call.direct_reads().sizes[kind][std::bit_width(part_bytes / kLeast) - 1];
    const uint64_t lot = call.number() * 0x9e3779b97f4a7c15 >> 59;  // Mixed, since programs repeat their calls.
    is_wanted_ = lot < 2 ? lot : size_->is_faster;
    start_ = Host::Clock::now();
  }
  ~DirectReads() {
    if (!size_) return;
    const double cost = std::chrono::duration<double>(Host::Clock::now() - start_).count() / bytes_;
    double& known = size_->cost[has_read_];
    known = known == 0 ? cost : std::min((known + cost) / 2, 1.05 * known);  // A call may wait for a peer.
  }

  // The same on all ranks that gave the same size.
  bool is_wanted() const { return is_wanted_; }

  Whereabouts show(const void* address) {
    token_ = Host::Clock::now().time_since_epoch().count();
    return {address, &token_, token_, getpid()};
  }

  // Collective, after a meeting at which all have shown their parts. `from(peer)` gives that for `into(peer)`.
  // False on every rank if any was refused; the group then never tries again.
  template <class From, class Into>
  bool read(From from, Into into) {
    bool has_read = true;
    for (int turn = 1; turn < call_.size && has_read; ++turn) {
      const int peer = (call_.rank + turn) % call_.size;
      // A peer that has given up waiting may have reused its memory.
      has_read = read_part(from(peer), into(peer)) && !call_.host.has_left(peer);
    }
    struct Outcome {
      bool has_read, is_faster;
    };
    const auto outcome = [&](int peer) { return *reinterpret_cast<const Outcome*>(call_.inbox(peer)); };
    *reinterpret_cast<Outcome*>(call_.outbox()) = {has_read, size_->cost[1] < size_->cost[0]};
    call_.meet();
    for (int peer = 0; peer < call_.size; ++peer) has_read &= outcome(peer).has_read;
    size_->is_faster = outcome(0).is_faster;
    return has_read_ = call_.direct_reads().is_allowed = has_read;
  }

 private:
  // Below this the second meeting costs more than the copy. From 16 times as much on, the kernel's copy is slower than
  // ours, which goes past the cache.
  static constexpr size_t kLeast = 128 << 10;

  static bool read_part(const Whereabouts& from, std::span<std::byte> into) {
    uint64_t token = 0;
    const iovec ours[] = {{&token, sizeof(token)}, {into.data(), into.size()}};
    const iovec theirs[] = {{const_cast<uint64_t*>(from.token_address), sizeof(token)},
                            {const_cast<void*>(from.address), into.size()}};
    const ssize_t bytes = process_vm_readv(from.process, ours, 2, theirs, 2, 0);
    return bytes == static_cast<ssize_t>(sizeof(token) + into.size()) && token == from.token;
  }

  Call& call_;
  size_t bytes_;
  DirectReadRecord::Size* size_ = nullptr;
  bool is_wanted_ = false, has_read_ = false;
  Host::Clock::time_point start_;
  uint64_t token_ = 0;
};

}  // namespace spola
