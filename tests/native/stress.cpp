// Stresses the core without Python, for the sanitizers. Ranks are threads that use the same mappings, which lets
// ThreadSanitizer check the ordering of every byte that passes between them.
#include <cstdio>
#include <cstdlib>
#include <random>
#include <source_location>
#include <thread>

#include "exchange/exchange.hpp"
#include "kernels/tasks.hpp"
#include "shm/connection.hpp"

using namespace spola;

namespace {

constexpr double kTimeout = 120;
std::atomic<int> checks = 0;

void check(bool holds, std::source_location where = std::source_location::current()) {
  ++checks;
  if (holds) return;
  std::fprintf(stderr, "%s:%u: check failed\n", where.file_name(), where.line());
  std::_Exit(1);
}

template <class Error, class Body>
void check_throws(const char* words, Body body) {
  try {
    body();
  } catch (const Error& error) {
    return check(std::string_view(error.what()).find(words) != std::string_view::npos);
  }
  check(false);
}

// Small whole numbers, so that sums are exact.
float value(size_t a, size_t b, size_t c) { return static_cast<float>((a * 7919 + b * 104729 + c * 31) % 251); }

std::vector<float> values(size_t count, size_t a, size_t b) {
  std::vector<float> made(count);
  for (size_t i = 0; i < count; ++i) made[i] = value(a, b, i);
  return made;
}

Bytes bytes(std::vector<float>& data) { return std::as_writable_bytes(std::span(data)); }

std::vector<Bytes> parts(std::vector<std::vector<float>>& lists) {
  std::vector<Bytes> made;
  for (auto& list : lists) made.push_back(bytes(list));
  return made;
}

// Every rank draws the same numbers from `random`.
struct Rank {
  Connection& connection;
  std::byte* user_memory(int peer) { return connection.host.at<std::byte>(peer, Connection::bytes(size)); }
  int rank = connection.host.rank(), size = connection.host.size();
  std::mt19937 random{static_cast<unsigned>(size)};

  template <class Body>
  auto call(const std::string& text, Body body, double timeout = kTimeout) {
    return Call::run(connection.rounds, text, 0, timeout, body);
  }

  size_t length() { return random() % (size_t{1} << random() % 19); }

  std::vector<float> sum(size_t count, size_t b) {
    std::vector<float> total(count);
    for (int peer = 0; peer < size; ++peer)
      for (size_t i = 0; i < count; ++i) total[i] += value(peer, b, i);
    return total;
  }

  void collectives() {
    const Reduction adding(Type::float32, Op::sum);
    auto data = values(length(), rank, 0);
    call("all_reduce", [&](Call& c) { all_reduce(c, adding, bytes(data)); });
    check(data == sum(data.size(), 0));

    std::vector<std::vector<float>> inputs, outputs;
    for (int peer = 0; peer < size; ++peer) inputs.push_back(values(length(), rank, peer));
    std::vector<float> ours(inputs[rank].size());
    call("reduce_scatter", [&](Call& c) { reduce_scatter(c, adding, parts(inputs), bytes(ours)); });
    check(ours == sum(ours.size(), rank));
    call("all_gather", [&](Call& c) { all_gather(c, bytes(ours), parts(inputs)); });
    for (int peer = 0; peer < size; ++peer) check(inputs[peer] == sum(inputs[peer].size(), peer));

    outputs.resize(size);
    for (int from = 0; from < size; ++from)
      for (int to = 0; to < size; ++to) {
        const size_t count = length();
        if (from == rank) inputs[to] = values(count, from, to);
        if (to == rank) outputs[from].resize(count);
      }
    call("all_to_all", [&](Call& c) { all_to_all(c, parts(inputs), parts(outputs)); });
    for (int peer = 0; peer < size; ++peer) check(outputs[peer] == values(outputs[peer].size(), peer, rank));
  }

