#include <utility>

#include "kernels/tasks.hpp"
#include "layers/floats.hpp"
#include "layers/layers.hpp"

namespace spola {

void apply_rope(const Stack& y, const Stack& x, const Stack& cos, const Stack& sin, bool is_backward, int threads) {
  const size_t heads = x.shape[1], length = x.first.rows, width = x.first.columns, half = cos.first.columns / 2;
  share_rows(x.shape[0] * length, heads * width, threads, [&](size_t first, size_t end) {
    Floats buffer(width + 4 * half);
    float *values = buffer.data(), *c = values + width, *s = c + 2 * half;
    vectorised([&] {
      for (size_t token = first; token < end; ++token) {
        const size_t sample = token / length, position = token % length;
        read_row(c, cos(sample, 0), position);
        read_row(s, sin(sample, 0), position);
        for (size_t i = 0; is_backward && i < half; ++i) s[i] = -std::exchange(s[half + i], -s[i]);
        for (size_t head = 0; head < heads; ++head) {
          read_row(values, x(sample, head), position);
#pragma omp simd
          for (size_t i = 0; i < half; ++i) {
            const float a = values[i], b = values[half + i];
            values[i] = a * c[i] - b * s[i];
            values[half + i] = b * c[half + i] + a * s[half + i];
          }
          write_row(y(sample, head), position, values);
        }
      }
    });
  });
}

}  // namespace spola
