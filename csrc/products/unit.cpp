#include "products/unit.hpp"

#include <algorithm>
#include <vector>

#include "kernels/vectors.hpp"
#include "shm/copy.hpp"

namespace spola {
namespace {

// A form of arithmetic on an instruction set. Here a word is a float32, and kWide vectors make a tile's row.
template <class Set, int kVectors>
struct Singles : Set {
  using Vector = typename Set::Vector;
  static constexpr int kDepth = 1, kWide = kVectors;

  // The next steps of a column whose elements lie side by side.
  template <class T>
  static void along(Vector& to, const T* from) {
    Set::load(to, from);
  }
  // One step of the next columns, where a row's elements lie side by side.
  template <class T>
  static void across(Vector& to, const T* from, size_t) {
    Set::load(to, from);
  }
  template <class T>
  static void narrow(T* to, const Vector& from) {
    for (int i = 0; i < Set::kLanes; ++i) to[i] = T(from[i]);
  }
};

#if defined(__x86_64__)
#define SPOLA_AVX512_BF16 gnu::target("avx512f,avx512bw,avx512vl,avx512bf16")
// A word is two bfloat16, and one instruction adds both their products.
struct Pairs : Avx512 {
  static constexpr int kDepth = 2, kWide = 4;

  static bool is_present() { return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vl"); }
  [[SPOLA_AVX512_BF16]] static void add_product(Vector& sum, const Vector& a, const Vector& b) {
    sum = _mm512_dpbf16_ps(sum, reinterpret_cast<__m512bh>(a), reinterpret_cast<__m512bh>(b));
  }
  template <class T>
  [[SPOLA_AVX512_BF16]] static void along(Vector& to, const T* from) {
    if constexpr (std::is_same_v<T, BFloat16>) return void(to = _mm512_loadu_ps(from));
    Vector first, second;
    load(first, from), load(second, from + kLanes);
    to = reinterpret_cast<Vector>(_mm512_cvtne2ps_pbh(second, first));
  }
  template <class T>
  [[SPOLA_AVX512_BF16]] static void across(Vector& to, const T* from, size_t stride) {
    using Words [[gnu::vector_size(64)]] = uint32_t;
    Vector first, second;
    load(first, from), load(second, from + stride);
    if constexpr (std::is_same_v<T, BFloat16>) {
      to = reinterpret_cast<Vector>(reinterpret_cast<Words>(first) >> 16 | reinterpret_cast<Words>(second));
    } else {
      const Words zip = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + 0x100000;
      const auto both = reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(second, first));
      to = reinterpret_cast<Vector>(_mm512_permutexvar_epi16(reinterpret_cast<__m512i>(zip), both));
    }
  }
  template <class T>
  [[SPOLA_AVX512_BF16]] static void narrow(T* to, const Vector& from) {
    if constexpr (!std::is_same_v<T, BFloat16>) return Singles<Avx512, kWide>::narrow(to, from);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), reinterpret_cast<__m256i>(_mm512_cvtneps_pbh(from)));
  }
};
#endif

// Zipping the first half of the vectors with the second, once for each bit of their number, transposes them.
template <class Vector, int... kLane>
void transpose(Vector* rows, std::integer_sequence<int, kLane...>) {
  constexpr int kLanes = sizeof...(kLane), kHalf = kLanes / 2;
  unrolled<std::bit_width(unsigned{kHalf})>([&](int) {
    Vector zipped[kLanes];
    unrolled<kHalf>([&](int i) {
      const Vector &a = rows[i], &b = rows[i + kHalf];
      zipped[2 * i] = __builtin_shufflevector(a, b, (kLane / 2 + kLane % 2 * kLanes)...);
      zipped[2 * i + 1] = __builtin_shufflevector(a, b, (kHalf + kLane / 2 + kLane % 2 * kLanes)...);
    });
    unrolled<kLanes>([&](int i) { rows[i] = zipped[i]; });
  });
}