  void exchange() {
    const size_t experts = 1 + random() % 9, slots = random() % 5, width = 1 + length(), seed = random();
    const size_t align = 1 + random() % 3;
    Placement placement{std::vector<std::vector<Place>>(experts), {}, 0};
    std::vector<int32_t> positions(size);
    for (size_t expert = 0; expert < experts; ++expert)
      for (int copies = 1 + random() % std::min(size, 2), holder = random() % size; copies > 0; --copies) {
        holder = (holder + 1) % size;
        placement.copies[expert].push_back({holder, positions[holder]++});
        if (holder == rank) placement.held.push_back(static_cast<int32_t>(expert));
      }
    std::mt19937 own(static_cast<unsigned>(seed + rank));
    const size_t tokens = own() % (2 + 200'000 / (width + 100));
    std::vector<int64_t> ids(tokens * slots);
    for (int64_t& id : ids) id = static_cast<int64_t>(own() % (experts + 1)) - 1;
    auto x = values(tokens * width, rank, 1), weights = values(ids.size(), rank, 2);

    const Route route = call("route", [&](Call& c) { return Route(c, placement, ids.data(), tokens, slots, align); });
    std::vector<float> rows(route.rows() * width), y(x.size()), expected(x.size());
    call("spread", [&](Call& c) { spread(c, route, bytes(x).data(), bytes(rows).data(), width * sizeof(float)); });
    call("collect", [&](Call& c) {
      collect(c, connection.pipes, route, bytes(rows).data(), Type::float32, width, {weights.data(), Type::float32},
              y.data());
    });
    for (size_t position = 0; position < ids.size(); ++position) {
      if (ids[position] < 0) weights[position] = 0;
      for (size_t i = position / slots * width, end = i + width; i < end; ++i) expected[i] += weights[position] * x[i];
    }
    check(y == expected);

    std::vector<float> by_row(route.rows()), by_slot(ids.size(), -1);
    call("slots", [&](Call& c) {
      spread_slots(c, route, weights.data(), by_row.data());
      collect_slots(c, route, by_row.data(), by_slot.data());
    });
    check(by_slot == weights);

    if (width > kWidestQuantised) return;
    const auto smooth = values(experts * width, 0, 4);
    const Quant quant{seed % 2 == 0, 0, seed % 3 == 0 ? smooth.data() : nullptr};
    const size_t blocks = quant.blocks(width);
    std::vector<std::byte> rounded(rows.size()), alone(width);
    std::vector<float> scales(route.rows() * blocks), scales_alone(blocks);
    call("quantised", [&](Call& c) {
      spread_quantised(c, route, bytes(x).data(), Type::float32, width, quant, rounded.data(), scales.data());
    });
    Quantiser quantise(quant, Type::float32, width);
    for (const Route::Run& run : route.runs)
      for (size_t row = run.start; row < run.padding; ++row) {
        quantise(alone.data(), scales_alone.data(), &bytes(rows)[row * width * sizeof(float)], run.expert);
        check(std::ranges::equal(alone, std::span(rounded).subspan(row * width, width)) &&
              std::ranges::equal(scales_alone, std::span(scales).subspan(row * blocks, blocks)));
      }
  }

  // A stream around the ring of ranks, longer than a pipe holds.
  void streams() {
    const int right = (rank + 1) % size, left = (rank + size - 1) % size;
    auto sent = values(400'000, rank, 3);
    std::vector<float> received(sent.size());
    Pipes& pipes = connection.pipes;
    for (Bytes out = bytes(sent), in = bytes(received); !out.empty() || !in.empty();) {
      const uint64_t seen = pipes.events(rank).read();
      out = out.subspan(pipes.push(right, out));
      in = in.subspan(pipes.pull(left, in));
      if (out.empty() && in.empty()) break;
      check(
          connection.host.wait([&] { return pipes.events(rank).read() != seen; }, [](int) { return false; }, kTimeout));
    }
    check(received == values(sent.size(), left, 3));
  }

  // Plain writes, ordered by nothing but the slots' counters. Some pauses are long enough for the waiter to sleep.
  void signals() {
    const int right = (rank + 1) % size, left = (rank + size - 1) % size;
    for (int turn = 0; turn < 200; ++turn) {
      if (turn % 40 == rank) std::this_thread::sleep_for(std::chrono::milliseconds(2));
      *user_memory(right) = std::byte(turn);
      connection.counters.notify(right, 0);
      check(connection.counters.wait(left, 0, kTimeout) && *user_memory(rank) == std::byte(turn));
      connection.counters.notify(left, 1);
      check(connection.counters.wait(right, 1, kTimeout));
    }
  }

  void failures() {
    const auto meet = [](Call& c) { c.meet(); };
    check_throws<Disagreement>("rank 1 called odd", [&] { call(rank == 1 ? "odd" : "usual", meet); });
    check_throws<Call::Refusal>("no", [&] { call("usual", [&](Call& c) { rank == 1 ? c.refuse("no") : c.meet(); }); });
    call("last", meet);
    if (rank != 1)
      check_throws<PeerFailure>("rank 1 is late (its last call was last", [&] { call("alone", meet, 0.1); });
    if (rank == 1) check_throws<PeerFailure>("Rank 0 has left", [&] { connection.counters.wait(0, 2, kTimeout); });
  }
};

void run(int size) {
  std::vector<std::shared_ptr<Window>> windows;
  std::vector<int> names;
  std::vector<std::unique_ptr<Connection>> connections;
  for (int rank = 0; rank < size; ++rank) {
    windows.push_back(std::make_shared<Window>("stress", Connection::bytes(size) + 1));
    names.push_back(rank);
  }
  for (int rank = 0; rank < size; ++rank)
    connections.push_back(std::make_unique<Connection>(rank, windows, names, [] {}));
  std::vector<std::jthread> threads;
  for (auto& connection : connections)
    threads.emplace_back([&connection, size] {
      Rank rank{*connection};
      for (int turn = 0; turn < 25; ++turn) {
        rank.collectives();
        rank.exchange();
      }
      rank.call("pipes are free", [](Call& c) { c.meet(); });
      rank.streams();
      rank.signals();
      if (size > 1) rank.failures();
    });
}

// Every task runs once and is seen to have, while the lender's offers come and go.
void borrow_cores() {
  const auto offer = std::make_shared<Offer>();
  auto borrowers = Borrowers::make({offer}, 2);
  Borrowers::of_this_thread() = borrowers;
  std::atomic<int> borrowed = 0;
  const auto owner = std::this_thread::get_id();
  const std::jthread lender([&](std::stop_token stop) {
    for (int cores = 1; !stop.stop_requested(); cores = cores % 3 + 1) {
      offer->open(cores);
      std::this_thread::sleep_for(std::chrono::microseconds(500));
      offer->close();
    }
  });
  for (int call = 0; call < 200 || borrowed < 20; ++call) {
    std::vector<int> runs(16);
    share_tasks(runs.size(), 1, [&](size_t task) {
      std::this_thread::sleep_for(std::chrono::microseconds(10));
      ++runs[task], borrowed += std::this_thread::get_id() != owner;
    });
    check(std::ranges::count(runs, 1) == 16);
  }
  borrowers.reset();
  check(offer.use_count() == 1);  // No thread is left to free it later.
}

}  // namespace

int main() {
  borrow_cores();
  for (const int size : {1, 2, 3, 6}) run(size);
  std::printf("stress: %d checks hold\n", checks.load());
}
