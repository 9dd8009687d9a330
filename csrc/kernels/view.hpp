// Strided views of floating-point tensors. The caller keeps the memory alive.
#pragma once

#include <array>
#include <cstddef>

#include "kernels/element.hpp"

namespace spola {

// A matrix. Strides count elements.
struct View {
  void* data;
  Type type;
  size_t rows, columns, row_stride, column_stride = 1;

  size_t element_bytes() const { return type == Type::float32 ? 4 : 2; }
  void* at(size_t row, size_t column = 0) const {
    return static_cast<std::byte*>(data) + (row * row_stride + column * column_stride) * element_bytes();
  }
  View transposed() const { return {data, type, columns, rows, column_stride, row_stride}; }
  View with_rows(size_t first, size_t count) const {
    return {at(first), type, count, columns, row_stride, column_stride};
  }
  View with_columns(size_t first, size_t count) const {
    return {at(0, first), type, rows, count, row_stride, column_stride};
  }
};

// Matrices of one shape along up to two outer axes, such as experts, or samples and heads.
struct Stack {
  View first;
  std::array<size_t, 2> shape, strides;

  View operator()(size_t outer, size_t inner) const {
    View view = first;
    view.data = static_cast<std::byte*>(view.data) + (outer * strides[0] + inner * strides[1]) * view.element_bytes();
    return view;
  }
  View operator[](size_t inner) const { return (*this)(0, inner); }
};

// Calls `body(T{})` for the types that these kernels take.
template <class Body>
void with_single_or_half(Type type, Body body) {
  if (type == Type::float32) return body(float{});
  if (type == Type::bfloat16) return body(BFloat16{});
  body(Float16{});
}

}  // namespace spola