template <class Form, class T>
void pack(Word* panel, const View& from) {
  using Vector = typename Form::Vector;
  constexpr size_t kLanes = Form::kLanes, kDepth = Form::kDepth, kRowsAhead = 24;
  const T* source = static_cast<const T*>(from.data);
  const size_t width = padded(from.columns), steps = (from.rows + kDepth - 1) / kDepth;
  const size_t row_stride = from.row_stride, column_stride = from.column_stride;
  const size_t whole_columns = from.columns / kLanes * kLanes;
  const auto put = [=](size_t step, size_t column, const Vector& words) {
    std::memcpy(panel + step * width + column, &words, sizeof(words));
  };
  size_t whole_steps = 0;
  if (column_stride == 1) {
    for (; whole_steps < from.rows / kDepth; ++whole_steps) {
      // The processor's own prefetcher does not follow short pieces that lie a page apart.
      for (size_t row = 0; row < kDepth; ++row)
        for (size_t byte = 0; byte <= kPanel * sizeof(T); byte += 64)
          prefetch(source, (whole_steps * kDepth + row + kRowsAhead) * row_stride * sizeof(T) + byte);
      for (size_t column = 0; column < whole_columns; column += kLanes) {
        Vector words;
        Form::across(words, source + whole_steps * kDepth * row_stride + column, row_stride);
        put(whole_steps, column, words);
      }
    }
  } else if (row_stride == 1) {
    whole_steps = from.rows / (kDepth * kLanes) * kLanes;
    for (size_t column = 0; column < whole_columns; column += kLanes) {
      for (size_t step = 0; step < whole_steps; step += kLanes) {
        Vector block[kLanes];
        unrolled<kLanes>([&](int i) { Form::along(block[i], source + (column + i) * column_stride + step * kDepth); });
        transpose(block, std::make_integer_sequence<int, kLanes>{});
        unrolled<kLanes>([&](int i) { put(step + i, column, block[i]); });
      }
    }
  }
  // The edges, an element at a time.
  for (size_t step = whole_columns == width ? whole_steps : 0; step < steps; ++step) {
    for (size_t column = step < whole_steps ? whole_columns : 0; column < width; column += kLanes) {
      T edge[kDepth * kLanes] = {};
      for (size_t row = step * kDepth; row < std::min(from.rows, (step + 1) * kDepth); ++row)
        for (size_t at = column; at < std::min(from.columns, column + kLanes); ++at)
          edge[row % kDepth * kLanes + at - column] = source[row * row_stride + at * column_stride];
      Vector words;
      Form::across(words, edge, kLanes);
      put(step, column, words);
    }
  }
}

// kRows rows, of which the last may repeat the one before, times kWide vectors of the panel from `column` on.
template <class Form, int kRows, int kWide>
void multiply_part(const Tile& tile, size_t column) {
  using Vector = typename Form::Vector;
  constexpr int kLanes = Form::kLanes;
  const size_t width = tile.width;
  const auto place = [&](int i) { return tile.sums + i / kWide * width + column + i % kWide * kLanes; };
  Vector sums[kRows * kWide];
  unrolled<kRows * kWide>([&](int i) { sums[i] = Vector{}; });
  if (tile.goes_on) unrolled<kRows * kWide>([&](int i) { Form::load(sums[i], place(i)); });
  const float* panel = reinterpret_cast<const float*>(tile.panel) + column;
  for (const Steps& steps : tile.left) {
    const auto* words = static_cast<const std::byte*>(steps.words);
    size_t offsets[kRows];
    unrolled<kRows>([&](size_t i) { offsets[i] = std::min(i, tile.rows - 1) * steps.row_stride * sizeof(Word); });
    const size_t stride = steps.step_stride * sizeof(Word);
    for (size_t left = steps.count; left > 0;) {
      size_t now = std::min(left, Prefetcher::kSteps * kPanel / (Form::kWide * kLanes));
      left -= now;
      tile.next_panel.next(), tile.result.next();
      do {
        Vector right[kWide], word;
        unrolled<kWide>([&](int j) { Form::load(right[j], panel + j * kLanes); });
        unrolled<kRows>([&](int i) {
          float bits;
          std::memcpy(&bits, words + offsets[i], sizeof(bits));
          Form::broadcast(word, bits);
          unrolled<kWide>([&](int j) { Form::add_product(sums[i * kWide + j], word, right[j]); });
        });
        panel += width, words += stride;
      } while (--now);
    }
  }
  unrolled<kRows * kWide>([&](int i) { std::memcpy(place(i), &sums[i], sizeof(Vector)); });
}

