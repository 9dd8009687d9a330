// Element types, and running a loop over them with the widest vectors that the processor has.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <type_traits>

namespace spola {

// The 16-bit floats. Each converts between float32 and its bits in the upper half of a word, whose lower half is zero.
// The conversions have no branches, so that loops over them vectorise. They round to nearest, ties to even.
struct BFloat16Format {
  static float widen(uint32_t upper) { return std::bit_cast<float>(upper); }
  static uint32_t narrow(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    return value != value ? 0x7fc00000u : (wide + 0x7fff + (wide >> 16 & 1)) & 0xffff0000;
  }
};

struct Float16Format {
  static float widen(uint32_t upper) {
    const auto size = static_cast<int32_t>(upper & 0x7fffffff);
    const auto subnormal = std::bit_cast<uint32_t>(static_cast<float>(size) * 0x1p-40f);
    const uint32_t normal = (size >> 3) + choose(size < 0x7c000000, kBias, 2 * kBias);
    return std::bit_cast<float>((upper & 0x80000000) | choose(size < 0x4000000, subnormal, normal));
  }
  static uint32_t narrow(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    const auto size = static_cast<int32_t>(wide & 0x7fffffff);
    // Adding one half makes the hardware round to a multiple of 2^-24, which is the step of the subnormal numbers.
    const uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(size) + 0.5f) - 0x3f000000;
    const uint32_t normal = (size - kBias + 0xfff + (size >> 13 & 1)) >> 13;
    const uint32_t finite = choose(size < 0x38800000, subnormal, normal);
    const uint32_t beyond = choose(size > 0x7f800000, 0x7e00, 0x7c00);
    return (wide & 0x80000000) | choose(size < 0x47800000, finite, beyond) << 16;
  }

 private:
  static constexpr uint32_t kBias = (127 - 15) << 23;
  static uint32_t choose(bool first, uint32_t a, uint32_t b) { return b ^ ((a ^ b) & -uint32_t{first}); }
};

template <class F>
struct Half {
  using Format = F;
  uint16_t bits;

  Half() = default;
  explicit Half(float value) : bits(static_cast<uint16_t>(Format::narrow(value) >> 16)) {}
  explicit operator float() const { return Format::widen(uint32_t{bits} << 16); }
};

using BFloat16 = Half<BFloat16Format>;
using Float16 = Half<Float16Format>;

// The type in which T is summed.
template <class T>
using Wide = std::conditional_t<std::is_class_v<T>, float, T>;

enum class Type { float64, float32, bfloat16, float16, int64, int32, int16, int8, uint8 };

// Calls `body(T{})` for the T that `type` names.
template <class Body>
auto with_float(Type type, Body body) {
  switch (type) {
    case Type::float64:
      return body(double{});
    case Type::float32:
      return body(float{});
    case Type::bfloat16:
      return body(BFloat16{});
    case Type::float16:
      return body(Float16{});
    default:
      throw std::invalid_argument("Expected a floating-point type.");
  }
}

template <class Body>
auto with_type(Type type, Body body) {
  switch (type) {
    case Type::int64:
      return body(int64_t{});
    case Type::int32:
      return body(int32_t{});
    case Type::int16:
      return body(int16_t{});
    case Type::int8:
      return body(int8_t{});
    case Type::uint8:
      return body(uint8_t{});
    default:
      return with_float(type, body);
  }
}

inline size_t size_of(Type type) {
  return with_type(type, [](auto element) { return sizeof(element); });
}

// `loop` is inlined into a copy for each instruction set, and the copy is chosen at run time. The build turns off fused
// multiply-add, so all give the same bits. On aarch64, NEON is the baseline.
#if defined(__x86_64__)
template <class Loop>
[[gnu::flatten, gnu::target("avx512f,avx512bw,avx512dq,avx512vl")]] void with_avx512(Loop& loop) {
  loop();
}

template <class Loop>
[[gnu::flatten, gnu::target("avx2")]] void with_avx2(Loop& loop) {
  loop();
}
#endif

template <class Loop>
void vectorised(Loop loop) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    return with_avx512(loop);
  if (__builtin_cpu_supports("avx2")) return with_avx2(loop);
#endif
  loop();
}

// Calls `block(start, length)` over [0, count). The length is a compile-time constant for all but the last block, so
// that a block's sums stay in registers.
template <size_t kLength, class Block>
void in_blocks(size_t count, Block block) {
  size_t start = 0;
  for (; start + kLength <= count; start += kLength) block(start, std::integral_constant<size_t, kLength>{});
  if (start < count) block(start, count - start);
}

// A full block of 16-bit floats is read and written as words that hold two, which needs no shuffles. Its lanes are then
// the even elements followed by the odd ones.
template <class T, class Length>
constexpr bool kInPairs = std::is_class_v<T> && std::is_class_v<Length>;

// Calls `take(lane, value)` for each element of a block, widened.
template <class T, class Length, class Take>
void load_block(const T* from, Length length, Take take) {
  if constexpr (kInPairs<T, Length>) {
    for (size_t lane = 0; lane < length / 2; ++lane) {
      uint32_t pair;
      std::memcpy(&pair, from + 2 * lane, sizeof(pair));
      take(lane, T::Format::widen(pair << 16));
      take(lane + length / 2, T::Format::widen(pair & 0xffff0000));
    }
  } else {
    for (size_t lane = 0; lane < length; ++lane) take(lane, Wide<T>(from[lane]));
  }
}

template <class T, class Length>
void store_block(T* to, Length length, const Wide<T>* lanes) {
  if constexpr (kInPairs<T, Length>) {
    for (size_t lane = 0; lane < length / 2; ++lane) {
      const uint32_t pair = T::Format::narrow(lanes[lane]) >> 16 | T::Format::narrow(lanes[lane + length / 2]);
      std::memcpy(static_cast<void*>(to + 2 * lane), &pair, sizeof(pair));
    }
  } else {
    for (size_t lane = 0; lane < length; ++lane) to[lane] = T(lanes[lane]);
  }
}

}  // namespace spola
