#include "kernels/tasks.hpp"
#include "layers/floats.hpp"
#include "layers/layers.hpp"

namespace spola {
namespace {

constexpr size_t kPiece = 2048;

// Calls `take(piece, scores, target)` along one row. `target` counts from the piece's start, and may lie outside it.
template <class Take>
void in_pieces(const CrossEntropy& loss, size_t row, Take take) {
  const float scale = loss.scale, cap = loss.cap;
  for (size_t first = 0; first < loss.logits.columns; first += kPiece) {
    const size_t count = std::min(kPiece, loss.logits.columns - first);
    const View piece = loss.logits.with_columns(first, count);
    alignas(64) float scores[kPiece];
    read_row(scores, piece, row);
    if (cap == 0) {
      for (size_t i = 0; i < count; ++i) scores[i] *= scale;
    } else {
      for (size_t i = 0; i < count; ++i) scores[i] = cap * (2 * sigmoid(scores[i] * (2 * scale / cap)) - 1);
    }
    take(piece, scores, static_cast<size_t>(loss.targets[row]) - first);
  }
}

}  // namespace

void CrossEntropy::forward(float* totals, float* scores, int threads) const {
  share_rows(logits.rows, logits.columns, threads, [&](size_t first, size_t end) {
    vectorised([&] {
      for (size_t row = first; row < end; ++row) {
        float top = -3e38f;  // Finite, or a piece of nothing but -inf would give NaN.
        double sum = 0;
        scores[row] = 0;
        in_pieces(*this, row, [&](const View& piece, float* values, size_t target) {
          const size_t count = piece.columns;
          if (target < count) scores[row] = values[target];
          const float new_top = std::max(top, largest(values, count));
          for (size_t i = 0; i < count; ++i) values[i] = exponential(values[i] - new_top);
          sum = sum * std::exp(double{top} - new_top) + sum_of(count, [=](size_t i) { return values[i]; });
          top = new_top;
        });
        totals[row] = static_cast<float>(top + std::log(sum));
      }
    });
  });
}

void CrossEntropy::backward(const float* totals, int threads) const {
  const float by = scale, flatness = cap == 0 ? 0 : 1 / (cap * cap);
  share_rows(logits.rows, logits.columns, threads, [&](size_t first, size_t end) {
    vectorised([&] {
      for (size_t row = first; row < end; ++row) {
        in_pieces(*this, row, [=, total = totals[row]](const View& piece, float* values, size_t target) {
          const size_t count = piece.columns;
          const auto slope = [=](float score) { return by * (1 - flatness * score * score); };
          const float own = target < count ? values[target] : 0;
          for (size_t i = 0; i < count; ++i) values[i] = exponential(values[i] - total) * slope(values[i]);
          if (target < count) values[target] = std::expm1(own - total) * slope(own);
          write_row(piece, row, values);
        });
      }
    });
  });
}

}  // namespace spola
