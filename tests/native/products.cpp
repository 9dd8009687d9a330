// Checks the matrix kernels, the layers and the decode step without Python, for the sanitizers and for aarch64.
#include <cmath>
#include <cstdio>
#include <numeric>
#include <vector>

#include "decode/decode.hpp"
#include "kernels/grouped.hpp"
#include "layers/layers.hpp"
#include "products/product.hpp"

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

template <class Left, class Right>
bool packed_products_are_exact(const Unit& unit, Type left_type, Type right_type, size_t rows, size_t depth,
                               size_t columns) {
  auto lefts = numbers<Left>(rows * depth);
  auto rights = numbers<Right>(depth * columns);
  for (int turned = 0; turned < 4; ++turned) {
    const View left{lefts.data(), left_type, rows, depth, turned & 1 ? 1 : depth, turned & 1 ? rows : 1};
    const View right{rights.data(), right_type, depth, columns, turned & 2 ? 1 : columns, turned & 2 ? depth : 1};
    std::vector<float> out(rows * columns, 1);
    const Term terms[] = {{left, right}, {left, right}};
    const Product product{{out.data(), Type::float32, rows, columns, columns}, terms, 0.5f, true};
    multiply(unit, {&product, 1}, 2);
    for (size_t i = 0; i < out.size(); ++i) {
      float sum = 1;
      for (size_t k = 0; k < depth; ++k)
        sum +=
            float(*static_cast<Left*>(left.at(i / columns, k))) * float(*static_cast<Right*>(right.at(k, i % columns)));
      if (out[i] != sum) return false;
    }
  }
  return true;
}

// Each buffer has exactly its size. Scales of 1 and 2 keep every sum of whole codes exact.
bool quantised_products_are_exact(const Unit& unit, Code code, size_t inputs, int lanes) {
  constexpr size_t kOutputs = 71, kCount[] = {5};
  const size_t bytes = (inputs * bits_of(code) + 7) / 8, runs = (inputs + kRun - 1) / kRun;
  std::vector<uint8_t> codes(kOutputs * bytes);
  std::vector<BFloat16> scales(kOutputs * runs);
  for (size_t i = 0; i < codes.size(); ++i) codes[i] = code == Code::e4m3 ? 0x38 + i % 4 * 0x48 % 0x90 : i * 37;
  for (size_t i = 0; i < scales.size(); ++i) scales[i] = BFloat16(1 + i % 3 % 2);
  const Part part{code, codes.data(), bytes, scales.data(), Type::bfloat16, runs, 1, kRun, 0, kOutputs, 0, inputs};
  const QuantisedMatrix matrix{{part}};
  auto rows = numbers<float>(kCount[0] * inputs);
  std::vector<float> streamed(kCount[0] * kOutputs, NAN), packed = streamed;
  stream_products(streamed.data(), rows.data(), {&matrix, 1}, kCount, 2, lanes);
  const Term term{{rows.data(), Type::float32, kCount[0], inputs, inputs}, {matrix, true}};
  multiply(unit, Product{{packed.data(), Type::float32, kCount[0], kOutputs, kOutputs}, {&term, 1}});
  for (size_t i = 0; i < packed.size(); ++i) {
    float sum = 0;
    for (size_t k = 0; k < inputs; ++k) sum += rows[i / kOutputs * inputs + k] * part(i % kOutputs, k);
    if (streamed[i] != sum || packed[i] != sum) return false;
  }
  return true;
}

bool rounding_is_close() {
  constexpr size_t kColumns = 37;
  auto weights = numbers<float>(kColumns);
  std::vector<uint8_t> codes(kRun);
  std::vector<BFloat16> scales(2);
  quantise(codes.data(), scales.data(), Code::int4, {weights.data(), Type::float32, 1, kColumns, kColumns}, 2);
  const Part part{Code::int4, codes.data(), kRun, scales.data(), Type::bfloat16, 2, 1, kRun, 0, 1, 0, kColumns};
  for (size_t k = 0; k < kColumns; ++k)
    if (!(std::abs(part(0, k) - weights[k]) < 2)) return false;
  return true;
}

constexpr size_t kRows = 70, kWidth = 18;

