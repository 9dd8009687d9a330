#include "decode/decode.hpp"

#include <algorithm>
#include <cmath>
#include <new>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "kernels/grouped.hpp"

namespace spola {
namespace {

// A vector that straddles two cache lines takes two loads.
template <class T>
struct LineAligned : std::allocator<T> {
  static constexpr std::align_val_t kLine{64};
  T* allocate(size_t count) { return static_cast<T*>(::operator new(count * sizeof(T), kLine)); }
  void deallocate(T* data, size_t) { ::operator delete(data, kLine); }
};

using Floats = std::vector<float, LineAligned<float>>;

struct Slot {
  size_t expert, token;
  float weight;
};

Floats multiply(const Matrix& matrix, const Floats& rows, int threads, std::span<const size_t> counts) {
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
    for (size_t i = 0; i < out.size(); ++i) out[i] += matrix.bias[i % matrix.outputs];
  return out;
}

Floats multiply(const Matrix& matrix, const Floats& rows, int threads, size_t count) {
  return multiply(matrix, rows, threads, {&count, 1});
}

void normalise(std::span<float> x, const float* weight, float epsilon) {
  const double square = std::transform_reduce(x.begin(), x.end(), x.begin(), 0.0);
  const float factor = 1 / std::sqrt(static_cast<float>(square / x.size()) + epsilon);
  for (size_t i = 0; i < x.size(); ++i) x[i] = weight[i] * (x[i] * factor);
}

Floats enter(const Residual& residual, const float* hidden, size_t tokens, size_t size) {
  Floats x(hidden, hidden + tokens * size);
  for (size_t token = 0; token < tokens; ++token) normalise({&x[token * size], size}, residual.norm, residual.epsilon);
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
void apply_rope(std::span<float> heads, size_t size, const float* norm, float epsilon, const float* rope) {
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

void Attention::step(float* hidden, const float* rope, std::span<const Cache> caches, int threads) const {
  for (const Cache& cache : caches)
    if (cache.length >= cache.capacity) throw std::invalid_argument("The cache is full.");
  const size_t tokens = caches.size(), heads = key.outputs / head_size, sharing = query.outputs / key.outputs;
  const Floats x = enter(residual, hidden, tokens, query.inputs), values = multiply(value, x, threads, tokens);
  Floats queries = multiply(query, x, threads, tokens), keys = multiply(key, x, threads, tokens), mixed(queries.size());
  // Turn by turn, so that each thread gets some of a long sequence's heads.
#pragma omp parallel for num_threads(threads) schedule(static, 1) if (threads > 1)
  for (size_t task = 0; task < tokens * heads; ++task) {
    const Cache& cache = caches[task / heads];
    const size_t start = task % heads * cache.capacity * head_size, first = task * sharing * head_size;
    const size_t length = cache.length + 1;
    const float* position = rope + task / heads * 2 * head_size;
    apply_rope({&queries[first], sharing * head_size}, head_size, query_norm, residual.epsilon, position);
    apply_rope({&keys[task * head_size], head_size}, head_size, key_norm, residual.epsilon, position);
    std::copy_n(&keys[task * head_size], head_size, cache.keys + start + cache.length * head_size);
    std::copy_n(&values[task * head_size], head_size, cache.values + start + cache.length * head_size);
    Floats scores(sharing * length);
    GroupedProduct{scores.data(), &queries[first], cache.keys + start, Type::float32, length, head_size, {&sharing, 1}}
        .run(1);
    for (size_t i = 0; i < sharing; ++i) softmax({&scores[i * length], length}, scale);
    constexpr size_t kRun = 64;  // Positions that stay in cache for all the queries that share them.
    for (size_t at = 0; at < length; at += kRun)
      for (size_t i = 0; i < sharing; ++i)
        add_rows(&mixed[first + i * head_size], &scores[i * length + at], cache.values + start + at * head_size,
                 std::min(kRun, length - at), head_size);
  }
  leave(residual, hidden, multiply(output, mixed, threads, tokens));
}

void Mixture::step(float* hidden, size_t tokens, int threads) const {
  const size_t size = router.inputs, width = down.inputs;
  const Floats x = enter(residual, hidden, tokens, size);
  Floats scores = multiply(router, x, threads, tokens);
  std::vector<Slot> slots;
  std::vector<size_t> counts(held);
  for (size_t token = 0; token < tokens; ++token) {
    const std::span<float> left(&scores[token * router.outputs], router.outputs);
    softmax(left, 1);
    const size_t own = slots.size();
    float total = 0;
    for (size_t slot = 0; slot < top_k; ++slot) {
      const size_t expert = std::ranges::max_element(left) - left.begin();
      if (expert >= first && expert < first + held)
        slots.push_back({expert, token, left[expert]}), ++counts[expert - first];
      total += std::exchange(left[expert], -1);
    }
    for (size_t i = own; normalises && i < slots.size(); ++i) slots[i].weight /= total;
  }
  std::ranges::stable_sort(slots, {}, &Slot::expert);

  Floats rows, inner(slots.size() * width), result(x.size());
  rows.reserve(slots.size() * size);
  for (const Slot& slot : slots) rows.insert(rows.end(), &x[slot.token * size], &x[slot.token * size] + size);
  const Floats gates = multiply(gate_up, rows, threads, counts);
#pragma omp parallel for num_threads(threads) if (threads > 1 && tokens > 1)
  for (size_t row = 0; row < slots.size(); ++row) {
    const float* gate = &gates[row * 2 * width];
    for (size_t i = 0; i < width; ++i) inner[row * width + i] = gate[i] / (1 + std::exp(-gate[i])) * gate[i + width];
  }
  const Floats results = multiply(down, inner, threads, counts);
  for (size_t row = 0; row < slots.size(); ++row)
    add_rows(&result[slots[row].token * size], &slots[row].weight, &results[row * size], 1, size);
  leave(residual, hidden, result);
}

}  // namespace spola
