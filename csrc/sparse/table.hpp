// A server's part of an embedding table whose ids are any 64-bit values, and the way from an id to its server.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <new>
#include <span>
#include <stdexcept>
#include <vector>

#include "kernels/element.hpp"
#include "shm/window.hpp"

namespace spola {

using Ids = std::span<const uint64_t>;

// SplitMix64's output function. New rows and the ids' servers follow from it, so saved tables depend on it.
constexpr uint64_t scramble(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// From the upper bits, since a server's index goes by the lower ones.
inline size_t server_of(uint64_t id, size_t servers) { return (scramble(id) >> 40) * servers >> 24; }

// Writes each id once into `distinct`, grouped by server, and where it went into `places`. Gives each server's count.
inline std::vector<size_t> sort_by_server(Ids ids, size_t servers, uint64_t* distinct, int64_t* places) {
  if (ids.size() >= UINT32_MAX) throw std::invalid_argument("A call takes fewer than 2^32 ids.");
  std::vector<uint32_t> seen(std::bit_ceil(2 * ids.size() + 1));  // One more than an id's first position; 0 is free.
  std::vector<size_t> counts(servers), next(servers);
  for (size_t at = 0; at < ids.size(); ++at) {
    size_t slot = scramble(ids[at]) & (seen.size() - 1);
    while (seen[slot] && ids[seen[slot] - 1] != ids[at]) slot = (slot + 1) & (seen.size() - 1);
    if (!seen[slot]) {
      seen[slot] = static_cast<uint32_t>(at + 1);
      ++counts[server_of(ids[at], servers)];
    }
    places[at] = seen[slot] - 1;
  }
  for (size_t server = 1; server < servers; ++server) next[server] = next[server - 1] + counts[server - 1];
  for (size_t at = 0; at < ids.size(); ++at) {
    const auto first = static_cast<size_t>(places[at]);
    places[at] = first == at ? next[server_of(ids[at], servers)]++ : places[first];
    distinct[places[at]] = ids[at];
  }
  return counts;
}

// Zeroed memory that grows without a copy, and so never needs room for two of itself.
class Region {
 public:
  explicit Region(size_t bytes)
      : data_(checked(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))), size_(bytes) {
    madvise(data_, size_, MADV_HUGEPAGE);
  }
  Region(const Region&) = delete;
  ~Region() { munmap(data_, size_); }

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }
  void grow(size_t bytes) {
    if (bytes > kHugePage) bytes = round_up(bytes, kHugePage);  // So that the kernel can move huge pages whole.
    data_ = checked(mremap(data_, size_, bytes, MREMAP_MAYMOVE));
    size_ = bytes;
  }

 private:
  static constexpr size_t kHugePage = 2 << 20;

  static std::byte* checked(void* address) {
    if (address == MAP_FAILED) throw std::bad_alloc();
    return static_cast<std::byte*>(address);
  }

  std::byte* data_;
  size_t size_;
};

// Records of an id, its row and Adagrad's sums, in order of arrival, and an open-addressed index of their numbers.
// A row that was never updated follows from its id, and takes no memory. One thread at a time.
class Table {
 public:
  Table(size_t dim, bool adagrad, uint64_t seed, float init_range)
      : dim_(dim),
        width_(adagrad ? 2 * dim : dim),
        stride_(sizeof(uint64_t) + (width_ + width_ % 2) * sizeof(float)),
        seed_(scramble(seed)),
        init_range_(init_range) {}

  size_t size() const { return size_; }

  void pull(Ids ids, float* rows) const {
    for (size_t at = 0; at < ids.size(); ++at, rows += dim_) {
      look_ahead(ids, at);
      if (const uint32_t number = entry(ids[at]))
        std::copy_n(values(number), dim_, rows);
      else
        draw(ids[at], rows);
    }
  }

