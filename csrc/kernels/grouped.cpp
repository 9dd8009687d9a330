// A tile is the dot products of a few rows with a panel of a few weight rows, which are read as they lie in memory.
// With few rows that streams the weights once, at the speed of memory. With many, each panel is first widened into the
// first-level cache. It is a file of its own because its unrolled loops are slow to compile.
#include "kernels/grouped.hpp"

#include <algorithm>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace spola {
namespace {

constexpr size_t kDepth = 1024;  // Inputs in one pass, so that a widened panel fits the first-level cache.
constexpr size_t kBlock = 96;    // Rows in one pass, so that they fit the second.

// An instruction set: its vector, the tile that fills its registers, and how it loads and multiplies. Vectors go by
// reference, because by value their calling convention would differ between the sets.
struct Baseline {
  static constexpr int kLanes = 4, kRows = 3, kPanel = 4;
  using Vector [[gnu::vector_size(16)]] = float;
  using Halves [[gnu::vector_size(8)]] = uint16_t;
  using Words [[gnu::vector_size(16)]] = uint32_t;

  static void load(Vector& to, const float* from) { std::memcpy(&to, from, sizeof(to)); }
  static void load(Vector& to, const BFloat16* from) {
    Halves halves;
    std::memcpy(&halves, from, sizeof(halves));
    to = std::bit_cast<Vector>(__builtin_convertvector(halves, Words) << 16);
  }
  static void load(Vector& to, const Float16* from) {
    to = Vector{float(from[0]), float(from[1]), float(from[2]), float(from[3])};
  }
#if defined(__aarch64__)
  static void add_product(Vector& sum, const Vector& a, const Vector& b) { sum = vfmaq_f32(sum, a, b); }
#else
  static void add_product(Vector& sum, const Vector& a, const Vector& b) { sum += a * b; }
#endif
};

#if defined(__x86_64__)
#define SPOLA_AVX2 gnu::target("avx2,fma,f16c")
struct Avx2 {
  static constexpr int kLanes = 8, kRows = 3, kPanel = 4;
  using Vector [[gnu::vector_size(32)]] = float;

  [[SPOLA_AVX2]] static void load(Vector& to, const float* from) { to = _mm256_loadu_ps(from); }
  [[SPOLA_AVX2]] static void load(Vector& to, const BFloat16* from) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
    to = _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
  }
  [[SPOLA_AVX2]] static void load(Vector& to, const Float16* from) {
    to = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  }
  [[SPOLA_AVX2]] static void add_product(Vector& sum, const Vector& a, const Vector& b) {
    sum = _mm256_fmadd_ps(a, b, sum);
  }
};

#define SPOLA_AVX512 gnu::target("avx512f")
struct Avx512 {
  static constexpr int kLanes = 16, kRows = 4, kPanel = 6;
  static constexpr __mmask16 kAll = 0xffff;  // GCC 12 warns about its own headers' forms without a mask.
  using Vector [[gnu::vector_size(64)]] = float;

  [[SPOLA_AVX512]] static void load(Vector& to, const float* from) { to = _mm512_loadu_ps(from); }
  [[SPOLA_AVX512]] static void load(Vector& to, const BFloat16* from) {
    const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
    to = _mm512_castsi512_ps(_mm512_maskz_slli_epi32(kAll, _mm512_maskz_cvtepu16_epi32(kAll, halves), 16));
  }
  [[SPOLA_AVX512]] static void load(Vector& to, const Float16* from) {
    to = _mm512_maskz_cvtph_ps(kAll, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
  }
  [[SPOLA_AVX512]] static void add_product(Vector& sum, const Vector& a, const Vector& b) {
    sum = _mm512_fmadd_ps(a, b, sum);
  }
};
#endif

// Calls `body(i)` for each i below kCount, unrolled, so that arrays indexed by i stay in registers.
template <int kCount, class Body>
void unrolled(Body body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    (body(kIndex), ...);
  }(std::make_integer_sequence<int, kCount>{});
}

