// Matrix products of rows that are grouped by expert. Weights are read in their own type and summed in float32.
#pragma once

#include <cstddef>
#include <span>

#include "kernels/element.hpp"

namespace spola {

// The first counts[0] rows are multiplied with the first matrix of weights, the next counts[1] with the second, and so
// on. A result's bits depend on its row, its weights and the vector width: not on the other rows, nor on the threads.
struct GroupedProduct {
  float* out;           // [R, outputs]
  const float* rows;    // [R, inputs]
  const void* weights;  // [experts, outputs, inputs]
  Type type;            // Of the weights: float32, bfloat16 or float16.
  size_t outputs, inputs;
  std::span<const size_t> counts;

  // Uses the widest vectors that the processor has, up to `lanes` floats.
  void run(int threads, int lanes = 16) const;
};

}  // namespace spola
