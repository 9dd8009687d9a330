// What codes and scales stand for, one at a time and a run at a time in each instruction set.
#pragma once

#include <cmath>

#include "kernels/vectors.hpp"
#include "quantised/matrix.hpp"

namespace spola {

struct PowerOfTwo {
  uint8_t bits;

  explicit operator float() const {
    return std::bit_cast<float>(bits == 0 ? 0x400000u : bits == 255 ? 0x7fc00000u : uint32_t{bits} << 23);
  }
};

template <class Body>
auto with_scale(Type type, Body body) {
  if (type == Type::float32) return body(float{});
  if (type == Type::bfloat16) return body(BFloat16{});
  if (type == Type::float16) return body(Float16{});
  return body(PowerOfTwo{});
}

template <Code kCode>
using CodeTag = std::integral_constant<Code, kCode>;

template <class Body>
auto with_code(Code code, Body body) {
  if (code == Code::int8) return body(CodeTag<Code::int8>{});
  if (code == Code::int4) return body(CodeTag<Code::int4>{});
  if (code == Code::e2m1) return body(CodeTag<Code::e2m1>{});
  return body(CodeTag<Code::e4m3>{});
}

alignas(64) inline constexpr float kInt4[16] = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
alignas(64) inline constexpr float kE2m1[16] = {0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6};

// An e4m3 whose bits are moved into a float16 is this much too small, subnormal or not.
constexpr float kE4m3InHalf = 256;

template <Code kCode>
float value_of(const uint8_t* codes, size_t index) {
  if constexpr (kCode == Code::int8) {
    return static_cast<int8_t>(codes[index]);
  } else if constexpr (kCode == Code::e4m3) {
    const uint32_t size = codes[index] & 0x7f, sign = codes[index] & 0x80;
    return size == 0x7f ? NAN : Float16Format::widen(sign << 24 | size << 23) * kE4m3InHalf;
  } else {
    return (kCode == Code::int4 ? kInt4 : kE2m1)[codes[index / 2] >> index % 2 * 4 & 15];
  }
}

template <class Set>
using Run = typename Set::Vector[kRun / Set::kLanes];

// Whether `decode` gives a run's even columns and then its odd ones.
template <class Set, Code kCode>
constexpr bool kUnzips = Set::kLanes == 16 && bits_of(kCode) == 4;

template <Code kCode>
void decode(Baseline, Run<Baseline>& to, const uint8_t* codes, float scale) {
  for (size_t i = 0; i < kRun; ++i) to[i / Baseline::kLanes][i % Baseline::kLanes] = value_of<kCode>(codes, i) * scale;
}

#if defined(__x86_64__)
// Sixteen e4m3 as float16, each kE4m3InHalf times too small.
[[gnu::target("avx2")]] inline void e4m3_as_halves(__m256i& to, const uint8_t* codes) {
  const __m256i wide =
      _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(codes))), 7);
  // The sign now fills the exponent's first bit too. That bit must be 0, except in NaN, whose other bits are all 1.
  const __m256i first = _mm256_set1_epi16(0x4000), carried = _mm256_add_epi16(wide, _mm256_set1_epi16(0x80));
  to = _mm256_xor_si256(_mm256_andnot_si256(first, wide), _mm256_and_si256(first, _mm256_xor_si256(wide, carried)));
}

template <Code kCode>
[[SPOLA_AVX2]] void decode(Avx2, Run<Avx2>& to, const uint8_t* codes, float scale) {
  using Words [[gnu::vector_size(32)]] = uint32_t;
  constexpr Words kLane{0, 1, 2, 3, 4, 5, 6, 7};
  const __m256 factor = _mm256_set1_ps(kCode == Code::e4m3 ? scale * kE4m3InHalf : scale);
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    if constexpr (kCode == Code::int8) {
      const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(codes + 8 * i));
      to[i] = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes)) * factor;
    } else if constexpr (kCode == Code::e4m3) {
      __m256i halves;
      e4m3_as_halves(halves, codes + i / 2 * 16);
      to[i] = _mm256_cvtph_ps(i % 2 ? _mm256_extracti128_si256(halves, 1) : _mm256_castsi256_si128(halves)) * factor;
    } else {
      uint32_t word;
      std::memcpy(&word, codes + 4 * i, sizeof(word));
      const Words own = (Words{} + word) >> kLane * 4;
      if constexpr (kCode == Code::int4) {
        to[i] = _mm256_fmadd_ps(_mm256_cvtepi32_ps(reinterpret_cast<__m256i>(own & 15)), factor, factor * -8);
      } else {  // The table is of sizes. Its entries hold their own index too, which the code then cancels but for the
                // sign.
        const Words table = reinterpret_cast<Words>(_mm256_load_ps(kE2m1) * factor) ^ kLane << 28;
        const __m256i size =
            _mm256_permutevar8x32_epi32(reinterpret_cast<__m256i>(table), reinterpret_cast<__m256i>(own));
        to[i] = reinterpret_cast<__m256>(reinterpret_cast<Words>(size) ^ own << 28);
      }
    }
  }
}

template <Code kCode>
[[SPOLA_AVX512]] void decode(Avx512, Run<Avx512>& to, const uint8_t* codes, float scale) {
  constexpr __mmask16 kAll = Avx512::kAll;
  const __m512 factor = _mm512_set1_ps(kCode == Code::e4m3 ? scale * kE4m3InHalf : scale);
  const auto* bytes = reinterpret_cast<const __m128i*>(codes);
  if constexpr (bits_of(kCode) == 4) {
    const __m512 table = _mm512_load_ps(kCode == Code::int4 ? kInt4 : kE2m1) * factor;
    const __m512i pairs = _mm512_maskz_cvtepu8_epi32(kAll, _mm_loadu_si128(bytes));
    to[0] = _mm512_maskz_permutexvar_ps(kAll, pairs, table);
    to[1] = _mm512_maskz_permutexvar_ps(kAll, _mm512_maskz_srli_epi32(kAll, pairs, 4), table);
  } else {
#pragma GCC unroll 2
    for (int i = 0; i < 2; ++i) {
      if constexpr (kCode == Code::int8) {
        to[i] = _mm512_maskz_cvtepi32_ps(kAll, _mm512_maskz_cvtepi8_epi32(kAll, _mm_loadu_si128(bytes + i))) * factor;
      } else {
        __m256i halves;
        e4m3_as_halves(halves, codes + 16 * i);
        to[i] = _mm512_maskz_cvtph_ps(kAll, halves) * factor;
      }
    }
  }
}
#endif

}  // namespace spola
