// The ranks of one host, each seeing every other's window: waiting for them, and noticing that they are gone.
#pragma once

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "shm/cores.hpp"
#include "shm/signal.hpp"
#include "shm/window.hpp"

namespace spola {

struct PeerFailure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Text in shared memory, cut to fit.
class Text {
 public:
  void set(std::string_view text) {
    size_ = std::min(text.size(), sizeof(letters_));
    std::copy_n(text.data(), size_, letters_);
  }
  std::string get() const { return {letters_, std::min(size_, sizeof(letters_))}; }

 private:
  size_t size_;
  char letters_[kPage / 4 - sizeof(size_t)];
};

class Host {
 public:
  using Clock = std::chrono::steady_clock;
  static constexpr size_t kBytes = kPage;  // At the start of each window.

  // `names` are the numbers by which messages call the ranks. `interrupt` is called now and then during a long wait,
  // and ends it by throwing.
  Host(int rank, std::vector<std::shared_ptr<Window>> windows, std::vector<int> names, std::function<void()> interrupt)
      : rank_(rank), windows_(std::move(windows)), names_(std::move(names)), interrupt_(std::move(interrupt)) {}
  Host(const Host&) = delete;
  ~Host() { leave("it closed the group"); }

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(windows_.size()); }
  std::string name(int peer) const { return std::to_string(names_[peer]); }

  template <class T>
  T* at(int peer, size_t offset) const {
    return reinterpret_cast<T*>(windows_[peer]->data() + offset);
  }

  void answer_interrupts() const { interrupt_(); }

  void ring(int peer) { presence(peer).bell.ring(); }

  // From now on, whenever this thread waits, the peers may use its `cores`. Gives their own offers.
  std::vector<std::shared_ptr<Offer>> lend(int cores) {
    lent_cores_ = cores, lender_ = std::this_thread::get_id();
    std::vector<std::shared_ptr<Offer>> offers;
    for (int turn = 1; turn < size(); ++turn) {
      const int peer = (rank_ + turn) % size();
      offers.emplace_back(windows_[peer], &presence(peer).offer);
    }
    return offers;
  }

  // Ends this rank's part for good, and wakes every wait, here and on the peers. The first reason stands.
  void leave(std::string_view reason) {
    if (!windows_[rank_]->made_here() || leaving_.exchange(true)) return;
    presence(rank_).reason.set(reason);
    presence(rank_).left.raise();
    for (int peer = 0; peer < size(); ++peer) ring(peer);
  }

  bool has_left(int peer) const { return presence(peer).left.read(); }

  // Why nothing more will come from `peer`; empty while it is well.
  std::string fault(int peer) const {
    const bool alive = windows_[peer]->owner_alive();  // Asked first, since a rank may say why it leaves, then end.
    if (presence(peer).left.read()) return "Rank " + name(peer) + " has left: " + presence(peer).reason.get();
    return alive ? "" : "Rank " + name(peer) + " died: its process ended while rank " + name(rank_) + " needed it";
  }

  void check_present() const {
    if (!windows_[rank_]->made_here()) throw std::runtime_error("A forked process cannot use its parent's group.");
    if (presence(rank_).left.read()) throw PeerFailure(fault(rank_));
  }

  // Waits until `ready()`, and gives false if `timeout` seconds pass first. Throws if a peer is gone that is `needed`.
  template <class Ready, class Needed>
  [[nodiscard]] bool wait(Ready ready, Needed needed, double timeout) {
    if (timeout <= 0) return ready();
    for (int spins = 0; spins < kSpins; ++spins) {
      if (ready()) return true;
      relax();
    }
    const Lending lending(lender_ == std::this_thread::get_id() ? &presence(rank_).offer : nullptr, lent_cores_);
    const auto start = Clock::now();
    const auto waited = [start] { return std::chrono::duration<double>(Clock::now() - start).count(); };
    while (waited() < std::min(kYieldSeconds, timeout)) {
      if (ready()) return true;
      sched_yield();  // With more ranks than cores, the peer may need this very core.
    }
    for (double next_look = kNapSeconds / 2; !ready();) {
      const double now = waited();
      if (now >= std::min(next_look, timeout)) {
        next_look = now + kNapSeconds / 2;
        interrupt_();
        check_present();
        for (int peer = 0; peer < size(); ++peer) {
          if (!needed(peer)) continue;
          // Look again after the fault is known: the peer may have done its part just before it went.
          if (auto why = fault(peer); !why.empty() && needed(peer) && !ready()) throw PeerFailure(why);
        }
        if (now >= timeout) return ready();
      }
      presence(rank_).bell.sleep(ready, {0, static_cast<long>(std::min(kNapSeconds, timeout - now) * 1e9)});
    }
    return true;
  }

 private:
  static constexpr int kSpins = 64;
  static constexpr double kYieldSeconds = 500e-6;  // About ten times what it costs to sleep and be woken.
  static constexpr double kNapSeconds = 0.05;      // How long a dead peer or Ctrl-C can go unnoticed.

  struct Presence {
    alignas(kLine) Bell bell;
    alignas(kLine) Counter left;
    Text reason;
    alignas(kLine) Offer offer;
  };
  static_assert(sizeof(Presence) <= kBytes);

  struct Lending {
    Lending(Offer* offer, int cores) : offer(offer) {
      if (offer) offer->open(cores);
    }
    ~Lending() {
      if (offer) offer->close();
    }
    Offer* offer;
  };

  Presence& presence(int peer) const { return *at<Presence>(peer, 0); }

  int rank_;
  std::vector<std::shared_ptr<Window>> windows_;
  std::vector<int> names_;
  std::function<void()> interrupt_;
  std::atomic<bool> leaving_ = false;
  std::atomic<std::thread::id> lender_;
  std::atomic<int> lent_cores_ = 0;
};

}  // namespace spola
