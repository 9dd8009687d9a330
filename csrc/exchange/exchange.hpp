// Moving rows along a route through shared memory.
#pragma once

#include "exchange/route.hpp"
#include "kernels/quant.hpp"
#include "kernels/rows.hpp"
#include "shm/pipes.hpp"

namespace spola {

// Each rank shows each token once, in a cell of its outbox, and the experts' ranks take it from there straight into
// place. `show(token, cell, leaves)` fills the cell, at least if the token leaves this rank, and says where this rank
// finds the same bytes. `land(row, bytes)` makes a row of them.
template <class Show, class Land>
void pass_tokens(Call& call, const Route& route, size_t cell, Show show, Land land) {
  const size_t step = std::max<size_t>(1, round_bytes(call) / std::max<size_t>(1, cell));
  const auto leaves = [&](size_t token) {
    return std::ranges::any_of(std::span(route.holders).subspan(token * route.slots, route.slots),
                               [&](int32_t holder) { return holder >= 0 && holder != call.rank; });
  };
  std::vector<size_t> next(call.size);
  // Lands `source`'s tokens below `end`; `token_at` says where each lies.
  const auto take = [&](int source, size_t end, auto token_at) {
    const auto arrivals = route.arrivals[source];
    for (size_t& at = next[source]; at < arrivals.size() && static_cast<size_t>(arrivals[at].token) < end; ++at)
      land(arrivals[at].row, token_at(arrivals[at].token));
  };
  for (size_t first = 0; first == 0 || first < route.most_tokens; first += step) {
    for (size_t token = first; token < std::min(first + step, route.tokens); ++token) {
      const std::byte* ours = show(token, call.outbox() + (token - first) * cell, leaves(token));
      take(call.rank, token + 1, [ours](size_t) { return ours; });
    }
    call.meet();
    for (int turn = 1; turn < call.size; ++turn) {
      const int source = (call.rank + turn) % call.size;
      take(source, first + step, [&](size_t token) { return call.inbox(source) + (token - first) * cell; });
    }
  }
}

// Shows `bytes` of each token as they are.
inline auto as_they_are(const std::byte* x, size_t row_bytes, size_t bytes) {
  return [=](size_t token, std::byte* cell, bool leaves) {
    if (leaves) copy_bytes(cell, x + token * row_bytes, bytes);
    return x + token * row_bytes;
  };
}

// rows[r] = the token that row r comes from. A row wider than an outbox goes in several bands of columns.
inline void spread(Call& call, const Route& route, const std::byte* x, std::byte* rows, size_t row_bytes) {
  const Filler fill(route.rows() * row_bytes);
  for (size_t column = 0; column == 0 || column < row_bytes; column += call.capacity()) {
    const size_t bytes = std::min(call.capacity(), row_bytes - column);
    pass_tokens(call, route, bytes, as_they_are(x + column, row_bytes, bytes),
                [&](size_t row, const std::byte* from) { fill(rows + row * row_bytes + column, from, bytes); });
  }
  route.pad(rows, row_bytes);
}

// The widest token that spread_quantised takes: one of float64 fills the smallest outbox.
constexpr size_t kWidestQuantised = 128 << 10;

// The same, rounded on the way: once a token by its own rank or, as smoothing makes its rows differ, once a row.
inline void spread_quantised(Call& call, const Route& route, const std::byte* x, Type type, size_t width, Quant quant,
                             std::byte* rows, float* scales) {
  const Filler fill(route.rows() * width);
  const size_t token_bytes = width * size_of(type), blocks = quant.blocks(width), body = round_up(width, kLine);
  Quantiser quantise(quant, type, width);
  if (quant.smooth) {
    std::vector<std::byte> rounded(width);
    pass_tokens(call, route, token_bytes, as_they_are(x, token_bytes, token_bytes),
                [&](size_t row, const std::byte* from) {
                  quantise(rounded.data(), scales + row * blocks, from, route.expert_of(row));
                  fill(rows + row * width, rounded.data(), width);
                });
  } else {
    const auto show = [&](size_t token, std::byte* cell, bool) {
      quantise(cell, reinterpret_cast<float*>(cell + body), x + token * token_bytes);
      return cell;
    };
    pass_tokens(call, route, body + round_up(blocks * sizeof(float), kLine), show,
                [&](size_t row, const std::byte* from) {
                  fill(rows + row * width, from, width);
                  copy_bytes(scales + row * blocks, from + body, blocks * sizeof(float));
                });
  }
  route.pad(rows, width);
  route.pad(scales, blocks);
}

// Sends rows back through the pipes, in the order in which their tokens' ranks sum them, and sums what comes back.
class Collector {
 public:
  // Works on `bytes` of each row. Starts at a meeting, so the pipes are empty and every rank starts at a ring's front.
  Collector(Call& call, Pipes& pipes, const Route& route, const std::byte* rows, size_t row_bytes, size_t bytes)
      : call_(call),
        pipes_(pipes),
        route_(route),
        rows_(rows),
        row_bytes_(row_bytes),
        bytes_(bytes),
        cell_(round_up(bytes, kLine)),
        cells_(pipes.capacity() / cell_),
        batch_(std::max<size_t>(1, kBatchBytes / cell_)) {
    for (int peer = 0; peer < call.size; ++peer) {
      Pipe &to = pipes.between(call.rank, peer), &from = pipes.between(peer, call.rank);
      const size_t owed = peer == call.rank ? 0 : route.arrivals[peer].size();
      outs_.push_back({to.written, to.taken, pipes.ring(call.rank, peer), to.written.read(), owed});
      ins_.push_back({from.taken, from.written, pipes.ring(peer, call.rank), from.taken.read(), route.sent[peer]});
    }
    call.meet();
  }

