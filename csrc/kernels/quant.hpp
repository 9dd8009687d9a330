// Rounding rows to one byte an element. The reference is `quantise_rows` in spola/kernels/rows/reference.py.
#pragma once

#include <algorithm>
#include <limits>
#include <span>
#include <vector>

#include "kernels/element.hpp"
#include "shm/copy.hpp"

namespace spola {

// Each format rounds to nearest, ties to even. It takes a float32's sign bit, and its other bits, at most kLargest's.
struct Int8Format {
  static constexpr float kLargest = 127;
  static uint32_t narrow(uint32_t sign, int32_t size) {
    return std::bit_cast<uint32_t>(std::bit_cast<float>(sign | size) + 0x1.8p23f);  // The sum has a step of one.
  }
};

struct Float8Format {  // e4m3
  static constexpr float kLargest = 448;
  static uint32_t narrow(uint32_t sign, int32_t size) {
    // Adding 2^20 times the leading power of two leaves three bits after it, as a count of steps in the low byte.
    // Subnormal numbers share the least power. The 56 takes that power's own code off again: 56 = -8 * 121 mod 256.
    const int32_t power = std::max(size & 0x7f800000, 121 << 23);
    const float sum = std::bit_cast<float>(size) + std::bit_cast<float>(power + (20 << 23) + 56);
    return sign >> 24 | (std::bit_cast<uint32_t>(sum) + (power >> 20));
  }
};

struct Quant {
  static constexpr size_t kBlock = 128;

  bool fp8;
  float scale;          // Zero for one that fits each block.
  const float* smooth;  // [experts, width], or null.

  // The scales of a row.
  size_t blocks(size_t width) const { return fp8 ? (width + kBlock - 1) / kBlock : 1; }
};

class Quantiser {
 public:
  Quantiser(Quant quant, Type type, size_t width)
      : quant_(quant), values_(width), largest_((width + kBlock - 1) / kBlock), row_bytes_(width * size_of(type)) {
    measure_ = with_float(type, [&]<class T>(T) { return quant.smooth ? &measure<T, true> : &measure<T, false>; });
    round_ = quant.fp8 ? &round<Float8Format> : &round<Int8Format>;
  }

  void operator()(std::byte* out, float* scales, const std::byte* row, size_t expert = 0) {
    measure_(values_, largest_.data(), row, quant_.smooth ? quant_.smooth + expert * values_.size() : nullptr);
    if (quant_.fp8) {
      std::ranges::transform(largest_, scales, [&](int32_t size) { return scale(size, Float8Format::kLargest); });
    } else {
      scales[0] = scale(largest_.empty() ? 0 : std::ranges::max(largest_), Int8Format::kLargest);
    }
    round_(reinterpret_cast<uint8_t*>(out), scales, values_, {row + row_bytes_, row_bytes_});
  }

 private:
  // Sizes are a float's bits without the sign. As integers they compare in vectors, with NaN above infinity.
  static constexpr int32_t kSize = 0x7fffffff, kInfinity = 0x7f800000;
  static constexpr size_t kBlock = Quant::kBlock;

  struct Ahead {
    const std::byte* row;
    size_t bytes;
  };

  float scale(int32_t size, float limit) const {
    if (size >= kInfinity) return std::numeric_limits<float>::quiet_NaN();
    return quant_.scale > 0 ? quant_.scale
                            : std::max(std::bit_cast<float>(size) / limit, std::numeric_limits<float>::min());
  }

  // Widens and smooths a row, and finds the largest size in each block.
  template <class T, bool kSmooth>
  static void measure(std::span<float> values, int32_t* largest, const std::byte* row, const float* factors) {
    vectorised([=] {
      in_blocks<kBlock>(values.size(), [=](size_t start, auto length) {
        const T* from = reinterpret_cast<const T*>(row) + start;
        float lanes[kBlock];
        int32_t size = 0;
        for (size_t i = 0; i < length; ++i) {
          lanes[i] = static_cast<float>(from[i]) * (kSmooth ? factors[start + i] : 1);
          size = std::max(size, std::bit_cast<int32_t>(lanes[i]) & kSize);
        }
        std::memcpy(&values[start], lanes, length * sizeof(float));
        largest[start / kBlock] = size;
      });
    });
  }

  // Division leaves the memory idle, so the next row is fetched meanwhile.
  template <class Format>
  static void round(uint8_t* out, const float* scales, std::span<const float> values, Ahead next) {
    vectorised([out, scales, next, from = values.data(), width = values.size()] {
      const size_t element_bytes = width ? next.bytes / width : 0;
      in_blocks<kBlock>(width, [=](size_t start, auto length) {
        for (size_t at = 0; at < length * element_bytes; at += kLine) prefetch(next.row, start * element_bytes + at);
        const float scale = scales[std::is_same_v<Format, Float8Format> ? start / kBlock : 0];
        uint8_t rounded[kBlock];
        for (size_t i = 0; i < length; ++i) {
          const auto bits = std::bit_cast<int32_t>(from[start + i] / scale);
          const int32_t size = std::min(bits & kSize, std::bit_cast<int32_t>(Format::kLargest));
          rounded[i] = static_cast<uint8_t>(Format::narrow(bits & ~kSize, size));
        }
        scale == scale ? std::memcpy(out + start, rounded, length) : std::memset(out + start, 0, length);
      });
    });
  }

  Quant quant_;
  std::vector<float> values_;
  std::vector<int32_t> largest_;
  size_t row_bytes_;
  void (*measure_)(std::span<float>, int32_t*, const std::byte*, const float*);
  void (*round_)(uint8_t*, const float*, std::span<const float>, Ahead);
};

// out[r] and scales[r] = source[index[r]], smoothed for experts[r], and rounded.
inline void quantise_rows(std::byte* out, float* scales, const std::byte* source, Type type, size_t width,
                          std::span<const int64_t> index, const int64_t* experts, Quant quant) {
  Quantiser quantise(quant, type, width);
  const size_t row_bytes = width * size_of(type), blocks = quant.blocks(width);
  for (size_t row = 0; row < index.size(); ++row)
    quantise(out + row * width, scales + row * blocks, source + index[row] * row_bytes, experts ? experts[row] : 0);
}

}  // namespace spola