  // The arithmetic of torch.optim's SGD and Adagrad with their defaults.
  void push(Ids ids, const float* gradients, float lr) {
    vectorised([&] {
      for (size_t at = 0; at < ids.size(); ++at, gradients += dim_) {
        look_ahead(ids, at);
        float* __restrict row = stored(ids[at]);
        if (width_ == dim_) {
          for (size_t i = 0; i < dim_; ++i) row[i] -= lr * gradients[i];
        } else {
          for (size_t i = 0; i < dim_; ++i) {
            row[dim_ + i] += gradients[i] * gradients[i];
            row[i] -= lr * gradients[i] / (std::sqrt(row[dim_ + i]) + 1e-10f);
          }
        }
      }
    });
  }

  // Records `start` to `start + count`, each row followed by its sums.
  void read(size_t start, size_t count, uint64_t* ids, float* rows) const {
    if (start + count > size_) throw std::out_of_range("The table has fewer rows.");
    for (size_t at = 0; at < count; ++at) {
      ids[at] = id_of(start + at + 1);
      std::copy_n(values(start + at + 1), width_, rows + at * width_);
    }
  }

  // The reverse of `read`, for the ids that belong to `server`.
  void write(Ids ids, const float* rows, size_t server, size_t servers) {
    for (size_t at = 0; at < ids.size(); ++at)
      if (server_of(ids[at], servers) == server) std::copy_n(rows + at * width_, width_, stored(ids[at]));
  }

 private:
  static constexpr size_t kAhead = 8;

  uint64_t& id_of(size_t number) const {
    return *reinterpret_cast<uint64_t*>(records_.data() + (number - 1) * stride_);
  }
  float* values(size_t number) const { return reinterpret_cast<float*>(&id_of(number) + 1); }
  size_t slots() const { return index_.size() / sizeof(uint32_t); }
  uint32_t& slot(size_t at) const { return reinterpret_cast<uint32_t*>(index_.data())[at & (slots() - 1)]; }

  // The id's record number, counted from 1, or else the 0 where that belongs.
  uint32_t& entry(uint64_t id) const {
    size_t at = scramble(id);
    while (slot(at) && id_of(slot(at)) != id) ++at;
    return slot(at);
  }

  // A large table misses the cache twice for each id, so both loads start early. Unless it is inlined, GCC takes this
  // for a function without effect, and drops it.
  [[gnu::always_inline]] void look_ahead(Ids ids, size_t at) const {
    if (at + 2 * kAhead >= ids.size()) return;
    __builtin_prefetch(&slot(scramble(ids[at + 2 * kAhead])));
    if (const uint32_t number = slot(scramble(ids[at + kAhead]))) {
      __builtin_prefetch(&id_of(number));
      __builtin_prefetch(values(number) + dim_ - 1);
      __builtin_prefetch(values(number) + width_ - 1);
    }
  }

  void draw(uint64_t id, float* row) const {
    const uint64_t key = scramble(id ^ seed_);
    for (size_t i = 0; i < dim_; ++i)
      row[i] = static_cast<float>(static_cast<int64_t>(scramble(key + i)) >> 40) * 0x1p-23f * init_range_;
  }

  float* stored(uint64_t id) {
    if (const uint32_t number = entry(id)) return values(number);
    if (size_ == UINT32_MAX) throw std::length_error("A server holds under 2^32 rows of a table: use more servers.");
    if ((size_ + 1) * stride_ > records_.size()) records_.grow((size_ + 1) * stride_ * 5 / 4);
    if (2 * size_ >= slots()) grow_index();
    id_of(++size_) = id;
    entry(id) = static_cast<uint32_t>(size_);
    draw(id, values(size_));
    return values(size_);
  }

  void grow_index() {
    index_.grow(2 * index_.size());
    std::memset(index_.data(), 0, index_.size());
    for (size_t number = 1; number <= size_; ++number) {
      if (number + 2 * kAhead <= size_) __builtin_prefetch(&slot(scramble(id_of(number + 2 * kAhead))));
      size_t at = scramble(id_of(number));
      while (slot(at)) ++at;
      slot(at) = static_cast<uint32_t>(number);
    }
  }

  size_t dim_, width_, stride_, size_ = 0;
  uint64_t seed_;
  float init_range_;
  Region records_{4096}, index_{4096};
};

}  // namespace spola
