// Rows of float32 in the first-level cache, on which the layers compute. Every loop here vectorises, and gives the same
// bits with any vector width.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/vectors.hpp"
#include "kernels/view.hpp"

namespace spola {

using Floats = std::vector<float>;

inline void read_row(float* __restrict to, const View& from, size_t row) {
  with_single_or_half(from.type, [&]<class T>(T) {
    const T* __restrict source = static_cast<const T*>(from.data) + row * from.row_stride;
    for (size_t i = 0, count = from.columns; i < count; ++i) to[i] = float(source[i]);
  });
}

inline void write_row(const View& to, size_t row, const float* __restrict from) {
  with_single_or_half(to.type, [&]<class T>(T) {
    T* __restrict target = static_cast<T*>(to.data) + row * to.row_stride;
    for (size_t i = 0, count = to.columns; i < count; ++i) {
      if constexpr (std::is_class_v<T>) {
        target[i].bits = T(from[i]).bits;
      } else {
        target[i] = from[i];
      }
    }
  });
}

// Within 2e-7 of its value. It gives 0 below -80, since a subnormal result would slow every product that reads it.
inline float exponential(float x) {
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves a whole number in the lowest bits.
  const float bounded = x > 88.f ? 88.f : x;
  const float shifted = bounded * 1.44269504f + kRounder, twos = shifted - kRounder;
  const float r = bounded - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2 in two parts, the first exact.
  const float series =
      1 + r * (1 + r * (0.5f + r * (0.16666505f + r * (0.04166646f + r * (0.00836913f + r * 0.00139335f)))));
  const float power = std::bit_cast<float>((std::bit_cast<uint32_t>(shifted) + 127) << 23);
  return x < -80.f ? 0.f : series * power;
}

inline float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

// Of `value(i)` for i below `count`: in 32 lanes, and then the lanes in halves.
template <class Value>
float sum_of(size_t count, Value value) {
  constexpr size_t kLanes = 32;
  float lanes[kLanes] = {};
  in_blocks<kLanes>(count, [&](size_t first, size_t length) {
#pragma omp simd
    for (size_t i = 0; i < length; ++i) lanes[i] += value(first + i);
  });
  unrolled<5>([&](int round) {
    const size_t half = kLanes >> (round + 1);
#pragma omp simd
    for (size_t i = 0; i < half; ++i) lanes[i] += lanes[i + half];
  });
  return lanes[0];
}

// It may pass over NaN, which the sum of exponentials that follows does not.
inline float largest(const float* values, size_t count) {
  // Whole numbers in the floats' order, since a maximum of floats does not vectorise.
  const auto ordered = [](int32_t bits) { return bits ^ (bits >> 31 & INT32_MAX); };
  int32_t top = ordered(std::bit_cast<int32_t>(-INFINITY));
  for (size_t i = 0; i < count; ++i) top = std::max(top, ordered(std::bit_cast<int32_t>(values[i])));
  return std::bit_cast<float>(ordered(top));
}

}  // namespace spola
