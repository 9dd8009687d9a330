// Collectives among the ranks of a host. Data passes through the outboxes in pieces small enough to stay in cache.
#pragma once

#include <numeric>
#include <span>

#include "collectives/direct.hpp"
#include "collectives/reduce.hpp"
#include "shm/copy.hpp"
#include "shm/rounds.hpp"

namespace spola {

using Bytes = std::span<std::byte>;
using Parts = std::span<const Bytes>;  // One for each rank.

// The bytes that a rank puts out in a round.
inline size_t round_bytes(const Call& call) { return std::min<size_t>(call.capacity(), call.size * (64 << 10)); }

// The same, for each of `lanes` parts.
inline size_t lane_bytes(const Call& call, size_t lanes) { return round_bytes(call) / lanes / kLine * kLine; }

// Which lane of its outbox a rank fills for a peer. It depends on their distance alone, so that two ranks which trade
// outboxes write where they have just read.
inline size_t lane_between(const Call& call, int from, int to) { return (to - from + call.size) % call.size; }

// At most `length` bytes of `part`, from `start` on.
inline Bytes piece(Bytes part, size_t start, size_t length) {
  start = std::min(start, part.size());
  return part.subspan(start, std::min(length, part.size() - start));
}

inline void put(std::byte* to, Bytes from) { copy_bytes(to, from.data(), from.size()); }

inline size_t longest(Parts parts) { return std::ranges::max(parts, {}, &Bytes::size).size(); }

inline size_t total(Parts parts) {
  return std::transform_reduce(parts.begin(), parts.end(), size_t{0}, std::plus{}, [](Bytes p) { return p.size(); });
}

inline bool overlap(Bytes a, Bytes b) {
  return std::less{}(a.data(), b.data() + b.size()) && std::less{}(b.data(), a.data() + a.size());
}

// False on every rank if the outboxes must do it.
inline bool all_gather_directly(Call& call, DirectReads& reads, Bytes input, Parts outputs) {
  const bool is_overwritten = std::ranges::any_of(outputs, [&](const Bytes& part) {
    return overlap(part, input) && (&part != &outputs[call.rank] || part.data() != input.data());
  });
  const auto shown = [&](int peer) { return *reinterpret_cast<const Whereabouts*>(call.inbox(peer)); };
  *reinterpret_cast<Whereabouts*>(call.outbox()) = reads.show(is_overwritten ? nullptr : input.data());
  call.meet();
  for (int peer = 0; peer < call.size; ++peer)
    if (!shown(peer).address) return false;
  put(outputs[call.rank].data(), input);
  return reads.read(shown, [&](int peer) { return outputs[peer]; });
}

// `outputs[r]` gets rank r's input. With one rank's input alone not empty, this is a broadcast.
inline void all_gather(Call& call, Bytes input, Parts outputs) {
  DirectReads reads(call, DirectReads::kAllGather, std::ranges::min(outputs, {}, &Bytes::size).size());
  if (reads.is_wanted() && all_gather_directly(call, reads, input, outputs)) return;
  const size_t step = round_bytes(call), end = longest(outputs);
  const Filler fill(total(outputs));
  for (size_t start = 0; start == 0 || start < end; start += step) {
    const Bytes ours = piece(input, start, step);
    fill.tee(piece(outputs[call.rank], start, step).data(), call.outbox(), ours.data(), ours.size());
    call.meet();
    for (int turn = 1; turn < call.size; ++turn) {
      const int peer = (call.rank + turn) % call.size;
      const Bytes to = piece(outputs[peer], start, step);
      fill(to.data(), call.inbox(peer), to.size());
    }
  }
}

// `size` bytes in runs of `run`, each `pitch` bytes after the last, as some columns of a matrix lie.
struct Spaced {
  std::byte* data;
  size_t size, run, pitch;

  // From the first byte to the last.
  size_t extent() const { return size == run ? size : (size / run - 1) * pitch + run; }

  // False only if no byte is in both. That is found also for different columns of one matrix.
  bool may_overlap(const Spaced& other) const {
    const auto start = reinterpret_cast<uintptr_t>(data), other_start = reinterpret_cast<uintptr_t>(other.data);
    if (other_start < start) return other.may_overlap(*this);
    const size_t distance = other_start - start;
    if (other.size == 0 || distance >= extent()) return false;
    if (size == run || (other.size != other.run && other.pitch != pitch)) return true;
    return distance % pitch < run || distance % pitch + other.run > pitch;
  }

