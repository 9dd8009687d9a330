// The instruction sets: each one's vector of floats, and how it loads and multiplies.
//
// Vectors go by reference, because by value their calling convention would differ between the sets.
#pragma once

#include <algorithm>
#include <utility>

#include "kernels/element.hpp"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace spola {

struct Baseline {
  static constexpr int kLanes = 4;
  using Vector [[gnu::vector_size(16)]] = float;
  using Halves [[gnu::vector_size(8)]] = uint16_t;
  using Words [[gnu::vector_size(16)]] = uint32_t;

  static bool is_present() { return true; }
  static void broadcast(Vector& to, float value) { to = Vector{value, value, value, value}; }
  static void load(Vector& to, const float* from) { std::memcpy(&to, from, sizeof(to)); }
  static void load(Vector& to, const BFloat16* from) {
    Halves halves;
    std::memcpy(&halves, from, sizeof(halves));
    to = std::bit_cast<Vector>(__builtin_convertvector(halves, Words) << 16);
  }
  static void load(Vector& to, const Float16* from) {
    to = Vector{float(from[0]), float(from[1]), float(from[2]), float(from[3])};
  }
#if defined(__aarch64__)
  static void add_product(Vector& sum, const Vector& a, const Vector& b) { sum = vfmaq_f32(sum, a, b); }
#else
  static void add_product(Vector& sum, const Vector& a, const Vector& b) { sum += a * b; }
#endif
};

#if defined(__x86_64__)
#define SPOLA_AVX2 gnu::target("avx2,fma,f16c")
struct Avx2 {
  static constexpr int kLanes = 8;
  using Vector [[gnu::vector_size(32)]] = float;

  static bool is_present() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
  [[SPOLA_AVX2]] static void broadcast(Vector& to, float value) { to = _mm256_set1_ps(value); }
  [[SPOLA_AVX2]] static void load(Vector& to, const float* from) { to = _mm256_loadu_ps(from); }
  [[SPOLA_AVX2]] static void load(Vector& to, const BFloat16* from) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
    to = _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
  }
  [[SPOLA_AVX2]] static void load(Vector& to, const Float16* from) {
    to = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  }
  [[SPOLA_AVX2]] static void add_product(Vector& sum, const Vector& a, const Vector& b) {
    sum = _mm256_fmadd_ps(a, b, sum);
  }
};

#define SPOLA_AVX512 gnu::target("avx512f")
struct Avx512 {
  static constexpr int kLanes = 16;
  static constexpr __mmask16 kAll = 0xffff;  // GCC 12 warns about its own headers' forms without a mask.
  using Vector [[gnu::vector_size(64)]] = float;

  static bool is_present() { return __builtin_cpu_supports("avx512f"); }
  [[SPOLA_AVX512]] static void broadcast(Vector& to, float value) { to = _mm512_set1_ps(value); }
  [[SPOLA_AVX512]] static void load(Vector& to, const float* from) { to = _mm512_loadu_ps(from); }
  [[SPOLA_AVX512]] static void load(Vector& to, const BFloat16* from) {
    const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
    to = _mm512_castsi512_ps(_mm512_maskz_slli_epi32(kAll, _mm512_maskz_cvtepu16_epi32(kAll, halves), 16));
  }
  [[SPOLA_AVX512]] static void load(Vector& to, const Float16* from) {
    to = _mm512_maskz_cvtph_ps(kAll, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
  }
  [[SPOLA_AVX512]] static void add_product(Vector& sum, const Vector& a, const Vector& b) {
    sum = _mm512_fmadd_ps(a, b, sum);
  }
};
#endif

// Calls `body(i)` for each i below kCount, unrolled, so that arrays indexed by i stay in registers.
template <int kCount, class Body>
void unrolled(Body body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    (body(kIndex), ...);
  }(std::make_integer_sequence<int, kCount>{});
}

// Adds up the lanes of each vector, by the same tree for all. The totals end up side by side at the array's start.
template <int kCount, int kWidth, class Vector, int... kLane>
void add_lanes(Vector* sums, std::integer_sequence<int, kLane...> lanes) {
  if constexpr (kWidth > 1) {
    unrolled<(kCount + 1) / 2>([&](int i) {
      const Vector &a = sums[2 * i], &b = sums[std::min(2 * i + 1, kCount - 1)];
      sums[i] = __builtin_shufflevector(a, b, (2 * kLane)...) + __builtin_shufflevector(a, b, (2 * kLane + 1)...);
    });
    add_lanes<(kCount + 1) / 2, kWidth / 2>(sums, lanes);
  }
}

template <class Body>
[[gnu::flatten]] void on_baseline(Body& body) {
  body(Baseline{});
}

#if defined(__x86_64__)
template <class Body>
[[gnu::flatten, SPOLA_AVX2]] void on_avx2(Body& body) {
  body(Avx2{});
}

template <class Body>
[[gnu::flatten, SPOLA_AVX512]] void on_avx512(Body& body) {
  body(Avx512{});
}
#endif

// Calls `body(Set{})`, compiled for the widest set that the processor has, up to `lanes` floats.
template <class Body>
void with_widest([[maybe_unused]] int lanes, Body body) {
#if defined(__x86_64__)
  if (lanes >= Avx512::kLanes && Avx512::is_present()) return on_avx512(body);
  if (lanes >= Avx2::kLanes && Avx2::is_present()) return on_avx2(body);
#endif
  on_baseline(body);
}

}  // namespace spola