  // The widest band of which a ring holds a whole token twice over.
  static size_t band_bytes(const Pipes& pipes, const Route& route) {
    return pipes.capacity() / std::max<size_t>(2, 2 * route.most_slots) / kLine * kLine;
  }

  template <class T, class Terms>
  void run(T* out, size_t width, Terms& terms) {
    const auto late = [&](int peer) { return outs_[peer].done < outs_[peer].total || misses(peer); };
    const auto can_move = [&] {
      for (int peer = 0; peer < call_.size; ++peer)
        if (room(peer) > 0) return true;
      return token_ < route_.tokens && token_is_here();
    };
    const auto sending = [&] {
      return std::ranges::any_of(outs_, [](const End& end) { return end.done < end.total; });
    };
    while (token_ < route_.tokens || sending()) {
      call_.wait(can_move, late);
      for (int turn = 1; turn < call_.size; ++turn) send((call_.rank + turn) % call_.size);
      for (size_t summed = 0; summed < batch_ * call_.size && token_ < route_.tokens && token_is_here(); ++token_) {
        for (size_t position = token_ * route_.slots; position < (token_ + 1) * route_.slots; ++position)
          if (const int32_t holder = route_.holders[position]; holder >= 0) take_row(holder, position, terms);
        terms.sum_into(out + token_ * width, bytes_ / sizeof(T));
        summed += route_.slots;
      }
      for (int peer = 0; peer < call_.size; ++peer)
        if (peer != call_.rank) announce(ins_[peer], peer);
    }
  }

 private:
  static constexpr size_t kBatchBytes = 64 << 10, kRowsAhead = 4;

  // Our end of a pipe. Here its counters count rows; both stood at `base` when the call began.
  struct End {
    Counter& ours;
    const Counter& theirs;
    std::byte* ring;
    uint64_t base;
    size_t total;
    size_t done = 0, announced = 0;
    size_t claimed = 0;  // Scratch for token_is_here.
    size_t seen = 0;     // Their counter when we last looked; looking costs a cache miss.

    size_t look() { return seen = theirs.read() - base; }
  };

  size_t room(int peer) {
    End& end = outs_[peer];
    if (end.done == end.total) return 0;
    if (end.seen + cells_ < end.done + batch_) end.look();
    return std::min(end.total, end.seen + cells_) - end.done;
  }

  void send(int peer) {
    End& end = outs_[peer];
    const auto source = [&](size_t index) {
      return rows_ + route_.arrivals[peer][std::min(index, end.total - 1)].row * row_bytes_;
    };
    const size_t count = std::min(room(peer), batch_), ahead = 1 + kPage / cell_;
    pipes_.crossing(peer)(count * bytes_, [&](bool past_cache) {
      for (const size_t stop = end.done + count; end.done < stop; ++end.done)
        copy_row(end.ring + end.done % cells_ * cell_, source(end.done), bytes_, source(end.done + ahead), past_cache);
    });
    announce(end, peer);
  }

