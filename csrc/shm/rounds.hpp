// Collective calls as rounds: every rank fills its outbox, all meet, and every rank reads the others' outboxes.
//
// Each rank has two outboxes and alternates. It refills one two rounds after it last used it, and every peer has
// finished reading by then, or it would not have come to the meeting in between. Two ranks also trade outboxes
// each time, so that each writes to lines that its own cache has just read.
#pragma once

#include <pthread.h>

#include <mutex>
#include <sstream>
#include <thread>
#include <tuple>
#include <utility>

#include "shm/host.hpp"

namespace spola {

// Every rank throws this in the same round, so they stay in step and the group stays usable.
struct Disagreement : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// What a group has learnt about reading its peers' own memory (collectives/direct.hpp).
struct DirectReadRecord {
  struct Size {
    double cost[2];  // This rank's seconds a byte, through the outboxes and directly.
    bool is_faster;  // Rank 0's verdict, which all have.
  };
  bool is_allowed = true;
  Size sizes[2][4] = {};  // Of all-gathers and all-to-alls, in powers of two.
};

class Rounds {
 public:
  static size_t outbox_bytes(int ranks) { return size_t{ranks <= 4 ? 1u : 2u} << 20; }
  static size_t bytes(int ranks) { return kPage + 2 * outbox_bytes(ranks); }

  Rounds(Host& host, size_t offset) : host_(host), offset_(offset), capacity_(outbox_bytes(host.size())) {}

  // What a peer last called, for the message of a timeout.
  std::string last_call(int peer) const {
    const uint64_t calls = board(peer).calls.load(std::memory_order_acquire);
    if (calls == 0) return "it has made no call yet";
    return "its last call was " + board(peer).texts[calls % 2].get() + ", call " + std::to_string(calls);
  }

  // For any thread: the number of calls begun, and the text and thread of the last. The thread is 0 once it has ended.
  std::tuple<uint64_t, std::string, pthread_t> running_call() const {
    const uint64_t calls = board(host_.rank()).calls.load(std::memory_order_acquire);
    return {calls, board(host_.rank()).texts[calls % 2].get(), caller_.load(std::memory_order_relaxed)};
  }

 private:
  friend class Call;

  // What belongs to one call is kept twice, and alternates as the outboxes do.
  struct Board {
    Counter rounds;
    std::atomic<uint64_t> calls;
    uint64_t digests[2];
    uint32_t flags[2];
    alignas(kLine) Text texts[2];
  };
  static_assert(sizeof(Board) <= kPage);

  Board& board(int peer) const { return *host_.at<Board>(peer, offset_); }
  std::byte* outbox(int peer, uint64_t round) const {
    const auto window = static_cast<int>((peer + (host_.size() == 2 ? round / 2 : 0)) % host_.size());
    return host_.at<std::byte>(window, offset_ + kPage + round % 2 * capacity_);
  }

  Host& host_;
  size_t offset_, capacity_;
  uint64_t rounds_ = 0, calls_ = 0;
  DirectReadRecord direct_reads_;
  std::mutex turn_;
  std::atomic<pthread_t> caller_ = 0;
};

// Charges the time between two looks to the peers that were late at the first. The shortest waits go uncounted.
class Stopwatch {
 public:
  Stopwatch(double* seconds, int peers) : seconds_(seconds), peers_(peers) {}

  template <class Late>
  bool lap(bool ready, Late& late) {
    if (!seconds_ || ++looks_ < kFreeLooks) return ready;
    const auto now = Host::Clock::now();
    for (const int peer : late_) seconds_[peer] += std::chrono::duration<double>(now - last_).count();
    last_ = now;
    late_.clear();
    for (int peer = 0; !ready && peer < peers_; ++peer)
      if (late(peer)) late_.push_back(peer);
    return ready;
  }

 private:
  static constexpr size_t kFreeLooks = 64;
  double* seconds_;
  int peers_;
  size_t looks_ = 0;
  Host::Clock::time_point last_;
  std::vector<int> late_;
};

// How long a wait may last. To learn that from Python takes a good part of a short call's time, so a timeout can be a
// function, which is asked only once a wait has lasted kUnaskedSeconds.
class Timeout {
 public:
  Timeout(double seconds) : unasked_(seconds) {}
  explicit Timeout(std::function<double()> ask) : unasked_(kUnaskedSeconds), ask_(std::move(ask)) {}

  double unasked() const { return unasked_; }
  double whole() const { return ask_ ? ask_() : unasked_; }

 private:
  static constexpr double kUnaskedSeconds = 0.025;
  double unasked_;
  std::function<double()> ask_;
};

// One collective call. Its first meeting checks that every rank gave the same text.
class Call {
 public:
  static constexpr uint32_t kRefused = 1u << 31;  // The text is this rank's complaint about its own input.

