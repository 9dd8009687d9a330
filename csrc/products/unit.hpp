// The three steps of a matrix product that depend on the instruction set: packing, a tile's sums, and storing.
#pragma once

#include <algorithm>
#include <span>
#include <string_view>

#include "kernels/view.hpp"

namespace spola {

// What one step of a sum takes from one column: a float32, or two bfloat16 of neighbouring rows.
using Word = uint32_t;

constexpr size_t kPanel = 64;    // Columns that are packed together.
constexpr size_t kTileRows = 6;  // With a panel's four AVX-512 vectors, these fill 24 of the 32 registers.

// The words in each step of a panel: whole cache lines.
constexpr size_t padded(size_t columns) { return (columns + 15) / 16 * 16; }

// Some steps of a tile's rows, packed or as they lie in their tensor.
struct Steps {
  const void* words;
  size_t row_stride, step_stride, count;
};

// Asks for the lines of a matrix a few at a time, so that they arrive while the one before it is multiplied.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(View view, size_t calls) {
    if (view.column_stride != 1) view = view.transposed();
    const size_t bytes = view.element_bytes();
    *this = {view.data, view.rows, view.columns * bytes, view.row_stride * bytes, calls};
  }
  Prefetcher(const void* first, size_t rows, size_t row_bytes, size_t stride, size_t calls) {
    row_ = reinterpret_cast<uintptr_t>(first), line_ = row_ / 64 * 64;
    row_bytes_ = row_bytes, stride_ = stride, rows_ = rows;
    each_ = std::min<size_t>(16, 1 + rows_ * (row_bytes_ / 64 + 1) / (calls + 1));
  }

  void next() {
    for (size_t i = 0; i < each_ && rows_; ++i) {
      __builtin_prefetch(reinterpret_cast<const void*>(line_), 0, 2);
      if ((line_ += 64) >= row_ + row_bytes_) line_ = (row_ += stride_) / 64 * 64, --rows_;
    }
  }

  static constexpr size_t kSteps = 16;  // Of a whole panel, between two calls.

 private:
  uintptr_t line_ = 0, row_ = 0;
  size_t row_bytes_ = 0, stride_ = 0, rows_ = 0, each_ = 0;
};

// Up to kTileRows rows times a panel. Each sum runs in the order of the steps, whatever the tile's shape.
struct Tile {
  std::span<const Steps> left;
  const Word* panel;
  size_t rows, width;
  float* sums;   // [kTileRows, width], of which the rows up to the next even number are written.
  bool goes_on;  // From what `sums` holds, and not from zero.
  Prefetcher &next_panel, &result;
};

struct Unit {
  std::string_view name;
  size_t depth;  // Rows of a matrix in one step.
  // Lays `from` [rows, up to kPanel] out as [steps, padded(columns)], with zeros past its edges.
  void (*pack)(Word* panel, const View& from);
  void (*multiply)(const Tile& tile);
  // Writes `scale` times `sums` [rows, padded(columns)] to `out`, or `adds` that to it.
  void (*store)(const View& out, const float* sums, float scale, bool adds);

  Type type() const { return depth == 2 ? Type::bfloat16 : Type::float32; }
};

// Those that this processor has, from the narrowest up. All that multiply in float32 with a fused multiply-add give
// the same bits.
std::span<const Unit> units();

}  // namespace spola
