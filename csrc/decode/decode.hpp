// The two halves of a decoder layer, for one token of each of several sequences. Between its matrix products a decode
// step does very little, but each product empties the caches, so that little takes as long in Python as the products
// themselves. A token's result has the same bits whatever the other tokens are.
//
// Each half replaces the hidden state by this rank's term of the next one: the ranks' results add up to it. The caller
// keeps all tensors alive.
#pragma once

#include <cstddef>

#include "quantised/matrix.hpp"

namespace spola {

// A linear layer, or one for each of several experts.
struct Matrix {
  const void* weights;  // [outputs, inputs]
  Type type;
  size_t outputs, inputs;
  const float* bias;                                // May be null.
  std::span<const QuantisedMatrix> quantised = {};  // In place of `weights`, if those are null.
  const float *a = nullptr, *b = nullptr;  // LoRA's [rank, inputs] and [outputs, rank], with its scale in either.
  size_t rank = 0;
};

// What surrounds either half: RMS normalisation before it, and the residual connection after.
struct Residual {
  const float* norm;
  float epsilon;
  float scale;  // Of the half's result.
  bool keeps;   // Whether this is the one rank whose term includes the old state.
};

// This rank's heads of grouped-query attention, with rotary positions.
struct Attention {
  Residual residual;
  Matrix query, key, value, output;
  const float *query_norm, *key_norm;  // For each head, or null.
  size_t head_size;
  float scale;

  struct Cache {
    float *keys, *values;  // [heads, capacity, head_size]
    size_t capacity;
    size_t length;  // Positions that are filled. The step fills the next.
  };

  // For each token, `rope` holds its position's cosines and then its sines, head_size of each.
  void step(float* hidden, const float* rope, std::span<const Cache> caches, int threads) const;
};

// A softmax router, and this rank's run of SiLU-gated experts.
struct Mixture {
  Residual residual;
  Matrix router, gate_up, down;
  size_t first, held;
  size_t top_k;
  bool normalises;  // Whether the chosen experts' weights are scaled to sum to one.

  void step(float* hidden, size_t tokens, int threads) const;
};

}  // namespace spola