  // Runs `body(call)`, which must meet at least once. A rank that drops out midway is out of step for good, so it
  // leaves.
  template <class Body>
  static auto run(Rounds& rounds, std::string_view text, uint32_t flags, const Timeout& timeout, Body body) {
    Call call(rounds, text, flags, timeout);
    try {
      return body(call);
    } catch (const Disagreement&) {
      throw;
    } catch (const Refusal&) {
      throw;
    } catch (const PeerFailure& failure) {
      call.host.leave(failure.what());
      throw;
    } catch (...) {
      call.host.leave("it was interrupted in " + std::string(text));
      throw;
    }
  }

  // Thrown on every rank, like a Disagreement, when one of them had a complaint.
  struct Refusal : std::invalid_argument {
    using std::invalid_argument::invalid_argument;
  };

  Host& host;
  const int rank, size;
  double* waited = nullptr;  // If set, gains for each peer the seconds during which this rank waited and it was late.
  int step = 0;  // Tells apart the calls that share a text, as those of one dispatch do. The ranks must agree on it.

  size_t capacity() const { return rounds_.capacity_; }
  DirectReadRecord& direct_reads() { return rounds_.direct_reads_; }
  uint64_t number() const { return rounds_.calls_ + !met_; }  // The same on all ranks.
  std::string_view text() const { return text_; }
  uint32_t flags() const { return flags_; }  // After the first meeting, those of all ranks together.

  std::byte* outbox() const { return rounds_.outbox(rank, rounds_.rounds_ + 1); }           // For the next meeting.
  const std::byte* inbox(int peer) const { return rounds_.outbox(peer, rounds_.rounds_); }  // From the last one.

  void meet() {
    if (!met_) announce();
    const uint64_t round = ++rounds_.rounds_;
    rounds_.board(rank).rounds.raise();
    for (int peer = 0; peer < size; ++peer) host.ring(peer);
    const auto late = [&](int peer) { return rounds_.board(peer).rounds.read() < round; };
    int next = 0;
    wait(
        [&] {
          while (next < size && !late(next)) ++next;
          return next == size;
        },
        late);
    if (!std::exchange(met_, true)) compare();
  }

  // Instead of the call: makes every rank throw `complaint`.
  [[noreturn]] void refuse(const std::string& complaint) {
    text_ = complaint;
    flags_ = kRefused;
    meet();
    std::terminate();  // compare() has thrown.
  }

  template <class Ready, class Late>
  void wait(Ready ready, Late late) {
    Stopwatch watch(waited, size);
    const auto look = [&] { return watch.lap(ready(), late); };
    if (host.wait(look, late, timeout_.unasked())) return;
    const double seconds = timeout_.whole();
    if (host.wait(look, late, seconds - timeout_.unasked())) return;
    std::ostringstream message;
    message << "Rank " << host.name(rank) << " timed out after " << seconds << " s in " << text_ << ", call "
            << rounds_.calls_ << " of its group";
    for (int peer = 0; peer < size; ++peer)
      if (late(peer)) message << "; rank " << host.name(peer) << " is late (" << rounds_.last_call(peer) << ")";
    message << ". A longer timeout gives more time.";
    throw PeerFailure(message.str());
  }

 private:
  Call(Rounds& rounds, std::string_view text, uint32_t flags, const Timeout& timeout)
      : host(rounds.host_),
        rank(host.rank()),
        size(host.size()),
        rounds_(rounds),
        text_(text),
        flags_(flags),
        timeout_(timeout) {
    host.check_present();
    if (rounds.caller_.load(std::memory_order_relaxed) == pthread_self())
      throw std::runtime_error("A signal handler made a call on a group whose last call it has interrupted.");
    while (!rounds.turn_.try_lock()) {  // Another thread's call may wait for long, and `lock` would not answer Ctrl-C.
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      host.answer_interrupts();
    }
    rounds.caller_.store(pthread_self(), std::memory_order_relaxed);
  }
  ~Call() {
    rounds_.caller_.store({}, std::memory_order_relaxed);
    rounds_.turn_.unlock();
  }

  void announce() {
    Rounds::Board& board = rounds_.board(rank);
    const size_t side = ++rounds_.calls_ % 2;
    board.texts[side].set(text_);
    board.digests[side] = std::hash<std::string_view>{}(text_) + step;
    board.flags[side] = flags_;
    board.calls.store(rounds_.calls_, std::memory_order_release);
  }

  void compare() {
    const size_t side = rounds_.calls_ % 2;
    const auto text = [&](int peer) { return rounds_.board(peer).texts[side].get(); };
    for (int peer = 0; peer < size; ++peer) {
      if (rounds_.board(peer).flags[side] & kRefused) throw Refusal(text(peer));
      flags_ |= rounds_.board(peer).flags[side];
    }
    for (int peer = 1; peer < size; ++peer)
      if (rounds_.board(peer).digests[side] != rounds_.board(0).digests[side])
        throw Disagreement("Rank " + host.name(0) + " called " + text(0) + " as call " +
                           std::to_string(rounds_.calls_) + " of its group, but rank " + host.name(peer) + " called " +
                           (text(peer) == text(0) ? "another step of it" : text(peer)) + ".");
  }

  Rounds& rounds_;
  std::string_view text_;
  uint32_t flags_;
  const Timeout& timeout_;
  bool met_ = false;
};

}  // namespace spola