  void announce(End& end, int peer) {
    if (end.announced == end.done) return;
    end.ours.raise(end.done - std::exchange(end.announced, end.done));
    call_.host.ring(peer);
  }

  std::span<const int32_t> holders() const {
    return std::span(route_.holders).subspan(token_ * route_.slots, route_.slots);
  }

  bool token_is_here() {
    for (const int32_t holder : holders())
      if (holder >= 0) ins_[holder].claimed = ins_[holder].done;
    return std::ranges::all_of(holders(), [&](int32_t holder) {
      if (holder < 0 || holder == call_.rank) return true;
      End& end = ins_[holder];
      return ++end.claimed <= end.seen || end.claimed <= end.look();
    });
  }

  bool misses(int peer) { return peer != call_.rank && ins_[peer].look() < ins_[peer].total; }

  // Null if it has not arrived.
  const std::byte* row_from(int holder, size_t index) const {
    const End& end = ins_[holder];
    if (holder != call_.rank) return index < end.seen ? end.ring + index % cells_ * cell_ : nullptr;
    return index < end.total ? rows_ + route_.arrivals[holder][index].row * row_bytes_ : nullptr;
  }

  template <class Terms>
  void take_row(int holder, size_t position, Terms& terms) {
    const size_t index = ins_[holder].done++;
    terms.add(row_from(holder, index), position, row_from(holder, index + kRowsAhead));
  }

  Call& call_;
  Pipes& pipes_;
  const Route& route_;
  const std::byte* rows_;
  size_t row_bytes_, bytes_, cell_, cells_, batch_;
  std::vector<End> outs_, ins_;
  size_t token_ = 0;
};

// y[t] = the sum over k of weights[t, k] * the row that slot (t, k) became.
inline void collect(Call& call, Pipes& pipes, const Route& route, const std::byte* rows, Type type, size_t width,
                    Floats weights, void* y) {
  if (width == 0) return call.meet();
  with_terms(type, weights, route.tokens, route.slots, [&]<class T>(T, auto terms) {
    const size_t band = Collector::band_bytes(pipes, route) / sizeof(T);
    if (band == 0)
      call.refuse("A token has " + std::to_string(route.most_slots) + " slots, too many for shared memory among " +
                  std::to_string(call.size) + " ranks; use transport='collective'.");
    for (size_t column = 0; column < width; column += band)
      Collector(call, pipes, route, rows + column * sizeof(T), width * sizeof(T),
                std::min(band, width - column) * sizeof(T))
          .run(static_cast<T*>(y) + column, width, terms);
  });
}

// The same two moves for one value a slot, with no sum: [tokens, slots] to [rows], and back, where empty slots get
// zero.
template <class T>
void spread_slots(Call& call, const Route& route, const T* by_slot, T* by_row) {
  auto sent = route.pack<T>([&](size_t token, size_t slot) { return by_slot[token * route.slots + slot]; });
  ByRank<T> received(call.size, [&](int peer) { return route.arrivals[peer].size(); });
  all_to_all(call, sent.parts(), received.parts());
  for (int peer = 0; peer < call.size; ++peer)
    for (size_t i = 0; i < received[peer].size(); ++i) by_row[route.arrivals[peer][i].row] = received[peer][i];
  route.pad(by_row, 1);
}

template <class T>
void collect_slots(Call& call, const Route& route, const T* by_row, T* by_slot) {
  ByRank<T> sent(call.size, [&](int peer) { return route.arrivals[peer].size(); });
  for (int peer = 0; peer < call.size; ++peer)
    for (size_t i = 0; i < sent[peer].size(); ++i) sent[peer][i] = by_row[route.arrivals[peer][i].row];
  ByRank<T> received(call.size, [&](int peer) { return route.sent[peer]; });
  all_to_all(call, sent.parts(), received.parts());
  std::fill_n(by_slot, route.holders.size(), T{});
  route.each_departure(received.starts(), [&](size_t token, size_t slot, size_t index) {
    by_slot[token * route.slots + slot] = received.all()[index];
  });
}

}  // namespace spola
