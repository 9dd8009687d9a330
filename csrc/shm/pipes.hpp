// A ring buffer from each rank to each other, for traffic that does not move in rounds.
#pragma once

#include <cstring>
#include <span>

#include "shm/crossing.hpp"
#include "shm/host.hpp"

namespace spola {

// Only the sender raises `written`, after the bytes; only the receiver raises `taken`, once it no longer reads them.
struct Pipe {
  alignas(kLine) Counter written;
  alignas(kLine) Counter taken;
};

class Pipes {
 public:
  static size_t all_rings_bytes(int ranks) { return std::min<size_t>(ranks, 8) << 20; }
  static size_t ring_bytes(int ranks) { return all_rings_bytes(ranks) / ranks / kPage * kPage; }
  static size_t bytes(int ranks) { return kPage + ranks * kPage + all_rings_bytes(ranks); }

  Pipes(Host& host, size_t offset)
      : host_(host), offset_(offset), capacity_(ring_bytes(host.size())), crossings_(host.size()) {}

  size_t capacity() const { return capacity_; }
  Pipe& between(int sender, int receiver) const { return *host_.at<Pipe>(sender, start(receiver)); }
  std::byte* ring(int sender, int receiver) const { return host_.at<std::byte>(sender, start(receiver) + kPage); }

  Crossing& crossing(int receiver) { return crossings_[receiver]; }

  // As a stream of bytes. Neither call waits; each gives the number of bytes that it moved.
  size_t push(int peer, std::span<const std::byte> bytes) {
    Pipe& pipe = between(host_.rank(), peer);
    return stream(
        peer, pipe.written, bytes.size(), [&] { return pipe.taken.read() + capacity_; },
        [&](size_t done, size_t at, size_t n) { std::memcpy(ring(host_.rank(), peer) + at, &bytes[done], n); });
  }
  size_t pull(int peer, std::span<std::byte> bytes) {
    Pipe& pipe = between(peer, host_.rank());
    return stream(
        peer, pipe.taken, bytes.size(), [&] { return pipe.written.read(); },
        [&](size_t done, size_t at, size_t n) { std::memcpy(&bytes[done], ring(peer, host_.rank()) + at, n); });
  }

  // Rises whenever a stream to or from a rank has moved, so that the rank has one thing to wait for.
  Counter& events(int peer) const { return *host_.at<Counter>(peer, offset_); }
  void poke(int peer) {
    events(peer).raise();
    host_.ring(peer);
  }

 private:
  static constexpr size_t kPiece = 64 << 10;  // Announced piece by piece, so that both ends copy at once.

  size_t start(int receiver) const { return offset_ + kPage + receiver * (kPage + capacity_); }

  template <class Limit, class Copy>
  size_t stream(int peer, Counter& position, size_t bytes, Limit limit, Copy copy) {
    size_t done = 0;
    while (true) {
      const uint64_t at = position.read();
      const size_t piece = std::min({bytes - done, limit() - at, capacity_ - at % capacity_, kPiece});
      if (piece == 0) return done;
      copy(done, at % capacity_, piece);
      position.raise(piece);
      poke(peer);
      done += piece;
    }
  }

  Host& host_;
  size_t offset_, capacity_;
  std::vector<Crossing> crossings_;
};

}  // namespace spola