template <class Form, int kRows, int kWide = Form::kWide>
void multiply_rows(const Tile& tile) {
  constexpr size_t kColumns = kWide * Form::kLanes;
  if constexpr (kColumns > padded(1)) {
    if (tile.width < kColumns) return multiply_rows<Form, kRows, kWide - 1>(tile);
  }
  for (size_t column = 0; column < tile.width; column += kColumns) multiply_part<Form, kRows, kWide>(tile, column);
}

template <class Form>
void multiply(const Tile& tile) {
  if (tile.rows > 4) return multiply_rows<Form, 6>(tile);
  if (tile.rows > 2) return multiply_rows<Form, 4>(tile);
  multiply_rows<Form, 2>(tile);
}

template <class Form, class T>
void store(const View& out, const float* sums, float scale, bool adds) {
  using Vector = typename Form::Vector;
  const size_t columns = out.columns, whole = columns / Form::kLanes * Form::kLanes;
  for (size_t row = 0; row < out.rows; ++row, sums += padded(columns)) {
    T* to = static_cast<T*>(out.data) + row * out.row_stride;
    for (size_t column = 0; column < whole; column += Form::kLanes) {
      Vector value, before;
      Form::load(value, sums + column);
      value *= scale;
      if (adds) Form::load(before, to + column), value += before;
      if constexpr (std::is_same_v<T, float>) {
        std::memcpy(to + column, &value, sizeof(value));
      } else {
        Form::narrow(to + column, value);
      }
    }
    for (size_t column = whole; column < columns; ++column)
      to[column] = T(adds ? sums[column] * scale + float(to[column]) : sums[column] * scale);
  }
}

// An attribute cannot be a template's argument, so a macro gives each form its own copies.
#define SPOLA_UNIT(Name, Form, ...)                                                                             \
  struct Name {                                                                                                 \
    [[gnu::flatten, __VA_ARGS__]] static void packs(Word* panel, const View& from) {                            \
      with_single_or_half(from.type, [&]<class T>(T) { pack<Form, T>(panel, from); });                          \
    }                                                                                                           \
    [[gnu::flatten, __VA_ARGS__]] static void multiplies(const Tile& tile) { multiply<Form>(tile); }            \
    [[gnu::flatten, __VA_ARGS__]] static void stores(const View& out, const float* sums, float by, bool adds) { \
      with_single_or_half(out.type, [&]<class T>(T) { store<Form, T>(out, sums, by, adds); });                  \
    }                                                                                                           \
    static void offer(std::vector<Unit>& units, std::string_view name) {                                        \
      if (Form::is_present()) units.push_back({name, Form::kDepth, packs, multiplies, stores});                 \
    }                                                                                                           \
  }

#if defined(__x86_64__)
using Sse = Singles<Baseline, 2>;
using SinglesOfAvx2 = Singles<Avx2, 2>;
using SinglesOfAvx512 = Singles<Avx512, 4>;
SPOLA_UNIT(OnBaseline, Sse, gnu::hot);
SPOLA_UNIT(OnAvx2, SinglesOfAvx2, SPOLA_AVX2);
SPOLA_UNIT(OnAvx512, SinglesOfAvx512, SPOLA_AVX512);
SPOLA_UNIT(OnAvx512Bf16, Pairs, SPOLA_AVX512_BF16);
#else
using Neon = Singles<Baseline, 4>;
SPOLA_UNIT(OnBaseline, Neon, gnu::hot);
#endif

}  // namespace

std::span<const Unit> units() {
  static const std::vector<Unit> present = [] {
    std::vector<Unit> found;
    OnBaseline::offer(found, "baseline");
#if defined(__x86_64__)
    OnAvx2::offer(found, "avx2");
    OnAvx512::offer(found, "avx512");
    OnAvx512Bf16::offer(found, "avx512_bf16");
#endif
    return found;
  }();
  return present;
}

}  // namespace spola
