// Copies into a result.
#pragma once

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "kernels/element.hpp"
#include "shm/window.hpp"

namespace spola {

inline void copy_bytes(void* to, const void* from, size_t bytes) {
  if (bytes != 0 && to != from) std::memmove(to, from, bytes);
}

// Into the second-level cache. The place may lie beyond its array.
inline void prefetch(const void* base, size_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset), 0, 2);
}

// Such stores are not ordered by release alone.
inline void order_stores_past_cache() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

// Copies a row to the start of a line, and meanwhile fetches as much of a `later` one.
inline void copy_row(std::byte* to, const std::byte* from, size_t bytes, const void* later,
                     [[maybe_unused]] bool past_cache) {
  size_t at = 0;
#if defined(__x86_64__)
  for (; past_cache && at + kLine <= bytes; at += kLine) {
    prefetch(later, at);
    for (size_t i = at; i < at + kLine; i += sizeof(__m128i))
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + i), _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i)));
  }
#endif
  const size_t whole = bytes / kLine * kLine;
  vectorised([=] {
    for (size_t i = at; i < whole; i += kLine) prefetch(later, i), std::memcpy(to + i, from + i, kLine);
  });
  copy_bytes(to + whole, from + whole, bytes - whole);
}

// Fills a result piece by piece. An ordinary store first reads its line from memory; for a result that cannot stay in
// cache anyway, stores that go past the cache save that read.
class Filler {
 public:
  explicit Filler(size_t result_bytes) : past_cache_(result_bytes >= kCacheBytes) {}

  bool past_cache() const { return past_cache_; }

  void operator()(std::byte* to, const std::byte* from, size_t bytes) const { copy<false>(to, nullptr, from, bytes); }

  // Reads `from` once, for the result and for `also`, which stays in cache.
  void tee(std::byte* to, std::byte* also, const std::byte* from, size_t bytes) const {
    copy<true>(to, also, from, bytes);
  }

  ~Filler() {
    if (past_cache_) order_stores_past_cache();
  }

 private:
  static constexpr size_t kCacheBytes = 8 << 20;
  static constexpr size_t kStretch = 4 * kPage;

  template <bool kTee>
  void copy(std::byte* to, std::byte* also, const std::byte* from, size_t bytes) const {
    const auto plainly = [=](size_t start, size_t end) {
      if constexpr (kTee) copy_bytes(also + start, from + start, end - start);
      copy_bytes(to + start, from + start, end - start);
    };
#if defined(__x86_64__)
    if (!past_cache_ || bytes < 8 * kLine || to == from) return plainly(0, bytes);
    const auto line = [=](size_t start) {
      for (size_t i = start; i < start + kLine; i += sizeof(__m128i)) {
        const __m128i value = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i));
        if constexpr (kTee) _mm_storeu_si128(reinterpret_cast<__m128i*>(also + i), value);
        _mm_stream_si128(reinterpret_cast<__m128i*>(to + i), value);
      }
    };
    size_t at = -reinterpret_cast<uintptr_t>(to) % kLine;
    plainly(0, at);
    // Four pages at a time, since the processor's prefetcher follows each page apart.
    for (; at + kStretch <= bytes; at += kStretch)
      for (size_t first = at; first < at + kPage; first += kLine)
        for (size_t start = first; start < first + kStretch; start += kPage) {
          prefetch(from, start + kStretch);
          line(start);
        }
    for (; at + kLine <= bytes; at += kLine) line(at);
    plainly(at, bytes);
#else
    plainly(0, bytes);
#endif
  }

  bool past_cache_;
};

}  // namespace spola
