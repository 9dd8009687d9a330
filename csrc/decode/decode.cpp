#include "decode/decode.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "kernels/grouped.hpp"

namespace spola {
namespace {

using Floats = std::vector<float>;
constexpr size_t kOneRow[] = {1};

Floats multiply(const Matrix& matrix, const Floats& rows, int threads, std::span<const size_t> counts = kOneRow) {
  Floats out(std::reduce(counts.begin(), counts.end()) * matrix.outputs);
  if (matrix.weights) {
    GroupedProduct{out.data(), rows.data(), matrix.weights, matrix.type, matrix.outputs, matrix.inputs, counts}.run(
        threads);
  } else {
    stream_products(out.data(), rows.data(), matrix.quantised, counts, threads);
  }
  if (matrix.rank) {
    const Floats narrow =
        multiply({matrix.a, Type::float32, matrix.rank, matrix.inputs, nullptr}, rows, threads, counts);
    const Floats change =
        multiply({matrix.b, Type::float32, matrix.outputs, matrix.rank, nullptr}, narrow, threads, counts);
    for (size_t i = 0; i < out.size(); ++i) out[i] += change[i];
  }
  if (matrix.bias)
    for (size_t i = 0; i < out.size(); ++i) out[i] += matrix.bias[i];
  return out;
}

void normalise(std::span<float> x, const float* weight, float epsilon) {
  const double square = std::transform_reduce(x.begin(), x.end(), x.begin(), 0.0);
  const float factor = 1 / std::sqrt(static_cast<float>(square / x.size()) + epsilon);
  for (size_t i = 0; i < x.size(); ++i) x[i] = weight[i] * (x[i] * factor);
}

Floats enter(const Residual& residual, const float* hidden, size_t size) {
  Floats x(hidden, hidden + size);
  normalise(x, residual.norm, residual.epsilon);
  return x;
}

void leave(const Residual& residual, float* hidden, const Floats& result) {
  for (size_t i = 0; i < result.size(); ++i) hidden[i] = (residual.keeps ? hidden[i] : 0) + result[i] * residual.scale;
}

void softmax(std::span<float> x, float scale) {
  const float largest = std::ranges::max(x);
  double sum = 0;
  for (float& value : x) sum += value = std::exp((value - largest) * scale);
  for (float& value : x) value /= static_cast<float>(sum);
}

// Rotary position embedding (RoPE), after each head's norm if there is one. It pairs channels i and i + half.
void apply_rope(Floats& heads, size_t size, const float* norm, float epsilon, const float* rope) {
  const float *cos = rope, *sin = rope + size;
  for (size_t start = 0; start < heads.size(); start += size) {
    float* head = &heads[start];
    if (norm) normalise({head, size}, norm, epsilon);
    for (size_t i = 0, j = size / 2; j < size; ++i, ++j) {
      const float a = head[i], b = head[j];
      head[i] = a * cos[i] - b * sin[i];
      head[j] = b * cos[j] + a * sin[j];
    }
  }
}

// out [size] += weights [count] times rows [count, size].
void add_rows(float* out, const float* weights, const float* rows, size_t count, size_t size) {
  vectorised([&] {
    in_blocks<64>(size, [&](size_t start, auto length) {
      float sums[64] = {};
      for (size_t row = 0; row < count; ++row)
        for (size_t i = 0; i < length; ++i) sums[i] += weights[row] * rows[row * size + start + i];
      for (size_t i = 0; i < length; ++i) out[start + i] += sums[i];
    });
  });
}

}  // namespace

void Attention::step(float* hidden, const float* rope, Cache cache, int threads) const {
  if (cache.length >= cache.capacity) throw std::invalid_argument("The cache is full.");
  const Floats x = enter(residual, hidden, query.inputs), values = multiply(value, x, threads);
  Floats queries = multiply(query, x, threads), keys = multiply(key, x, threads), mixed(queries.size());
  apply_rope(queries, head_size, query_norm, residual.epsilon, rope);
  apply_rope(keys, head_size, key_norm, residual.epsilon, rope);
  const size_t heads = keys.size() / head_size, sharing = queries.size() / keys.size(), length = cache.length + 1;
  Floats all_scores(heads * sharing * length);
#pragma omp parallel for num_threads(threads) if (threads > 1)
  for (size_t head = 0; head < heads; ++head) {
    const size_t start = head * cache.capacity * head_size, first = head * sharing * head_size;
    std::copy_n(&keys[head * head_size], head_size, cache.keys + start + cache.length * head_size);
    std::copy_n(&values[head * head_size], head_size, cache.values + start + cache.length * head_size);
    float* scores = &all_scores[head * sharing * length];
    GroupedProduct{scores, &queries[first], cache.keys + start, Type::float32, length, head_size, {&sharing, 1}}.run(1);
    for (size_t i = 0; i < sharing; ++i) softmax({scores + i * length, length}, scale);
    constexpr size_t kRun = 64;  // Positions that stay in cache for all the queries that share them.
    for (size_t at = 0; at < length; at += kRun)
      for (size_t i = 0; i < sharing; ++i)
        add_rows(&mixed[first + i * head_size], scores + i * length + at, cache.values + start + at * head_size,
                 std::min(kRun, length - at), head_size);
  }
  leave(residual, hidden, multiply(output, mixed, threads));
}

void Mixture::step(float* hidden, int threads) const {
  const Floats x = enter(residual, hidden, router.inputs);
  Floats left = multiply(router, x, threads), weights(held);
  softmax(left, 1);
  std::vector<size_t> counts(held);
  float total = 0;
  for (size_t slot = 0; slot < top_k; ++slot) {
    const size_t expert = std::ranges::max_element(left) - left.begin();
    if (expert >= first && expert < first + held) counts[expert - first] = 1, weights[expert - first] = left[expert];
    total += std::exchange(left[expert], -1);
  }

  Floats rows, inner, chosen, result(x.size());
  for (size_t expert = 0; expert < held; ++expert) {
    if (!counts[expert]) continue;
    rows.insert(rows.end(), x.begin(), x.end());
    chosen.push_back(normalises ? weights[expert] / total : weights[expert]);
  }
  const Floats gates = multiply(gate_up, rows, threads, counts);
  for (size_t start = 0; start < gates.size(); start += gate_up.outputs)
    for (size_t i = start; i < start + down.inputs; ++i)
      inner.push_back(gates[i] / (1 + std::exp(-gates[i])) * gates[i + down.inputs]);
  add_rows(result.data(), chosen.data(), multiply(down, inner, threads, counts).data(), chosen.size(), result.size());
  leave(residual, hidden, result);
}

}  // namespace spola