  // Calls `use(bytes, done)` for each run of the `length` bytes from `start` on, with `done` of them before it.
  template <class Use>
  void each(size_t start, size_t length, Use use) const {
    if (start >= size) return;
    length = std::min(length, size - start);
    for (size_t done = 0, row = start / run, at = start % run; done < length; ++row, at = 0) {
      const Bytes bytes{data + row * pitch + at, std::min(run - at, length - done)};
      use(bytes, done);
      done += bytes.size();
    }
  }
};

// Whether all parts are whole and of one size, and no input lies among the outputs.
inline bool suits_direct_reads(std::span<const Spaced> inputs, std::span<const Spaced> outputs) {
  const auto is_whole = [&](const Spaced& part) { return part.size == part.run && part.size == inputs[0].size; };
  if (!std::ranges::all_of(inputs, is_whole) || !std::ranges::all_of(outputs, is_whole)) return false;
  const auto covering = [](std::span<const Spaced> parts) {
    uintptr_t first = UINTPTR_MAX, end = 0;
    for (const Spaced& part : parts) {
      const auto start = reinterpret_cast<uintptr_t>(part.data);
      if (part.size) first = std::min(first, start), end = std::max(end, start + part.size);
    }
    return std::pair(first, end);
  };
  const auto sent = covering(inputs), received = covering(outputs);
  return sent.second <= received.first || received.second <= sent.first;
}

// `outputs[r]` gets what rank r has as its input for this rank. With empty parts, this is a gather or a scatter.
inline void all_to_all(Call& call, std::span<const Spaced> inputs, std::span<const Spaced> outputs,
                       bool may_read_directly = true) {
  // In the first round every rank shows what it sends and expects, so that all find a difference, and the same end.
  struct Sizes {
    size_t sent, expected;
    const void* address;
  };
  const size_t sizes_bytes = call.size * sizeof(Sizes), table = round_up(sizes_bytes + sizeof(Whereabouts), kLine);
  const size_t step = (std::min(round_bytes(call) + table, call.capacity()) - table) / call.size / kLine * kLine;
  for (int peer = 0; peer < call.size; ++peer)
    reinterpret_cast<Sizes*>(call.outbox())[peer] = {inputs[peer].size, outputs[peer].size, inputs[peer].data};
  DirectReads reads(call, DirectReads::kAllToAll, may_read_directly ? inputs[0].size : 0);
  const bool would_be_read = reads.is_wanted() && suits_direct_reads(inputs, outputs);
  *reinterpret_cast<Whereabouts*>(call.outbox() + sizes_bytes) = would_be_read ? reads.show(&reads) : Whereabouts{};
  const auto shown = [&](int peer) { return *reinterpret_cast<const Whereabouts*>(call.inbox(peer) + sizes_bytes); };
  const auto checked_end = [&] {
    size_t end = 0;
    for (int from = 0; from < call.size; ++from)
      for (int to = 0; to < call.size; ++to) {
        const size_t sent = reinterpret_cast<const Sizes*>(call.inbox(from))[to].sent;
        const size_t expected = reinterpret_cast<const Sizes*>(call.inbox(to))[from].expected;
        if (sent != expected)
          throw Disagreement("Rank " + call.host.name(from) + " called " + std::string(call.text()) + " with " +
                             std::to_string(sent) + " bytes for rank " + call.host.name(to) +
                             ", which called it with room for " + std::to_string(expected) + ".");
        end = std::max(end, sent);
      }
    return end;
  };
  const auto read_directly = [&] {
    copy_bytes(outputs[call.rank].data, inputs[call.rank].data, inputs[call.rank].size);
    const auto from = [&](int peer) {
      Whereabouts part = shown(peer);
      part.address = reinterpret_cast<const Sizes*>(call.inbox(peer))[call.rank].address;
      return part;
    };
    return reads.read(from, [&](int peer) { return Bytes(outputs[peer].data, outputs[peer].size); });
  };

  const Filler fill(std::transform_reduce(outputs.begin(), outputs.end(), size_t{0}, std::plus{},
                                          [](const Spaced& part) { return part.size; }));
  const auto land = [&](int peer, size_t start, size_t length, const std::byte* from) {
    outputs[peer].each(start, length, [&](Bytes to, size_t done) { fill(to.data(), from + done, to.size()); });
  };
  for (size_t start = 0, end = 1; start < end; start += step) {
    for (int peer = 0; peer < call.size; ++peer) {
      std::byte* const lane = call.outbox() + table + lane_between(call, call.rank, peer) * step;
      if (peer != call.rank && !would_be_read)
        inputs[peer].each(start, step, [&](Bytes from, size_t done) { put(lane + done, from); });
    }
    call.meet();
    if (start == 0) {
      end = checked_end();
      int willing = 0;
      for (int peer = 0; peer < call.size; ++peer) willing += shown(peer).address != nullptr;
      if (willing == call.size && read_directly()) return;
      if (willing > 0) return all_to_all(call, inputs, outputs, false);  // Those have put out no data.
    }
    inputs[call.rank].each(start, step,
                           [&](Bytes from, size_t done) { land(call.rank, start + done, from.size(), from.data()); });
    for (int turn = 1; turn < call.size; ++turn) {
      const int peer = (call.rank + turn) % call.size;
      land(peer, start, step, call.inbox(peer) + table + lane_between(call, peer, call.rank) * step);
    }
  }
}

inline void all_to_all(Call& call, Parts inputs, Parts outputs) {
  std::vector<Spaced> runs;
  runs.reserve(2 * call.size);
  for (const Parts parts : {inputs, outputs})
    for (const Bytes part : parts) runs.push_back({part.data(), part.size(), part.size(), part.size()});
  all_to_all(call, std::span(runs).first(call.size), std::span(runs).last(call.size));
}

// Reduces `ours` with what lies at `offset` in the others' lanes for this rank, always in the order of the ranks.
class Reducer {
 public:
  // With lanes of no bytes, all ranks read the same.
  Reducer(Call& call, const Reduction& reduction, size_t lane)
      : call_(call), reduction_(reduction), lane_(lane), sources_(call.size) {}

