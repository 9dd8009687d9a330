// Routing: which rank gets each slot of this rank's tokens, and which row each slot that arrives here becomes.
#pragma once

#include "collectives/collectives.hpp"

namespace spola {

// Where a copy of an expert lives: its rank, and its position among that rank's experts.
struct Place {
  int32_t rank, position;
};

// As one rank sees it; see spola/exchange/placement.py.
struct Placement {
  std::vector<std::vector<Place>> copies;  // For each expert, those that take turns at this rank's tokens.
  std::vector<int32_t> held;               // The experts of this rank.
  size_t shared;                           // The last experts, and the last slots of each token, are shared ones.

  Place place(int64_t id, size_t token) const {
    const auto& choices = copies[id];
    return choices.size() == 1 ? choices[0] : choices[token % choices.size()];
  }
};

// Values grouped by rank.
template <class T>
class ByRank {
 public:
  ByRank() = default;
  template <class Count>
  ByRank(int ranks, Count count) : starts_(ranks + 1) {
    for (int rank = 0; rank < ranks; ++rank) starts_[rank + 1] = starts_[rank] + count(rank);
    values_.resize(starts_.back());
  }

  std::span<T> operator[](int rank) { return {values_.data() + starts_[rank], values_.data() + starts_[rank + 1]}; }
  std::span<const T> operator[](int rank) const { return const_cast<ByRank&>(*this)[rank]; }
  std::span<T> all() { return values_; }
  size_t size() const { return values_.size(); }
  std::vector<size_t> starts() const { return starts_; }

  std::vector<Bytes> parts() {
    std::vector<Bytes> parts(starts_.size() - 1);
    for (size_t rank = 0; rank < parts.size(); ++rank) parts[rank] = std::as_writable_bytes((*this)[rank]);
    return parts;
  }

 private:
  std::vector<T> values_;
  std::vector<size_t> starts_;
};

struct Route {
  struct Arrival {
    int32_t token, slot;
    int64_t row;  // On its way here, the position of its expert.
  };

  // The rows of one expert: those from `padding` to `end` are zeros.
  struct Run {
    int32_t expert;
    size_t start, padding, end;
  };

  size_t tokens, slots;
  size_t most_tokens = 0, most_slots = 0;  // On any rank.
  std::vector<int32_t> holders;            // [tokens * slots]: the rank that each slot goes to, or -1.
  std::vector<size_t> sent;                // The number of slots that go to each rank.
  ByRank<Arrival> arrivals;                // From each rank, by token and slot.
  std::vector<Run> runs;                   // For each expert held here.
  uint32_t flags;

  // Collective. `ids` is [tokens, slots], and tokens * slots is below 2^31.
  Route(Call& call, const Placement& placement, const int64_t* ids, size_t token_count, size_t slot_count, size_t align)
      : tokens(token_count), slots(slot_count), holders(tokens * slots), sent(call.size) {
    const auto experts = static_cast<int64_t>(placement.copies.size() - placement.shared);
    for (size_t token = 0, position = 0; token < tokens; ++token)
      for (size_t slot = 0; slot < slots; ++slot, ++position) {
        const int64_t id = ids[position];
        if (id < -1 || (id >= experts && slot + placement.shared < slots)) call.refuse(complaint(call, id, experts));
        holders[position] = id < 0 ? -1 : placement.place(id, token).rank;
        if (id >= 0) ++sent[holders[position]];
      }

    auto* sizes = reinterpret_cast<size_t*>(call.outbox());
    sizes[0] = tokens;
    sizes[1] = slots;
    std::ranges::copy(sent, sizes + 2);
    call.meet();
    flags = call.flags();
    const auto sizes_of = [&](int peer) { return reinterpret_cast<const size_t*>(call.inbox(peer)); };
    for (int peer = 0; peer < call.size; ++peer) {
      most_tokens = std::max(most_tokens, sizes_of(peer)[0]);
      most_slots = std::max(most_slots, sizes_of(peer)[1]);
    }
    arrivals = ByRank<Arrival>(call.size, [&](int peer) { return sizes_of(peer)[2 + call.rank]; });

    auto departures = pack<Arrival>([&](size_t token, size_t slot) {
      return Arrival{static_cast<int32_t>(token), static_cast<int32_t>(slot),
                     placement.place(ids[token * slots + slot], token).position};
    });
    all_to_all(call, departures.parts(), arrivals.parts());

    // A counting sort by expert. It is stable, so an expert's rows stay ordered by source rank, token and slot.
    std::vector<size_t> counts(placement.held.size());
    for (const Arrival& arrival : arrivals.all()) ++counts[arrival.row];
    runs.reserve(counts.size());
    for (const size_t count : counts)
      runs.push_back({placement.held[runs.size()], rows(), rows(), rows() + round_up(count, align)});
    for (Arrival& arrival : arrivals.all()) arrival.row = runs[arrival.row].padding++;
  }

  int ranks() const { return static_cast<int>(sent.size()); }
  size_t rows() const { return runs.empty() ? 0 : runs.back().end; }
  int32_t expert_of(size_t row) const { return std::ranges::upper_bound(runs, row, {}, &Run::end)->expert; }

  // `rows` is [rows, width].
  template <class T>
  void pad(T* rows, size_t width, T value = {}) const {
    for (const Run& run : runs) std::fill(rows + run.padding * width, rows + run.end * width, value);
  }

  // Calls `visit(token, slot, index)` for each filled slot, with its index among the slots grouped by holder.
  template <class Visit>
  void each_departure(std::vector<size_t> next, Visit visit) const {
    for (size_t token = 0; token < tokens; ++token)
      for (size_t slot = 0; slot < slots; ++slot)
        if (const int32_t holder = holders[token * slots + slot]; holder >= 0) visit(token, slot, next[holder]++);
  }

  // `value(token, slot)` of each filled slot, grouped by holder.
  template <class T, class Value>
  ByRank<T> pack(Value value) const {
    ByRank<T> packed(ranks(), [&](int peer) { return sent[peer]; });
    each_departure(packed.starts(),
                   [&](size_t token, size_t slot, size_t index) { packed.all()[index] = value(token, slot); });
    return packed;
  }

  // `origin` is [rows, 3].
  void write_origin(int64_t* origin) const {
    pad<int64_t>(origin, 3, -1);
    for (int source = 0; source < ranks(); ++source)
      for (const Arrival& arrival : arrivals[source])
        std::ranges::copy(std::initializer_list<int64_t>{source, arrival.token, arrival.slot},
                          origin + 3 * arrival.row);
  }

 private:
  static std::string complaint(const Call& call, int64_t id, int64_t experts) {
    return "expert_ids holds " + std::to_string(id) + " on rank " + call.host.name(call.rank) + ", but there are " +
           std::to_string(experts) + " experts (ids 0 to " + std::to_string(experts - 1) +
           ", or -1 for an empty slot).";
  }
};

}  // namespace spola
