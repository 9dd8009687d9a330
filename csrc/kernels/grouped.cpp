// A tile is the dot products of a few rows with a panel of a few weight rows, which are read as they lie in memory.
// With few rows that streams the weights once, at the speed of memory. With many, each panel is first widened into the
// first-level cache. It is a file of its own because its unrolled loops are slow to compile.
#include "kernels/grouped.hpp"

#include <algorithm>

#include "kernels/vectors.hpp"
#include "kernels/view.hpp"
#include "shm/copy.hpp"

namespace spola {
namespace {

constexpr size_t kDepth = 1024;  // Inputs in one pass, so that a widened panel fits the first-level cache.
constexpr size_t kBlock = 96;    // Rows in one pass, so that they fit the second.

// The tile that fills an instruction set's registers.
template <class Set>
constexpr int kTileRows = Set::kLanes == 16 ? 4 : 3;
template <class Set>
constexpr int kTilePanel = Set::kLanes == 16 ? 6 : 4;

// A block of rows and a panel of weights, over one pass's inputs.
struct Pass {
  float* out;
  const float* rows;
  size_t outputs, inputs;  // The strides of `out` and `rows`.
  size_t depth;            // Inputs in this pass, a multiple of the lanes.
  size_t width;            // Weight rows in the panel; the last of a matrix may have fewer than kPanel.
  bool first;              // Whether `out` is yet to be written.
};

// Rows [row, row + kRows) of a pass. `weight(to, j, k)` loads the panel's row j at input k.
template <class Set, int kRows, class Weight>
void tile(const Pass& pass, size_t row, Weight weight) {
  using Vector = typename Set::Vector;
  constexpr int kPanel = kTilePanel<Set>, kSums = kRows * kPanel;
  const float* rows = pass.rows + row * pass.inputs;
  Vector sums[kSums];
  unrolled<kSums>([&](int i) { sums[i] = Vector{}; });
  for (size_t k = 0; k < pass.depth; k += Set::kLanes) {
    Vector x[kRows], w;
    unrolled<kRows>([&](int i) { Set::load(x[i], rows + i * pass.inputs + k); });
    unrolled<kPanel>([&](int j) {
      weight(w, j, k);
      unrolled<kRows>([&](int i) { Set::add_product(sums[i * kPanel + j], x[i], w); });
    });
  }
  add_lanes<kSums, Set::kLanes>(sums, std::make_integer_sequence<int, Set::kLanes>{});
  Vector totals[(kSums + Set::kLanes - 1) / Set::kLanes];
  unrolled<std::size(totals)>([&](int i) { totals[i] = sums[i]; });
  for (int i = 0; i < kRows; ++i) {
    float* out = pass.out + (row + i) * pass.outputs;
    const float* total = reinterpret_cast<const float*>(totals) + i * kPanel;
    if (pass.first && pass.width == kPanel) {
      std::memcpy(out, total, sizeof(float) * kPanel);
    } else {
      for (size_t j = 0; j < pass.width; ++j) out[j] = pass.first ? total[j] : out[j] + total[j];
    }
  }
}

// A tile of `count` rows, which is at most kRows.
template <class Set, int kRows, class Weight>
void short_tile(const Pass& pass, size_t row, size_t count, Weight weight) {
  if (count == kRows) return tile<Set, kRows>(pass, row, weight);
  if constexpr (kRows > 1) short_tile<Set, kRows - 1>(pass, row, count, weight);
}

template <class Set, class T>
void multiply_panel(const Pass& pass, size_t count, const T* weights) {
  using Vector = typename Set::Vector;
  constexpr int kPanel = kTilePanel<Set>, kLanes = Set::kLanes, kRows = kTileRows<Set>;
  const size_t next = kPanel * pass.inputs * sizeof(T);
  const T* panel[kPanel];
  unrolled<kPanel>([&](size_t j) { panel[j] = weights + std::min(j, pass.width - 1) * pass.inputs; });
  if (count <= kRows) {
    return short_tile<Set, kRows>(pass, 0, count, [&](Vector& to, int j, size_t k) {
      prefetch(panel[j] + k, next);
      Set::load(to, panel[j] + k);
    });
  }
  const size_t tiles = (count + kRows - 1) / kRows;
  if (tiles <= 4) {  // So few read the panel again for less than it costs to widen it. They share the next one's fetch.
    for (size_t tile = 0, row = 0; tile < tiles; ++tile) {
      const size_t own = (count - row) / (tiles - tile);
      const T* ahead[kPanel / 2];
      unrolled<kPanel / 2>([&](size_t j) { ahead[j] = panel[std::min<size_t>(tile + j * tiles, kPanel - 1)]; });
      short_tile<Set, kRows>(pass, row, own, [&](Vector& to, int j, size_t k) {
        if (j < kPanel / 2) prefetch(ahead[j] + k, next);
        Set::load(to, panel[j] + k);
      });
      row += own;
    }
    return;
  }
  // Each tile fetches one row of the next panel while it computes, and this loop the rows that are left.
  Vector widened[kDepth / kLanes][kPanel];
  for (size_t j = 0; j < kPanel; ++j) {
    for (size_t k = 0; k < pass.depth; k += kLanes) {
      if (j >= tiles) prefetch(panel[j] + k, next);
      Set::load(widened[k / kLanes][j], panel[j] + k);
    }
  }
  for (size_t row = 0; row < count; row += kRows) {
    const T* ahead = panel[std::min<size_t>(row / kRows, kPanel - 1)];
    short_tile<Set, kRows>(pass, row, std::min<size_t>(kRows, count - row), [&](Vector& to, int j, size_t k) {
      if (j == 0) prefetch(ahead + k, next);
      to = widened[k / kLanes][j];
    });
  }
}

// One thread's share: the same outputs of every expert, which is even however the rows fall.
template <class Set, class T>
void multiply(const GroupedProduct& product, size_t part, size_t parts) {
  const size_t outputs = product.outputs, inputs = product.inputs, whole = inputs - inputs % Set::kLanes;
  const size_t panels = (outputs + kTilePanel<Set> - 1) / kTilePanel<Set>;
  const size_t begin = panels * part / parts * kTilePanel<Set>;
  const size_t end = std::min(panels * (part + 1) / parts * kTilePanel<Set>, outputs);
  const T* weights = static_cast<const T*>(product.weights);
  const float* rows = product.rows;
  float* out = product.out;
  for (size_t left : product.counts) {
    for (size_t blocks = (left + kBlock - 1) / kBlock; blocks > 0; --blocks) {
      const size_t count = left / blocks;
      for (size_t k = 0; k == 0 || k < whole; k += kDepth) {
        for (size_t n = begin; n < end; n += kTilePanel<Set>) {
          const size_t depth = std::min(kDepth, whole - k), width = std::min<size_t>(kTilePanel<Set>, end - n);
          multiply_panel<Set>({out + n, rows + k, outputs, inputs, depth, width, k == 0}, count,
                              weights + n * inputs + k);
        }
      }
      for (size_t k = whole; k < inputs; ++k)
        for (size_t i = 0; i < count; ++i)
          for (size_t n = begin; n < end; ++n)
            out[i * outputs + n] += rows[i * inputs + k] * float(weights[n * inputs + k]);
      left -= count, rows += count * inputs, out += count * outputs;
    }
    weights += outputs * inputs;
  }
}

}  // namespace

void GroupedProduct::run(int threads, int lanes) const {
  if (type != Type::float32 && type != Type::bfloat16 && type != Type::float16)
    throw std::invalid_argument("Expected float32, bfloat16 or float16 weights.");
  // torch's threads: its OpenMP library is already loaded, and serves us too.
#pragma omp parallel for num_threads(threads) if (threads > 1)
  for (int part = 0; part < threads; ++part) {
    with_single_or_half(
        type, [&]<class T>(T) { with_widest(lanes, [&]<class Set>(Set) { multiply<Set, T>(*this, part, threads); }); });
  }
}

}  // namespace spola
