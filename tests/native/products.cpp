// Checks the matrix kernel and the decode step without Python, for the sanitizers and for aarch64.
#include <cmath>
#include <cstdio>
#include <numeric>
#include <vector>

#include "decode/decode.hpp"
#include "kernels/grouped.hpp"

using namespace spola;

namespace {

// Small whole numbers, which every type holds and sums exactly.
template <class T>
std::vector<T> numbers(size_t count) {
  std::vector<T> made;
  for (size_t i = 0; i < count; ++i) made.push_back(T(static_cast<float>(i * 7919 % 31) - 15));
  return made;
}

template <class T>
bool products_are_exact(Type type, size_t outputs, size_t inputs, int lanes) {
  const std::vector<size_t> counts{1, 0, 2, 3, 4, 5, 101};
  const size_t total = std::reduce(counts.begin(), counts.end());
  const auto rows = numbers<float>(total * inputs);
  const auto weights = numbers<T>(counts.size() * outputs * inputs);
  std::vector<float> out(total * outputs, NAN);
  GroupedProduct{out.data(), rows.data(), weights.data(), type, outputs, inputs, counts}.run(2, lanes);
  for (size_t expert = 0, row = 0; expert < counts.size(); ++expert) {
    for (const size_t end = row + counts[expert]; row < end; ++row) {
      for (size_t n = 0; n < outputs; ++n) {
        float sum = 0;
        for (size_t k = 0; k < inputs; ++k)
          sum += rows[row * inputs + k] * float(weights[(expert * outputs + n) * inputs + k]);
        if (out[row * outputs + n] != sum) return false;
      }
    }
  }
  return true;
}

// The tests in Python compare its values with transformers'. Here every buffer has exactly its size.
bool decoding_stays_finite() {
  constexpr size_t kHidden = 20, kHead = 6, kInner = 5, kExperts = 4, kPositions = 70;
  const auto weights = numbers<BFloat16>(2 * 2 * kInner * kHidden + 4 * kHead * kHidden);
  const auto matrix = [&](size_t outputs, size_t inputs) {
    return Matrix{weights.data(), Type::bfloat16, outputs, inputs, nullptr};
  };
  const std::vector<float> norm(kHidden, 0.1f), turn(2 * kHead, 0.7f);
  std::vector<float> hidden = numbers<float>(kHidden), keys(2 * kPositions * kHead), values = keys;
  const Residual residual{norm.data(), 1e-6f, 0.5f, true};
  const Matrix shared = matrix(2 * kHead, kHidden);
  const Attention attention{
      residual, matrix(4 * kHead, kHidden), shared, shared, matrix(kHidden, 4 * kHead), nullptr, nullptr, kHead, 0.3f};
  const Mixture mixture{
      residual, matrix(kExperts, kHidden), matrix(2 * kInner, kHidden), matrix(kHidden, kInner), 1, 2, 2, true};
  for (size_t length = 0; length < kPositions; ++length) {
    attention.step(hidden.data(), turn.data(), {keys.data(), values.data(), kPositions, length}, 2);
    mixture.step(hidden.data(), 2);
  }
  return std::isfinite(std::reduce(hidden.begin(), hidden.end()));
}

}  // namespace

int main() {
  bool right = decoding_stays_finite();
  for (const int lanes : {4, 8, 16}) {
    for (const size_t inputs : {1, 37, 1100}) {
      right &= products_are_exact<float>(Type::float32, 13, inputs, lanes);
      right &= products_are_exact<BFloat16>(Type::bfloat16, 24, inputs, lanes);
      right &= products_are_exact<Float16>(Type::float16, 1, inputs, lanes);
    }
  }
  std::puts(right ? "products: all hold" : "products: wrong");
  return !right;
}