  void operator()(std::byte* out, Bytes ours, size_t offset = 0) {
    for (int peer = 0; peer < call_.size; ++peer)
      sources_[peer] =
          peer == call_.rank ? ours.data() : call_.inbox(peer) + lane_between(call_, peer, call_.rank) * lane_ + offset;
    reduction_(out, sources_, ours.size());
  }

 private:
  Call& call_;
  const Reduction& reduction_;
  size_t lane_;
  std::vector<const std::byte*> sources_;
};

// `output` gets the reduction of all ranks' inputs for this rank. With one rank's part alone not empty, this is a
// reduce.
inline void reduce_scatter(Call& call, const Reduction& reduction, Parts inputs, Bytes output) {
  const size_t step = lane_bytes(call, call.size), end = longest(inputs);
  Reducer reduce(call, reduction, step);
  const Filler fill(output.size());
  for (size_t start = 0; start == 0 || start < end; start += step) {
    for (int peer = 0; peer < call.size; ++peer)
      if (peer != call.rank)
        put(call.outbox() + lane_between(call, call.rank, peer) * step, piece(inputs[peer], start, step));
    call.meet();
    const Bytes to = piece(output, start, step), ours = piece(inputs[call.rank], start, step);
    if (!fill.past_cache()) {
      reduce(to.data(), ours);
      continue;
    }
    alignas(kLine) std::byte sums[kPage / 4];
    for (size_t at = 0; at < to.size(); at += sizeof(sums)) {
      const Bytes terms = piece(ours, at, sizeof(sums));
      reduce(sums, terms, at);
      fill(to.data() + at, sums, terms.size());
    }
  }
}

inline void all_reduce(Call& call, const Reduction& reduction, Bytes data) {
  if (call.size <= 2 || data.size() * call.size <= (32 << 10)) {
    // Every rank reduces everything. That saves a round, and between two ranks it moves no more.
    const size_t step = round_bytes(call);
    Reducer reduce(call, reduction, 0);
    for (size_t start = 0; start == 0 || start < data.size(); start += step) {
      const Bytes ours = piece(data, start, step);
      put(call.outbox(), ours);
      call.meet();
      reduce(ours.data(), ours);
    }
    return;
  }
  // Each rank reduces one lane of a piece, and shows the result in its own lane while the next piece goes out.
  const size_t lane = std::min(lane_bytes(call, call.size), round_up(data.size() / call.size + 1, kLine));
  const size_t step = lane * call.size;
  Reducer reduce(call, reduction, lane);
  for (size_t start = 0; start < data.size() + step; start += step) {
    for (int peer = 0; peer < call.size; ++peer)
      if (peer != call.rank)
        put(call.outbox() + lane_between(call, call.rank, peer) * lane, piece(data, start + peer * lane, lane));
    call.meet();
    for (int peer = 0; start > 0 && peer < call.size; ++peer) {
      const Bytes to = piece(data, start - step + peer * lane, lane);
      copy_bytes(to.data(), call.inbox(peer), to.size());
    }
    reduce(call.outbox(), piece(data, start + call.rank * lane, lane));
  }
}

}  // namespace spola