// With inputs that are all 1, every result is known. Each buffer has exactly its size.
bool layers_give_what_ones_must(const Unit& unit) {
  std::vector<float> ones(kRows * kWidth, 1), out(ones), more(ones), most(ones), totals(kRows), scores(kRows);
  const auto view = [](std::vector<float>& values, size_t width = kWidth) {
    return View{values.data(), Type::float32, kRows, width, kWidth};
  };
  const auto stack = [&](std::vector<float>& values) { return Stack{view(values), {1, 1}, {0, 0}}; };
  const std::vector<int64_t> zeros(kRows);
  bool right = true;
  const auto expect = [&](float found, float value) { right &= std::fabs(found - value) < 2e-2f; };

  const SpanAttention attention{unit, stack(ones), stack(ones), stack(ones), zeros.data(), 0.5f, totals.data()};
  attention.forward(stack(out), 2);
  expect(out.back(), 1), expect(totals.back(), 9 + std::log(70.f));
  attention.backward(stack(out), stack(more), stack(most), nullptr, stack(ones), 2);
  expect(most.back(), 1 / 70.f);
  apply_rope(stack(out), stack(ones), stack(ones), stack(ones), false, 2);
  expect(out.front(), 0), expect(out.back(), 2);
  const RmsNorm norm{view(ones), ones.data(), 3};
  norm.forward(view(out), 2);
  expect(out.back(), 0.5f);
  norm.backward(view(out), more.data(), view(ones), 2);
  expect(out.back(), 0.375f), expect(more[kWidth], 3);
  const Activation swiglu{Activation::Function::swish, Activation::Gate::even_columns, 1, INFINITY, 1};
  swiglu.forward(view(out, kWidth / 2), view(ones), ones.data(), 2);
  expect(out.front(), 1.4621f);
  swiglu.backward(view(more), totals.data(), view(out, kWidth / 2), view(ones), ones.data(), 2);
  expect(totals.back(), 9 * 1.4621f * 1.4621f);
  const CrossEntropy loss{view(ones), zeros.data(), 2, 0};
  loss.forward(totals.data(), scores.data(), 2);
  expect(totals.back() - scores.back(), std::log(18.f));
  loss.backward(totals.data(), 2);
  expect(ones.back(), 2 / 18.f);
  return right;
}

// The tests in Python compare its values with transformers'. Here every buffer has exactly its size.
// Returns the last hidden state of the first sequence; each further one starts with one more position filled.
std::vector<float> decode(size_t sequences) {
  constexpr size_t kHidden = 20, kHead = 6, kInner = 5, kExperts = 4, kPositions = 70;
  const auto weights = numbers<BFloat16>(2 * 2 * kInner * kHidden + 4 * kHead * kHidden);
  const auto matrix = [&](size_t outputs, size_t inputs) {
    return Matrix{weights.data(), Type::bfloat16, outputs, inputs, nullptr};
  };
  const std::vector<float> norm(kHidden, 0.1f), rope(sequences * 2 * kHead, 0.7f);
  std::vector<float> hidden = numbers<float>(sequences * kHidden);
  std::vector<std::vector<float>> keys, values;
  std::vector<Attention::Cache> caches;
  for (size_t ahead = 0; ahead < sequences; ++ahead) {
    const size_t capacity = kPositions + ahead;
    keys.emplace_back(2 * capacity * kHead), values.emplace_back(2 * capacity * kHead);
    caches.push_back({keys.back().data(), values.back().data(), capacity, ahead});
  }
  const Residual residual{norm.data(), 1e-6f, 0.5f, true};
  const Matrix shared = matrix(2 * kHead, kHidden);
  const Attention attention{
      residual, matrix(4 * kHead, kHidden), shared, shared, matrix(kHidden, 4 * kHead), nullptr, nullptr, kHead, 0.3f};
  const Mixture mixture{
      residual, matrix(kExperts, kHidden), matrix(2 * kInner, kHidden), matrix(kHidden, kInner), 1, 2, 2, true};
  for (size_t step = 0; step < kPositions; ++step) {
    attention.step(hidden.data(), rope.data(), caches, 2);
    mixture.step(hidden.data(), sequences, 2);
    for (auto& cache : caches) ++cache.length;
  }
  hidden.resize(kHidden);
  return hidden;
}

bool decoding_ignores_other_sequences() {
  const auto alone = decode(1);
  return std::isfinite(std::reduce(alone.begin(), alone.end())) && alone == decode(7);
}

}  // namespace

int main() {
  bool right = decoding_ignores_other_sequences() && rounding_is_close();
  for (const int lanes : {4, 8, 16}) {
    for (const size_t inputs : {1, 37, 1100}) {
      right &= products_are_exact<float>(Type::float32, 13, inputs, lanes);
      right &= products_are_exact<BFloat16>(Type::bfloat16, 24, inputs, lanes);
      right &= products_are_exact<Float16>(Type::float16, 1, inputs, lanes);
    }
  }
  for (const Unit& unit : units()) {
    right &= layers_give_what_ones_must(unit);
    for (const Code code : {Code::int8, Code::int4, Code::e2m1, Code::e4m3})
      for (const int lanes : {4, 8, 16})
        right &= quantised_products_are_exact(unit, code, lanes == 8 ? 4200 : 101, lanes);
    right &= packed_products_are_exact<float, BFloat16>(unit, Type::float32, Type::bfloat16, 71, 37, 83);
    right &= packed_products_are_exact<BFloat16, Float16>(unit, Type::bfloat16, Type::float16, 7, 1100, 33);
  }
  std::puts(right ? "products: all hold" : "products: wrong");
  return !right;
}
