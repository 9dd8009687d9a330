#include "kernels/tasks.hpp"
#include "layers/floats.hpp"
#include "layers/layers.hpp"

namespace spola {
namespace {

// Reads a row, normalised, and gives what it was multiplied by.
inline float read_normalised(float* values, const RmsNorm& norm, size_t row) {
  const size_t width = norm.x.columns;
  read_row(values, norm.x, row);
  const float squares = sum_of(width, [=](size_t i) { return values[i] * values[i]; });
  const float factor = 1 / std::sqrt(squares / width + norm.epsilon);
  for (size_t i = 0; i < width; ++i) values[i] *= factor;
  return factor;
}

}  // namespace

void RmsNorm::forward(const View& y, int threads) const {
  const size_t width = x.columns;
  share_rows(x.rows, width, threads, [&](size_t first, size_t end) {
    Floats buffer(width);
    vectorised([&, values = buffer.data(), weight = weight] {
      for (size_t row = first; row < end; ++row) {
        read_normalised(values, *this, row);
        for (size_t i = 0; i < width; ++i) values[i] *= weight[i];
        write_row(y, row, values);
      }
    });
  });
}

void RmsNorm::backward(const View& grad_x, float* grad_weight, const View& grad_y, int threads) const {
  const size_t width = x.columns;
  share_tasks((x.rows + kBlock - 1) / kBlock, threads, [&](size_t block) {
    Floats buffer(3 * width);
    float *values = buffer.data(), *grads = values + width, *sums = grads + width;
    vectorised([&, weight = weight] {
      for (size_t row = block * kBlock; row < std::min(x.rows, (block + 1) * kBlock); ++row) {
        const float factor = read_normalised(values, *this, row);
        read_row(grads, grad_y, row);
#pragma omp simd
        for (size_t i = 0; i < width; ++i) sums[i] += grads[i] * values[i], grads[i] *= weight[i];
        const float along = sum_of(width, [=](size_t i) { return grads[i] * values[i]; }) / width;
        for (size_t i = 0; i < width; ++i) grads[i] = (grads[i] - values[i] * along) * factor;
        write_row(grad_x, row, grads);
      }
    });
    if (grad_weight) std::copy_n(sums, width, grad_weight + block * width);
  });
}

}  // namespace spola
