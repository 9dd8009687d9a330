// What a training step computes between its matrix products, forward and backward. All of it is done in float32 and
// rounded once, and no result depends on the threads. A row's elements must lie side by side.
#pragma once

#include <cstdint>

#include "products/unit.hpp"

namespace spola {

// An expert's: `function(gate) * (up + offset)` after both are clamped to `limit`, or `function(x)` with no gate.
struct Activation {
  enum class Function { swish, gelu, gelu_tanh, relu, relu_squared };
  enum class Gate { none, first_half, even_columns };

  Function function;
  Gate gate;
  float slope, limit, offset;  // Swish is x * sigmoid(slope * x).

  // `inner` [R, I] from `projected` [R, I or 2 I], each row times its weight if there are `weights` [R].
  void forward(const View& inner, const View& projected, const float* weights, int threads) const;
  // `inner` holds its own gradient, and gets the values of the forward pass again.
  void backward(const View& grad_projected, float* grad_weights, const View& inner, const View& projected,
                const float* weights, int threads) const;
};

// Of `logits` [T, V] that count as `scale * logit`, softly capped unless `cap` is 0. A target may lie outside [0, V).
struct CrossEntropy {
  View logits;
  const int64_t* targets;
  float scale, cap;

  // Each row's log-sum-exp, and its target's score or 0.
  void forward(float* totals, float* scores, int threads) const;
  // Overwrites the logits with their gradient. `totals` may cover more columns than these.
  void backward(const float* totals, int threads) const;
};

struct RmsNorm {
  static constexpr size_t kBlock = 64;  // Rows that add up to one row of `grad_weight`.

  View x;
  const float* weight;
  float epsilon;

  void forward(const View& y, int threads) const;
  // `grad_weight` is [ceil(R / kBlock), H], or null.
  void backward(const View& grad_x, float* grad_weight, const View& grad_y, int threads) const;
};

// Turns the first channels of `x` [B, heads, L, D] by `cos` and `sin` [B, 1, L, up to D], pairing each channel of their
// first half with one of the second. `is_backward` applies the transposed map.
void apply_rope(const Stack& y, const Stack& x, const Stack& cos, const Stack& sin, bool is_backward, int threads);

// Causal attention in which query i of a sample sees the keys from `first_keys[i]` to i, and pays for no others.
struct SpanAttention {
  const Unit& unit;
  Stack query, key, value;    // [B, heads, L, D]. Neighbouring heads of the query may share one of the others.
  const int64_t* first_keys;  // [B, L], never falling along a sample.
  float scale;
  float* totals;                 // [B, heads, L]: each query's log-sum-exp.
  const float* sinks = nullptr;  // [heads]: one more score for each query, of a key whose value is zero.

  void forward(const Stack& out, int threads) const;
  // The gradients of keys and values have a head for each of the query's. `grad_sinks` is [B, heads], or null.
  void backward(const Stack& grad_query, const Stack& grad_key, const Stack& grad_value, float* grad_sinks,
                const Stack& grad_out, int threads) const;
};

}  // namespace spola
