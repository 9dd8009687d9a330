// Matrix products for training, of operands in any mix of types and orientations. Each is converted as it is packed, a
// cache-sized piece at a time, and sums are in float32.
//
// A result's bits depend on its own row and column: not on the others, nor on the threads.
#pragma once

#include <span>
#include <vector>

#include "products/operand.hpp"

namespace spola {

struct Term {
  View left;
  Operand right;
};

// `out` becomes `scale` times the sum of its terms' products, or has that added to it. Its columns' stride is 1.
struct Product {
  View out;
  std::span<const Term> terms;
  float scale = 1;
  bool adds = false;
};

// On this thread.
void multiply(const Unit& unit, const Product& product);

// The threads share the work evenly, however uneven the products.
void multiply(const Unit& unit, std::span<const Product> products, int threads);

}  // namespace spola