// Adds up the lanes of each vector, by the same tree for all. The totals end up side by side at the array's start.
template <int kCount, int kWidth, class Vector, int... kLane>
void add_lanes(Vector* sums, std::integer_sequence<int, kLane...> lanes) {
  if constexpr (kWidth > 1) {
    unrolled<(kCount + 1) / 2>([&](int i) {
      const Vector &a = sums[2 * i], &b = sums[std::min(2 * i + 1, kCount - 1)];
      sums[i] = __builtin_shufflevector(a, b, (2 * kLane)...) + __builtin_shufflevector(a, b, (2 * kLane + 1)...);
    });
    add_lanes<(kCount + 1) / 2, kWidth / 2>(sums, lanes);
  }
}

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
  constexpr int kPanel = Set::kPanel, kSums = kRows * kPanel;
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

// By address, since it may lie past the end of the weights.
void prefetch(const void* base, size_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes), 0, 2);
}

template <class Set, class T>
void multiply_panel(const Pass& pass, size_t count, const T* weights) {
  using Vector = typename Set::Vector;
  constexpr int kPanel = Set::kPanel, kLanes = Set::kLanes, kRows = Set::kRows;
  const size_t next = kPanel * pass.inputs * sizeof(T);
  const T* panel[kPanel];
  unrolled<kPanel>([&](size_t j) { panel[j] = weights + std::min(j, pass.width - 1) * pass.inputs; });
  if (count <= kRows) {
    return short_tile<Set, kRows>(pass, 0, count, [&](Vector& to, int j, size_t k) {
      prefetch(panel[j] + k, next);
      Set::load(to, panel[j] + k);
    });
  }
  // Each tile fetches one row of the next panel while it computes, and this loop the rows that are left.
  const size_t tiles = (count + kRows - 1) / kRows;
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
  const size_t panels = (outputs + Set::kPanel - 1) / Set::kPanel;
  const size_t begin = panels * part / parts * Set::kPanel;
  const size_t end = std::min(panels * (part + 1) / parts * Set::kPanel, outputs);
  const T* weights = static_cast<const T*>(product.weights);
  const float* rows = product.rows;
  float* out = product.out;
  for (size_t left : product.counts) {
    for (size_t blocks = (left + kBlock - 1) / kBlock; blocks > 0; --blocks) {
      const size_t count = left / blocks;
      for (size_t k = 0; k == 0 || k < whole; k += kDepth) {
        for (size_t n = begin; n < end; n += Set::kPanel) {
          const size_t depth = std::min(kDepth, whole - k), width = std::min<size_t>(Set::kPanel, end - n);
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

using Share = void (*)(const GroupedProduct&, size_t, size_t);

template <class T>
[[gnu::flatten]] void on_baseline(const GroupedProduct& product, size_t part, size_t parts) {
  multiply<Baseline, T>(product, part, parts);
}

#if defined(__x86_64__)
template <class T>
[[gnu::flatten, SPOLA_AVX2]] void on_avx2(const GroupedProduct& product, size_t part, size_t parts) {
  multiply<Avx2, T>(product, part, parts);
}

template <class T>
[[gnu::flatten, SPOLA_AVX512]] void on_avx512(const GroupedProduct& product, size_t part, size_t parts) {
  multiply<Avx512, T>(product, part, parts);
}
#endif

template <class T>
Share widest([[maybe_unused]] int lanes) {
#if defined(__x86_64__)
  if (lanes >= Avx512::kLanes && __builtin_cpu_supports("avx512f")) return on_avx512<T>;
  if (lanes >= Avx2::kLanes && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return on_avx2<T>;
#endif
  return on_baseline<T>;
}

}  // namespace

void GroupedProduct::run(int threads, int lanes) const {
  Share share = nullptr;
  if (type == Type::float32) share = widest<float>(lanes);
  if (type == Type::bfloat16) share = widest<BFloat16>(lanes);
  if (type == Type::float16) share = widest<Float16>(lanes);
  if (!share) throw std::invalid_argument("Expected float32, bfloat16 or float16 weights.");
  // torch's threads: its OpenMP library is already loaded, and serves us too.
#pragma omp parallel for num_threads(threads) if (threads > 1)
  for (int part = 0; part < threads; ++part) share(*this, part, threads);
}

}  // namespace spola
