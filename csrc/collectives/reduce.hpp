// The arithmetic of reductions.
#pragma once

#include <cstddef>
#include <span>

#include "kernels/element.hpp"
#include "shm/copy.hpp"

namespace spola {

enum class Op { sum, avg, product, min, max, band, bor, bxor };

// Reduces `count` elements of the sources, in their order, into `out`, which may be one of them. Half types are
// reduced in float32 and rounded once.
class Reduction {
 public:
  using Sources = std::span<const std::byte* const>;

  Reduction(Type type, Op op) {
    with_type(type, [&]<class T>(T) {
      element_bytes_ = sizeof(T);
      kernel_ = choose<T>(op);
    });
  }

  size_t element_bytes() const { return element_bytes_; }
  void operator()(std::byte* out, Sources sources, size_t bytes) const {
    kernel_(out, sources, bytes / element_bytes_);
  }

 private:
  using Kernel = void (*)(std::byte*, Sources, size_t);

  template <class T>
  static Kernel choose(Op op) {
    switch (op) {
      case Op::sum:
        return fold<T, Op::sum>;
      case Op::avg:
        return fold<T, Op::avg>;
      case Op::product:
        return fold<T, Op::product>;
      case Op::min:
        return fold<T, Op::min>;
      case Op::max:
        return fold<T, Op::max>;
      default:
        break;
    }
    if constexpr (std::is_integral_v<T>)
      return op == Op::band ? fold<T, Op::band> : op == Op::bor ? fold<T, Op::bor> : fold<T, Op::bxor>;
    else
      throw std::invalid_argument("Bitwise reductions take integers.");
  }

  template <Op kOp, class W>
  static W apply(W a, W b) {
    if constexpr (kOp == Op::min)
      return (b < a) | (b != b) ? b : a;  // NaN wins, whichever rank has it.
    else if constexpr (kOp == Op::max)
      return (b > a) | (b != b) ? b : a;
    else if constexpr (kOp == Op::band)
      return a & b;
    else if constexpr (kOp == Op::bor)
      return a | b;
    else if constexpr (kOp == Op::bxor)
      return a ^ b;
    else if constexpr (kOp == Op::product)
      return a * b;  // The build makes integers wrap around.
    else
      return a + b;
  }

  template <class T, Op kOp>
  static void fold(std::byte* out, Sources sources, size_t count) {
    constexpr size_t kLength = 256 / sizeof(Wide<T>);
    vectorised([=] {
      in_blocks<kLength>(count, [=](size_t start, auto length) {
        Wide<T> total[kLength];
        const auto source = [=](size_t index) { return reinterpret_cast<const T*>(sources[index]) + start; };
        for (size_t index = 0; index < sources.size(); ++index)
          for (size_t at = 0; at < kLength * sizeof(T); at += kLine) prefetch(source(index), kPage + at);
        load_block(source(0), length, [&](size_t lane, auto value) { total[lane] = value; });
        for (size_t index = 1; index < sources.size(); ++index)
          load_block(source(index), length,
                     [&](size_t lane, auto value) { total[lane] = apply<kOp>(total[lane], value); });
        if constexpr (kOp == Op::avg)
          for (size_t lane = 0; lane < length; ++lane) total[lane] = total[lane] / static_cast<int>(sources.size());
        store_block(reinterpret_cast<T*>(out) + start, length, total);
      });
    });
  }

  size_t element_bytes_;
  Kernel kernel_;
};

}  // namespace spola
