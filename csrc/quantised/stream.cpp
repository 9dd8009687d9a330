// A tile is the dot products of a few rows with a panel of weight rows, whose codes are widened in registers. The
// panel's rows lie far apart, so that each reads on where it left off in the panel before, as prefetchers expect.
#include "quantised/codes.hpp"
#include "shm/copy.hpp"

namespace spola {
namespace {

constexpr int kPanel = 4;
constexpr size_t kDepth = 128;        // Runs in one pass, whose scales are first widened into the first-level cache.
constexpr size_t kBytesAhead = 1024;  // The processor's own prefetcher stops at each page's end.

template <class Set>
constexpr int kTileRows = Set::kLanes == 16 ? 4 : 2;

struct Panel {
  const uint8_t* codes[kPanel];
  size_t runs;
  size_t width, spacing;  // Its rows that count, and the outputs from one to the next.
  alignas(64) float scales[kPanel][kDepth];
};

template <class Set>
void widen_scales(float* to, const Part& part, size_t row, size_t first_run, size_t runs) {
  with_scale(part.scale_type, [&]<class Scale>(Scale) {
    const size_t block_row = part.block_rows == 1 ? part.row + row : (part.row + row) / part.block_rows;
    const Scale* scales = static_cast<const Scale*>(part.scales) + block_row * part.scale_stride;
    size_t run = part.column / kRun + first_run, i = 0;
    if (part.block_columns != kRun) {
      for (const size_t each = part.block_columns / kRun; i < runs;) {
        const size_t block = (run + i) / each, end = std::min(runs, (block + 1) * each - run);
        for (const float scale = float(scales[block]); i < end; ++i) to[i] = scale;
      }
      return;
    }
    prefetch(scales + run, kBytesAhead / 4);
    if constexpr (!std::is_same_v<Scale, PowerOfTwo>) {
      for (typename Set::Vector some; i + Set::kLanes <= runs; i += Set::kLanes)
        Set::load(some, scales + run + i), std::memcpy(to + i, &some, sizeof(some));
    }
    for (; i < runs; ++i) to[i] = float(scales[run + i]);
  });
}

// Adds to `width` outputs of `count` rows, which is at most kRows.
template <class Set, Code kCode, int kRows>
void tile(float* out, size_t outputs, const float* rows, size_t inputs, size_t count, const Panel& panel) {
  using Vector = typename Set::Vector;
  if constexpr (kRows > 1) {
    if (count < kRows) return tile<Set, kCode, kRows - 1>(out, outputs, rows, inputs, count, panel);
  }
  constexpr size_t kBytes = kRun * bits_of(kCode) / 8, kLines = kPanel * kBytes / 64, kSums = kRows * kPanel;
  Vector sums[kSums];
  unrolled<kSums>([&](int i) { sums[i] = Vector{}; });
  for (size_t run = 0; run < panel.runs; ++run, rows += kRun) {
    // The panel takes this many lines a run, so its rows are asked for in turn.
    unrolled<kLines>(
        [&](size_t line) { prefetch(panel.codes[(run * kLines + line) % kPanel] + run * kBytes, kBytesAhead); });
    unrolled<kPanel>([&](int j) {
      Run<Set> weights;
      decode<kCode>(Set{}, weights, panel.codes[j] + run * kBytes, panel.scales[j][run]);
      unrolled<kRun / Set::kLanes>([&](int k) {
        unrolled<kRows>([&](int i) {
          Vector x;
          Set::load(x, rows + i * inputs + k * Set::kLanes);
          Set::add_product(sums[i * kPanel + j], x, weights[k]);
        });
      });
    });
  }
  add_lanes<kSums, Set::kLanes>(sums, std::make_integer_sequence<int, Set::kLanes>{});
  float totals[(kSums + Set::kLanes - 1) / Set::kLanes][Set::kLanes];
  unrolled<std::size(totals)>([&](int i) { std::memcpy(totals[i], &sums[i], sizeof(Vector)); });
  for (size_t i = 0; i < kRows; ++i)
    for (size_t j = 0; j < panel.width; ++j)
      out[i * outputs + j * panel.spacing] += totals[i * kPanel / Set::kLanes][i * kPanel % Set::kLanes + j];
}

// One expert's rows, and their results.
struct Group {
  float* out;
  const float* rows;
  size_t outputs, count;
};

// The rows' whole runs, in the order of `decode` and on cache lines of their own.
template <class Set, Code kCode>
const float* arranged(const Group& group, size_t inputs) {
  struct alignas(64) Floats {
    float at[kRun];
  };
  thread_local std::vector<Floats> space;
  const size_t runs = inputs / kRun;
  space.resize(std::max(space.size(), group.count * runs + 1));
  for (size_t row = 0; row < group.count; ++row) {
    for (size_t run = 0; run < runs; ++run) {
      const float* __restrict from = group.rows + row * inputs + run * kRun;
      float* __restrict to = space[row * runs + run].at;
      if constexpr (kUnzips<Set, kCode>) {
        for (size_t i = 0; i < kRun / 2; ++i) to[i] = from[2 * i], to[kRun / 2 + i] = from[2 * i + 1];
      } else {
        std::copy_n(from, kRun, to);
      }
    }
  }
  return space[0].at;
}

// The part's rows [first, first + total), whose results start at `group.out`.
template <class Set, Code kCode>
void multiply(const Group& group, const Part& part, size_t first, size_t total) {
  const size_t inputs = part.columns, runs = part.has_runs(0) ? inputs / kRun : 0;
  const float* rows = arranged<Set, kCode>(group, inputs);
  for (size_t row = 0; row < group.count; ++row) std::fill_n(group.out + row * group.outputs, total, 0);
  Panel panel;
  panel.spacing = (total + kPanel - 1) / kPanel, panel.width = kPanel;
  for (size_t output = 0; output < panel.spacing; ++output) {
    while (output + (panel.width - 1) * panel.spacing >= total) --panel.width;
    for (size_t run = 0; run < runs; run += kDepth) {
      panel.runs = std::min(kDepth, runs - run);
      for (size_t j = 0; j < kPanel; ++j) {
        const size_t own = first + output + std::min(j, panel.width - 1) * panel.spacing;
        panel.codes[j] = part.codes_at(own, run * kRun);
        widen_scales<Set>(panel.scales[j], part, own, run, panel.runs);
      }
      for (size_t row = 0; row < group.count; row += kTileRows<Set>) {
        tile<Set, kCode, kTileRows<Set>>(group.out + row * group.outputs + output, group.outputs,
                                         rows + (row * runs + run) * kRun, runs * kRun, group.count - row, panel);
      }
    }
  }
  for (size_t k = runs * kRun; k < inputs; ++k)
    for (size_t output = 0; output < total; ++output)
      for (size_t row = 0; row < group.count; ++row)
        group.out[row * group.outputs + output] += group.rows[row * inputs + k] * part(first + output, k);
}

}  // namespace

void stream_products(float* out, const float* rows, std::span<const QuantisedMatrix> weights,
                     std::span<const size_t> counts, int threads, int lanes) {
  if (weights.empty()) return;
  const size_t outputs = weights[0].rows(), inputs = weights[0].columns(), panels = (outputs + kPanel - 1) / kPanel;
  // Each thread takes the same outputs of every expert, which is even however the rows fall.
#pragma omp parallel for num_threads(threads) if (threads > 1)
  for (int share = 0; share < threads; ++share) {
    const size_t begin = panels * share / threads * kPanel,
                 end = std::min(panels * (share + 1) / threads * kPanel, outputs);
    for (size_t expert = 0, row = 0; expert < counts.size(); row += counts[expert++]) {
      if (counts[expert] == 0 || begin >= end) continue;
      weights[expert].in_parts(begin, end - begin, [&](const Part& part, size_t first, size_t total, size_t before) {
        const Group group{out + row * outputs + begin + before, rows + row * inputs, outputs, counts[expert]};
        with_code(part.code, [&]<Code kCode>(CodeTag<kCode>) {
          with_widest(lanes, [&]<class Set>(Set) { multiply<Set, kCode>(group, part, first, total); });
        });
      });
    }
  }
}

}  // namespace spola
