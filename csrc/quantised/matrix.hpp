// Matrices of 4-bit or 8-bit codes with a scale for each block of them, read where they lie. A weight is the float32
// product of its code's value and its scale, on every processor. The caller keeps the memory alive.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/view.hpp"

namespace spola {

// Of two 4-bit codes in a byte, the lower bits come first. int4 stands for its code minus 8. e2m1 and e4m3 are the
// floats of the Open Compute Project's microscaling formats.
enum class Code { int8, int4, e2m1, e4m3 };

constexpr size_t bits_of(Code code) { return code == Code::int4 || code == Code::e2m1 ? 4 : 8; }

constexpr size_t kRun = 32;  // Weights of a row that vector code widens at once, under one scale.

// Some rows and columns of one saved tensor.
struct Part {
  Code code;
  const uint8_t* codes;
  size_t code_stride;  // In bytes.
  const void* scales;
  Type scale_type;      // uint8 is e8m0: two to the power of itself minus 127.
  size_t scale_stride;  // In scales.
  size_t block_rows, block_columns;
  size_t row, rows, column, columns;

  const uint8_t* codes_at(size_t own_row, size_t own_column) const {
    return codes + (row + own_row) * code_stride + (column + own_column) * bits_of(code) / 8;
  }
  // Whether a run from this column on lies under one scale, and so do all after it.
  bool has_runs(size_t own_column) const { return (column + own_column) % kRun == 0 && block_columns % kRun == 0; }
  float operator()(size_t own_row, size_t own_column) const;
};

// Parts of one width and one code, each below the one before, as an expert's gate and up projections are.
struct QuantisedMatrix {
  std::vector<Part> parts;

  size_t rows() const {
    size_t total = 0;
    for (const Part& part : parts) total += part.rows;
    return total;
  }
  size_t columns() const { return parts.front().columns; }

  // Calls `take(part, its first row, count, rows before it)` for the parts that hold the rows [first, first + count).
  template <class Take>
  void in_parts(size_t first, size_t count, Take take) const {
    size_t done = 0;
    for (const Part& part : parts) {
      const size_t skipped = std::min(first, part.rows), own = std::min(count - done, part.rows - skipped);
      if (own) take(part, skipped, own, done);
      first -= skipped, done += own;
    }
  }

  // Fills `out` with the weights from `row` and `column` on. Uses the widest vectors, up to `lanes` floats.
  void widen(const View& out, size_t row, size_t column, int lanes = 16) const;
};

// As GroupedProduct, for few rows: it streams the codes once, and widens them in registers.
void stream_products(float* out, const float* rows, std::span<const QuantisedMatrix> weights,
                     std::span<const size_t> counts, int threads, int lanes = 16);

// Writes int8 or int4 codes, and a scale for each run. A row is padded with zeros to whole runs.
void quantise(uint8_t* codes, BFloat16* scales, Code code, const View& weights, int threads);

}  // namespace spola
