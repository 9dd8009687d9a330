// The right side of a product: a matrix of floats, or some of a quantised one, which is widened as it is packed.
#pragma once

#include "products/unit.hpp"
#include "quantised/matrix.hpp"

namespace spola {

class Operand {
 public:
  Operand() = default;
  Operand(const View& view) : view_(view) {}
  Operand(const QuantisedMatrix& matrix, bool is_transposed)
      : view_{nullptr, Type::float32, matrix.rows(), matrix.columns(), 0, 0},
        matrix_(&matrix),
        is_transposed_(is_transposed) {
    if (is_transposed) view_ = view_.transposed();
  }

  size_t rows() const { return view_.rows; }
  size_t columns() const { return view_.columns; }

  Operand with_rows(size_t first, size_t count) const {
    Operand part = *this;
    part.view_ = view_.with_rows(first, count), (is_transposed_ ? part.column_ : part.row_) += first;
    return part;
  }
  Operand with_columns(size_t first, size_t count) const {
    Operand part = *this;
    part.view_ = view_.with_columns(first, count), (is_transposed_ ? part.row_ : part.column_) += first;
    return part;
  }

  // As Unit::pack. Codes are widened a square at a time, which stays in the first-level cache.
  void pack(const Unit& unit, Word* panel) const {
    if (!matrix_) return unit.pack(panel, view_);
    alignas(64) float square[kPanel * kPanel];
    for (size_t first = 0; first < rows(); first += kPanel) {
      const Operand part = with_rows(first, std::min(kPanel, rows() - first));
      const View shape = part.as_saved(), widened{square, Type::float32, shape.rows, shape.columns, kPanel};
      matrix_->widen(widened, part.row_, part.column_);
      unit.pack(panel + first / unit.depth * padded(columns()), is_transposed_ ? widened.transposed() : widened);
    }
  }

  Prefetcher prefetcher(size_t calls) const {
    if (!matrix_) return {view_, calls};
    Prefetcher found;
    matrix_->in_parts(row_, as_saved().rows, [&](const Part& part, size_t first, size_t count, size_t before) {
      const size_t bytes = as_saved().columns * bits_of(part.code) / 8;
      if (before == 0) found = {part.codes_at(first, column_), count, bytes, part.code_stride, calls};
    });
    return found;
  }

 private:
  View as_saved() const { return is_transposed_ ? view_.transposed() : view_; }

  View view_;  // Of a quantised matrix, only the shape.
  const QuantisedMatrix* matrix_ = nullptr;
  bool is_transposed_ = false;
  size_t row_ = 0, column_ = 0;  // In that matrix as it is saved.
};

}  // namespace spola
